/* The CPU's collectives, with a thread for each rank and socket pairs between them. */
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "backend/backend.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/socket.h"
#include "base/threads.h"
#include "check.h"

enum { MAX_RANKS = 8, BUFFER = 4096 };

typedef struct rank {
    mr_device *device;
    mr_links links;
    mr_op op;
    mr_batch batch;
    void *src, *dst;
    size_t broadcast; /* bytes of dst to broadcast, in place of running `op` */
    mr_error error;
} rank;

static void link_pair(int *a, int *b)
{
    int pair[2], size = BUFFER;
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
    for (int i = 0; i < 2; i++)
        assert_int_equal(setsockopt(pair[i], SOL_SOCKET, SO_SNDBUF, &size, sizeof size), 0);
    *a = pair[0], *b = pair[1];
}

static void open_rank(rank *self, int32_t index, int32_t n_ranks)
{
    *self = (rank){.links = {.rank = index, .n_ranks = n_ranks, .previous = -1, .next = -1}};
    for (int32_t i = 0; i < MR_MAX_RANKS; i++) self->links.peers[i] = -1;
    assert_ok(mr_cpu_open(&self->device, &(mr_device_config){.threads = 1}, &err));
}

static void connect_rank(rank *self)
{
    assert_ok(self->device->backend->connect(self->device, &self->links, &err));
}

static void open_stage(rank *ranks, int32_t n_ranks)
{
    for (int32_t r = 0; r < n_ranks; r++) open_rank(&ranks[r], r, n_ranks);
    for (int32_t r = 1; r < n_ranks; r++)
        link_pair(&ranks[0].links.peers[r], &ranks[r].links.peers[0]);
    for (int32_t r = 0; r < n_ranks; r++) connect_rank(&ranks[r]);
}

static void close_ranks(rank *ranks, int32_t n_ranks)
{
    for (rank *self = ranks; self < ranks + n_ranks; self++) {
        self->device->backend->close(self->device);
        for (int32_t i = 0; i < MR_MAX_RANKS; i++)
            if (self->links.peers[i] >= 0) close(self->links.peers[i]);
        if (self->links.previous >= 0) close(self->links.previous);
        if (self->links.next >= 0) close(self->links.next);
        mr_free(self->src);
        mr_free(self->dst);
    }
}

static mr_status run_op(rank *self, mr_error *err)
{
    const mr_backend *backend = self->device->backend;
    if (self->broadcast) return backend->broadcast(self->device, self->dst, self->broadcast, err);
    mr_prepared *prepared;
    mr_limits limits = {.tokens = self->batch.n_tokens, .logit_rows = self->batch.n_logit_rows};
    MR_TRY(backend->prepare(&prepared, self->device, &self->op, &limits, err));
    mr_operands operands = {.src = {self->src}, .dst = self->dst};
    mr_status status = backend->run(self->device, prepared, &operands, &self->batch, err);
    backend->free_prepared(self->device, prepared);
    return status;
}

static void *run_rank(void *self)
{
    run_op(self, &((rank *)self)->error);
    return NULL;
}

static void run_together(rank *ranks, int32_t n_ranks)
{
    pthread_t threads[MAX_RANKS];
    for (int32_t r = 0; r < n_ranks; r++)
        assert_int_equal(mr_thread_start(&threads[r], run_rank, &ranks[r]), 0);
    for (int32_t r = 0; r < n_ranks; r++) pthread_join(threads[r], NULL);
    for (int32_t r = 0; r < n_ranks; r++) assert_string_equal(ranks[r].error.message, "");
}

/* Exactly as large as asked, so that the sanitizers see a step beyond it. */
static void *random_array(mr_float_type type, size_t count, uint64_t seed)
{
    char *array = mr_alloc(count, mr_float_size(type));
    assert_non_null(array);
    for (size_t i = 0; i < count; i++)
        mr_narrow(array + i * mr_float_size(type), type, &(float){random_normal(&seed)}, 1);
    return array;
}

static mr_op collective(mr_collective kind, mr_view src, mr_view dst)
{
    return (mr_op){MR_OP_COLLECTIVE, .src = {src}, .dst = dst, .collective = {.kind = kind}};
}

static const int32_t SIZES[] = {1, 2, 3, 8};

static void all_reduce_sums_in_rank_order(void **state)
{
    (void)state;
    enum { ROWS = 37, WIDTH = 1001, COUNT = ROWS * WIDTH };
    for (size_t s = 0; s < MR_COUNT(SIZES); s++) {
        rank ranks[MAX_RANKS];
        open_stage(ranks, SIZES[s]);
        float *expected = mr_alloc(COUNT, sizeof *expected);
        for (int32_t r = 0; r < SIZES[s]; r++) {
            ranks[r].op = collective(MR_ALL_REDUCE, (mr_view){0}, (mr_view){.width = WIDTH});
            ranks[r].batch.n_tokens = ROWS;
            ranks[r].dst = random_array(MR_F32, COUNT, r);
            for (size_t i = 0; i < COUNT; i++) expected[i] += ((float *)ranks[r].dst)[i];
        }
        run_together(ranks, SIZES[s]);
        for (int32_t r = 0; r < SIZES[s]; r++)
            assert_memory_equal(ranks[r].dst, expected, COUNT * sizeof *expected);
        mr_free(expected);
        close_ranks(ranks, SIZES[s]);
    }
}

static const int32_t STARTS[] = {0, 640, 1281, 1284, 4000, 4001, 4100, 4164, 5003};

static void set_gather(rank *self, int32_t n_ranks, mr_float_type type, int32_t n_rows)
{
    int32_t r = self->links.rank, width = STARTS[r + 1] - STARTS[r];
    self->op = collective(MR_ALL_GATHER, (mr_view){.width = width, .type = type},
                          (mr_view){.width = STARTS[n_ranks], .type = type});
    self->op.collective = (mr_collective_op){MR_ALL_GATHER, type == MR_F32, n_ranks, STARTS};
    self->batch = type == MR_F32 ? (mr_batch){.n_tokens = 99, .n_logit_rows = n_rows}
                                 : (mr_batch){.n_tokens = n_rows, .n_logit_rows = 99};
    self->src = random_array(type, (size_t)MR_MAX(n_rows, 1) * width, r);
    self->dst = random_array(type, (size_t)MR_MAX(n_rows, 1) * STARTS[n_ranks], 100 + r);
}

/* Whether the columns of rank `part` in `self` hold the rows of `from`, repeated if too narrow. */
static void check_part(const rank *self, int32_t part, const rank *from, size_t n_rows)
{
    size_t size = mr_float_size(self->op.dst.type), width = from->op.src[0].width;
    if (!width) fail_test("check_part", "a rank has no columns");
    for (size_t row = 0; row < n_rows; row++)
        for (int32_t c = STARTS[part]; c < STARTS[part + 1]; c++)
            assert_memory_equal(
                (char *)self->dst + (row * self->op.dst.width + c) * size,
                (char *)from->src + (row * width + (c - STARTS[part]) % width) * size, size);
}

static void all_gather_joins_unequal_parts(void **state)
{
    (void)state;
    static const struct {
        mr_float_type type;
        int32_t n_rows;
    } cases[] = {{MR_F32, 13}, {MR_BF16, 9}, {MR_F16, 1}, {MR_F32, 0}};
    for (size_t s = 0; s < MR_COUNT(SIZES); s++)
        for (size_t i = 0; i < MR_COUNT(cases); i++) {
            rank ranks[MAX_RANKS];
            int32_t n = SIZES[s];
            open_stage(ranks, n);
            for (int32_t r = 0; r < n; r++)
                set_gather(&ranks[r], n, cases[i].type, cases[i].n_rows);
            run_together(ranks, n);
            for (int32_t r = 0; r < n; r++)
                for (int32_t part = 0; part < n; part++)
                    check_part(&ranks[r], part, &ranks[part], cases[i].n_rows);
            close_ranks(ranks, n);
        }
}

static void broadcast_copies_rank_0(void **state)
{
    (void)state;
    enum { COUNT = 30001 };
    float *expected = random_array(MR_F32, COUNT, 0);
    for (size_t s = 0; s < MR_COUNT(SIZES); s++) {
        rank ranks[MAX_RANKS];
        open_stage(ranks, SIZES[s]);
        for (int32_t r = 0; r < SIZES[s]; r++) {
            ranks[r].dst = random_array(MR_F32, COUNT, r);
            ranks[r].broadcast = COUNT * sizeof(float);
        }
        run_together(ranks, SIZES[s]);
        for (int32_t r = 0; r < SIZES[s]; r++)
            assert_memory_equal(ranks[r].dst, expected, COUNT * sizeof(float));
        close_ranks(ranks, SIZES[s]);
    }
    mr_free(expected);
}

static void stages_send_and_receive(void **state)
{
    (void)state;
    enum { ROWS = 41, WIDTH = 999, COUNT = ROWS * WIDTH };
    for (mr_float_type type = MR_F32; type <= MR_F16; type++) {
        rank ranks[2];
        mr_view view = {.width = WIDTH, .type = type};
        for (int i = 0; i < 2; i++) open_rank(&ranks[i], 0, 1);
        link_pair(&ranks[0].links.next, &ranks[1].links.previous);
        for (int i = 0; i < 2; i++) connect_rank(&ranks[i]), ranks[i].batch.n_tokens = ROWS;
        ranks[0].op = collective(MR_SEND, view, (mr_view){0});
        ranks[1].op = collective(MR_RECEIVE, (mr_view){0}, view);
        ranks[0].src = random_array(type, COUNT, 1);
        ranks[1].dst = random_array(type, COUNT, 2);
        run_together(ranks, 2);
        assert_memory_equal(ranks[1].dst, ranks[0].src, COUNT * mr_float_size(type));

        shutdown(ranks[0].links.next, SHUT_RDWR);
        assert_fails(run_op(&ranks[0], &err), MR_ERR_IO, "next pipeline stage: the peer closed");
        assert_fails(run_op(&ranks[1], &err), MR_ERR_IO, "previous pipeline stage: the peer");
        ranks[1].op = ranks[0].op;
        assert_fails(run_op(&ranks[1], &err), MR_ERR_ARGUMENT, "none to send to");
        close_ranks(ranks, 2);
    }
}

static void an_unconnected_device_leaves_collectives_out(void **state)
{
    (void)state;
    enum { ROWS = 5 };
    rank self;
    open_rank(&self, 1, 8);
    set_gather(&self, 8, MR_F32, ROWS);
    assert_ok(run_op(&self, &err));
    for (int32_t part = 0; part < 8; part++) check_part(&self, part, &self, ROWS);

    mr_view view = self.op.dst;
    self.batch.n_tokens = ROWS;
    for (mr_collective kind = MR_ALL_REDUCE; kind <= MR_RECEIVE; kind++) {
        if (kind == MR_ALL_GATHER) continue;
        self.op = collective(kind, view, view);
        assert_ok(run_op(&self, &err));
    }
    self.broadcast = 64;
    assert_ok(run_op(&self, &err));
    self.op.src[0].width = STARTS[2] - STARTS[1];
    for (int32_t part = 0; part < 8; part++) check_part(&self, part, &self, ROWS);
    close_ranks(&self, 1);
}

static void a_lost_rank_is_named(void **state)
{
    (void)state;
    rank ranks[3];
    open_stage(ranks, 3);
    for (int32_t r = 0; r < 3; r++) set_gather(&ranks[r], 3, MR_F32, 1);
    assert_ok(mr_socket_write(ranks[1].links.peers[0], ranks[1].src, 641 * sizeof(float), &err));
    assert_ok(mr_socket_write(ranks[2].links.peers[0], ranks[2].src, 5, &err));
    shutdown(ranks[2].links.peers[0], SHUT_RDWR);
    assert_fails(run_op(&ranks[0], &err), MR_ERR_IO, "lost rank 2 of its stage: the peer closed");
    close_ranks(ranks, 3);
}

static void views_that_do_not_fit_are_refused(void **state)
{
    (void)state;
    rank ranks[2];
    open_stage(ranks, 2);
    set_gather(&ranks[0], 3, MR_F32, 1);
    assert_fails(run_op(&ranks[0], &err), MR_ERR_ARGUMENT, "over 3 ranks");
    ranks[0].op.collective.n_ranks = 2;
    assert_fails(run_op(&ranks[0], &err), MR_ERR_ARGUMENT, "do not cover");
    set_gather(&ranks[1], 2, MR_F32, 1);
    ranks[1].op.src[0].width = STARTS[1];
    assert_fails(run_op(&ranks[1], &err), MR_ERR_ARGUMENT, "is not 640 wide");
    ranks[1].op = collective(MR_ALL_REDUCE, (mr_view){0}, (mr_view){.width = 8, .type = MR_F16});
    assert_fails(run_op(&ranks[1], &err), MR_ERR_ARGUMENT, "not f16");
    close_ranks(ranks, 2);
}

static void ignore_signal(int number)
{
    (void)number;
}

typedef struct interrupter {
    pthread_t reader;
    int socket;
    const char *bytes;
} interrupter;

static void *write_between_signals(void *context)
{
    const interrupter *self = context;
    for (int i = 0; i < 16; i++) {
        usleep(500);
        pthread_kill(self->reader, SIGUSR1);
        if (i % 2) mr_socket_write(self->socket, self->bytes + i / 2, 1, NULL);
    }
    return NULL;
}

static void a_signal_does_not_cut_a_read_short(void **state)
{
    (void)state;
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore_signal}, NULL);
    interrupter writer = {pthread_self(), .bytes = "12345678"};
    int socket;
    link_pair(&socket, &writer.socket);
    pthread_t thread;
    assert_int_equal(mr_thread_start(&thread, write_between_signals, &writer), 0);
    char bytes[8];
    assert_ok(mr_socket_read(bytes, socket, sizeof bytes, &err));
    pthread_join(thread, NULL);
    assert_memory_equal(bytes, writer.bytes, sizeof bytes);
    close(socket), close(writer.socket);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_reduce_sums_in_rank_order),
        cmocka_unit_test(all_gather_joins_unequal_parts),
        cmocka_unit_test(broadcast_copies_rank_0),
        cmocka_unit_test(stages_send_and_receive),
        cmocka_unit_test(an_unconnected_device_leaves_collectives_out),
        cmocka_unit_test(a_lost_rank_is_named),
        cmocka_unit_test(views_that_do_not_fit_are_refused),
        cmocka_unit_test(a_signal_does_not_cut_a_read_short),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
