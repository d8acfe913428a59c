/* A group of ranks on one machine. */
#include <fcntl.h>
#include <math.h>
#include <stdatomic.h>

#include "echo_worker.h"
#include "model/options.h"
#include "parallel/group.h"

static atomic_int n_faults;

static void count_fault(void *user, const mr_error *fault)
{
    (void)user;
    n_faults += fault->status != MR_OK;
}

static mr_status start_with(mr_group **group, mr_engine_options given, mr_error *err)
{
    mr_engine_options options;
    given.size = sizeof given;
    if (!given.device) given.device = "cpu";
    if (!given.rank_program) given.rank_program = "/proc/self/exe";
    if (!given.tensor_parallel_size) given.tensor_parallel_size = 2;
    n_faults = 0;
    MR_TRY(mr_read_engine_options(&options, &given, err));
    return mr_group_start(group, &(mr_error){0}, model, &options, count_fault, NULL, err);
}

static mr_group *start(void)
{
    mr_group *group = NULL;
    assert_ok(start_with(&group, (mr_engine_options){0}, &err));
    return group;
}

static void assert_group_fails(mr_group *group, mr_status status, const char *words)
{
    mr_buffer message = {0};
    assert_fails(mr_group_receive(&message, group, 0, ECHO, INFINITY, &err), status, words);
    assert_fails(mr_group_send(group, 0, ECHO, "", 0, &err), status, words);
    for (int i = 0; i < 5000 && !n_faults; i++) usleep(1000);
    mr_group_free(group);
    assert_int_equal(n_faults, 1);
}

static void messages_of_any_size_come_by_kind_and_in_order(void **state)
{
    (void)state;
    const size_t sizes[] = {0, 1, 70000, 3 << 20, 5};
    char *bytes = malloc(3 << 20);
    uint64_t seed = 1;
    for (size_t i = 0; i < 3 << 20; i++) bytes[i] = (char)random_below(&seed, 256);
    int before = count_descriptors();
    mr_group *group = start();
    for (size_t i = 0; i < MR_COUNT(sizes); i++) {
        assert_ok(mr_group_send(group, 1, ECHO, bytes, sizes[i], &err));
        assert_ok(mr_group_send(group, 1, ECHO_TOO, bytes + i, 9, &err));
    }
    mr_buffer message = {0};
    for (int kind = ECHO_TOO; kind >= ECHO; kind--)
        for (size_t i = 0; i < MR_COUNT(sizes); i++) {
            assert_ok(mr_group_receive(&message, group, 1, kind, 60, &err));
            assert_int_equal(message.length, kind == ECHO ? sizes[i] : 9);
            assert_memory_equal(message.data, kind == ECHO ? bytes : bytes + i, message.length);
        }
    mr_group_free(group);
    assert_int_equal(n_faults, 0);
    assert_int_equal(count_descriptors(), before);
    mr_buffer_release(&message);
    free(bytes);
}

static void a_rank_inherits_only_what_it_needs(void **state)
{
    (void)state;
    int stray = open("/dev/null", O_RDONLY);
    setenv("MILLRACE_CLUSTER_SECRET", "0123456789abcdef", 1);
    unsetenv("NCCL_SOCKET_IFNAME");
    signal(SIGUSR1, SIG_IGN);
    mr_group *group = NULL;
    assert_ok(start_with(
        &group, (mr_engine_options){.pipeline_parallel_size = 2, .memory_share = 0.3f}, &err));
    assert_null(getenv("NCCL_SOCKET_IFNAME"));
    mr_buffer message = {0};
    assert_ok(mr_group_send(group, 3, DESCRIBE, NULL, 0, &err));
    assert_ok(mr_group_receive(&message, group, 3, DESCRIBE, 60, &err));
    /* The standard three, the control stream, its stage's rank 0 and the previous stage. */
    assert_string_equal(message.data,
                        "rank 3 on cpu with 4, share 0.3, 6 descriptors, secret none, "
                        "interface lo, own group 1, default signals 1");
    mr_buffer_release(&message);
    mr_group_free(group);
    close(stray);
}

static void the_fault_says_what_happened_to_which_rank(void **state)
{
    (void)state;
    const struct {
        int kind;
        mr_status status;
        const char *words;
    } cases[] = {{FAIL, MR_ERR_MEMORY, "rank 1 (cpu): no room"},
                 {LOSE_LINK, MR_ERR_DEVICE, "rank 1 (cpu): lost a peer"},
                 {DIE, MR_ERR_DEVICE, "rank 1 (cpu) was killed by SIGKILL"},
                 {EXIT, MR_ERR_DEVICE, "rank 1 (cpu) exited with status 3"}};
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        mr_group *group = start();
        assert_ok(mr_group_send(group, 1, cases[i].kind, NULL, 0, &err));
        assert_group_fails(group, cases[i].status, cases[i].words);
    }
}

static void the_rank_that_died_is_blamed_and_not_the_first_to_notice(void **state)
{
    (void)state;
    mr_group *group = start();
    mr_buffer message = {0};
    for (int32_t rank = 0; rank < 2; rank++) {
        assert_ok(mr_group_send(group, rank, ECHO, NULL, 0, &err));
        assert_ok(mr_group_receive(&message, group, rank, ECHO, 60, &err));
    }
    assert_ok(mr_group_send(group, 0, LOSE_LINK, NULL, 0, &err));
    assert_ok(mr_group_send(group, 1, DIE, NULL, 0, &err));
    assert_group_fails(group, MR_ERR_DEVICE, "rank 1 (cpu) was killed by SIGKILL");
    mr_buffer_release(&message);
}

static void a_program_may_ignore_sigchld(void **state)
{
    (void)state;
    signal(SIGCHLD, SIG_IGN);
    mr_group *group = start();
    assert_ok(mr_group_send(group, 1, DIE, NULL, 0, &err));
    assert_group_fails(group, MR_ERR_DEVICE, "rank 1 (cpu) has ended");
    signal(SIGCHLD, SIG_DFL);
}

static void a_late_or_wrong_reply_fails_the_group(void **state)
{
    (void)state;
    mr_group *group = start();
    const char *words = "rank 1 (cpu): no reply has come in 0.1 s";
    assert_fails(mr_group_receive(&(mr_buffer){0}, group, 1, ECHO, 0.1, &err), MR_ERR_DEVICE,
                 words);
    assert_group_fails(group, MR_ERR_DEVICE, words);

    group = start();
    const mr_error why = {MR_ERR_FORMAT, "nonsense"};
    assert_fails(mr_group_fail(group, 1, &why, &err), MR_ERR_FORMAT, "rank 1 (cpu): nonsense");
    assert_group_fails(group, MR_ERR_FORMAT, "nonsense");
}

static void wrong_devices_and_programs_are_refused_by_name(void **state)
{
    (void)state;
    mr_group *group = NULL;
    const char *const names[] = {"gpu", "cuda:", "cuda:0,", "cuda:,0", "cuda:0;1", "cuda:-1,0"};
    for (size_t i = 0; i < MR_COUNT(names); i++)
        assert_fails(start_with(&group, (mr_engine_options){.device = names[i]}, &err),
                     MR_ERR_ARGUMENT, "there is no device");
    assert_fails(start_with(&group, (mr_engine_options){.device = "cuda:0"}, &err), MR_ERR_ARGUMENT,
                 "names 1 card, but this machine runs 2 ranks");
    assert_fails(start_with(&group, (mr_engine_options){.rank_program = "no-such-program"}, &err),
                 MR_ERR_IO, "cannot start no-such-program");
    assert_ok(start_with(&group, (mr_engine_options){.rank_program = "false"}, &err));
    assert_group_fails(group, MR_ERR_DEVICE, "exited with status 1 before it answered");
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "rank") == 0) _exit(mr_rank_run(NULL));
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_of_any_size_come_by_kind_and_in_order),
        cmocka_unit_test(a_rank_inherits_only_what_it_needs),
        cmocka_unit_test(the_fault_says_what_happened_to_which_rank),
        cmocka_unit_test(the_rank_that_died_is_blamed_and_not_the_first_to_notice),
        cmocka_unit_test(a_program_may_ignore_sigchld),
        cmocka_unit_test(a_late_or_wrong_reply_fails_the_group),
        cmocka_unit_test(wrong_devices_and_programs_are_refused_by_name),
    };
    return cmocka_run_group_tests(tests, make_model, free_model);
}
