/* Several machines, as threads of this program that meet on the loopback interface. */
#include <arpa/inet.h>
#include <math.h>

#include "echo_worker.h"
#include "model/options.h"
#include "parallel/cluster/rendezvous.h"
#include "parallel/group.h"

typedef struct node {
    mr_engine_options options;
    pthread_t thread;
    mr_status status;
    mr_error error;
} node;

static int32_t find_free_port(void)
{
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(bind(probe, (struct sockaddr *)&address, sizeof address), 0);
    getsockname(probe, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    close(probe);
    return ntohs(address.sin_port);
}

static mr_engine_options cluster(int32_t tensor_size, int32_t pipeline_size, int32_t n_nodes)
{
    mr_engine_options options, given = {.size = sizeof given,
                                        .device = "cpu",
                                        .rank_program = "/proc/self/exe",
                                        .tensor_parallel_size = tensor_size,
                                        .pipeline_parallel_size = pipeline_size,
                                        .n_nodes = n_nodes,
                                        .master_port = find_free_port(),
                                        .cluster_secret = "0123456789abcdef"};
    assert_ok(mr_read_engine_options(&options, &given, &err));
    return options;
}

static void *run_node(void *context)
{
    node *self = context;
    self->status = mr_node_run(model, &self->options, &self->error);
    return NULL;
}

static void start_node(node *self, mr_engine_options options, int32_t node_rank)
{
    *self = (node){.options = options};
    self->options.node_rank = node_rank;
    assert_int_equal(pthread_create(&self->thread, NULL, run_node, self), 0);
}

static void assert_node_ends(node *self, mr_status status, const char *words)
{
    pthread_join(self->thread, NULL);
    assert_contains(self->error.message, words);
    assert_int_equal(self->status, status);
}

static mr_group *start_all(node *nodes, mr_engine_options options)
{
    mr_group *group = NULL;
    for (int32_t i = 1; i < options.n_nodes; i++) start_node(&nodes[i], options, i);
    assert_ok(mr_group_start(&group, NULL, model, &options, NULL, NULL, &err));
    return group;
}

/* With 4 machines, the second stage's link passes through machine 0. */
static void streams_longer_than_their_window_reach_every_rank(void **state)
{
    (void)state;
    enum { SIZE = 3 << 20 };
    char *bytes = malloc(SIZE + 4);
    uint64_t seed = 2;
    for (size_t i = 0; i < SIZE + 4; i++) bytes[i] = (char)random_below(&seed, 256);
    for (int32_t n_nodes = 2; n_nodes <= 4; n_nodes += 2) {
        node nodes[4] = {0};
        int before = count_descriptors();
        mr_group *group = start_all(nodes, cluster(2, 2, n_nodes));
        mr_buffer message = {0};
        for (int32_t rank = 0; rank < 4; rank++)
            assert_ok(mr_group_send(group, rank, BROADCAST, bytes + rank, SIZE, &err));
        for (int32_t rank = 0; rank < 4; rank++) {
            assert_ok(mr_group_receive(&message, group, rank, BROADCAST, 60, &err));
            assert_int_equal(message.length, SIZE);
            assert_memory_equal(message.data, bytes + rank - rank % 2, SIZE);
        }
        mr_buffer_release(&message);
        mr_group_free(group);
        for (int32_t i = 1; i < n_nodes; i++) assert_node_ends(&nodes[i], MR_OK, "");
        assert_int_equal(count_descriptors(), before);
    }
    free(bytes);
}

static void every_machine_learns_which_rank_has_failed(void **state)
{
    (void)state;
    const struct {
        int32_t rank;
        int kind;
        mr_status status;
        const char *words;
    } cases[] = {{0, DIE, MR_ERR_DEVICE, "rank 0 (cpu) was killed by SIGKILL"},
                 {2, DIE, MR_ERR_DEVICE, "rank 2 (cpu on machine 2) was killed by SIGKILL"},
                 {1, FAIL, MR_ERR_MEMORY, "rank 1 (on machine 1): no room"}};
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        node nodes[3] = {0};
        mr_group *group = start_all(nodes, cluster(3, 1, 3));
        assert_ok(mr_group_send(group, cases[i].rank, cases[i].kind, NULL, 0, &err));
        assert_fails(mr_group_receive(&(mr_buffer){0}, group, 0, ECHO, INFINITY, &err),
                     cases[i].status, cases[i].words);
        for (int j = 1; j < 3; j++) assert_node_ends(&nodes[j], cases[i].status, cases[i].words);
        mr_group_free(group);
    }
}

static void the_engines_own_failure_is_no_clean_end(void **state)
{
    (void)state;
    node nodes[2] = {0};
    mr_group *group = start_all(nodes, cluster(2, 1, 2));
    mr_group_fail(group, -1, &(mr_error){MR_ERR_MEMORY, "it does not fit"}, NULL);
    mr_group_free(group);
    assert_node_ends(&nodes[1], MR_ERR_MEMORY, "it does not fit");
}

static void waiting_has_a_limit(void **state)
{
    (void)state;
    static mr_machine machine;
    mr_engine_options options = cluster(2, 1, 2);
    mr_rendezvous rendezvous;
    mr_tunnel *tunnels[2] = {0};
    assert_ok(mr_machine_open(&machine, NULL, &options, &err));
    assert_ok(mr_rendezvous_open(&rendezvous, &machine, model, &options, &err));
    rendezvous.seconds = 0;
    assert_fails(mr_rendezvous_host(tunnels, &rendezvous, &err), MR_ERR_IO,
                 "machine 1 has not joined at 127.0.0.1 port");
    assert_fails(mr_rendezvous_join(tunnels, &rendezvous, &err), MR_ERR_IO,
                 "in 0 s: Connection refused");
    mr_rendezvous_close(&rendezvous);
    mr_machine_close(&machine);
}

static void a_secret_is_needed(void **state)
{
    (void)state;
    const char *const secrets[] = {NULL, "", "0123456789abcde", " 0123456789abcde\r\n"};
    for (size_t i = 0; i < MR_COUNT(secrets); i++) {
        mr_group *group;
        mr_engine_options options = cluster(2, 1, 2);
        options.cluster_secret = secrets[i];
        assert_fails(mr_group_start(&group, NULL, model, &options, NULL, NULL, &err),
                     MR_ERR_ARGUMENT, "MILLRACE_CLUSTER_SECRET");
        options.node_rank = 1;
        assert_fails(mr_node_run(model, &options, &err), MR_ERR_ARGUMENT, "at least 16 bytes");
    }
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "rank") == 0) _exit(mr_rank_run(NULL));
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(streams_longer_than_their_window_reach_every_rank),
        cmocka_unit_test(every_machine_learns_which_rank_has_failed),
        cmocka_unit_test(the_engines_own_failure_is_no_clean_end),
        cmocka_unit_test(waiting_has_a_limit),
        cmocka_unit_test(a_secret_is_needed),
    };
    return cmocka_run_group_tests(tests, make_model, free_model);
}
