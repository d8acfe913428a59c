/* collective_ranks CACHE DEVICE TP PP [deterministic] [unchecked]
 *
 * Starts TP x PP processes on one device, connects them, and checks each collective on random
 * values: directly, and then in a CUDA graph if the device has those. `unchecked` is for the mock,
 * which computes nothing. */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "backend/backend.h"
#include "base/error.h"
#include "base/memory.h"

/* A whole step has more than the floats that a deterministic sum gathers at a time. */
enum { WIDTH = 4100, MAX_ROWS = 520, MAX_TP = 8, COUNT = WIDTH * MAX_ROWS };
static const int32_t STARTS[MAX_TP + 1] = {0, 1024, 1536, 2816, 2819, 3000, 3064, 4000, WIDTH};

typedef struct rank {
    mr_device *device;
    mr_links links;
    int32_t stage;
    bool deterministic, checked;
    mr_prepared *prepared[MR_RECEIVE + 1];
    float *src, *dst, *host; /* each of COUNT */
    uint64_t round;
} rank;

#define ON(self, ...) (self)->device->backend->__VA_ARGS__

/* What a rank gives in this round, in (-1, 1). */
static float value_of(const rank *self, int32_t stage, int32_t index, size_t i)
{
    uint64_t seed = self->round << 48 | (uint64_t)stage << 40 | (uint64_t)index << 32 | i;
    return (float)(int32_t)mr_mix(seed) * 0x1p-31f;
}

static int32_t width_of(int32_t index)
{
    return STARTS[index + 1] - STARTS[index];
}

static float expected_at(const rank *self, mr_collective kind, size_t i)
{
    if (kind == MR_RECEIVE) return value_of(self, self->stage - 1, self->links.rank, i);
    if (kind == MR_ALL_GATHER) {
        int32_t width = STARTS[self->links.n_ranks], column = (int32_t)(i % width), from = 0;
        while (column >= STARTS[from + 1]) from++;
        return value_of(self, self->stage, from,
                        i / width * width_of(from) + column - STARTS[from]);
    }
    float sum = 0;
    for (int32_t r = 0; r < self->links.n_ranks; r++) sum += value_of(self, self->stage, r, i);
    return sum;
}

static mr_status fill(rank *self, float *memory, size_t count, mr_error *err)
{
    self->round++;
    for (size_t i = 0; i < count && self->checked; i++)
        self->host[i] = value_of(self, self->stage, self->links.rank, i);
    return ON(self, copy_in(self->device, memory, self->host, count * sizeof(float), err));
}

static mr_status compare(rank *self, mr_collective kind, size_t count, mr_error *err)
{
    MR_TRY(ON(self, copy_out(self->device, self->host, self->dst, count * sizeof(float), err)));
    /* In another order, each of the n - 1 additions rounds a sum below n, on either side. */
    int32_t n = self->links.n_ranks;
    bool any_order = kind == MR_ALL_REDUCE && self->device->is_gpu && !self->deterministic && n > 2;
    float tolerance = any_order ? (float)(2 * (n - 1) * n) * 0x1p-24f : 0;
    for (size_t i = 0; i < count && self->checked; i++)
        if (!(fabsf(self->host[i] - expected_at(self, kind, i)) <= tolerance))
            return mr_fail(err, MR_ERR_DEVICE, "collective %d gave %.9g, not %.9g, at %zu of %zu",
                           kind, self->host[i], expected_at(self, kind, i), i, count);
    return MR_OK;
}

/* Every rank compares its bits with those of rank 0, which come by broadcast. */
static mr_status compare_with_rank_0(rank *self, size_t count, mr_error *err)
{
    size_t size = count * sizeof(float);
    uint64_t ours = self->checked ? mr_hash(0, self->host, size) : 0;
    if (self->links.rank)
        MR_TRY(ON(self, fill_random(self->device, self->dst, MR_F32, count, 1, err)));
    MR_TRY(ON(self, broadcast(self->device, self->dst, size, err)));
    MR_TRY(ON(self, copy_out(self->device, self->host, self->dst, size, err)));
    if (!self->checked || ours == mr_hash(0, self->host, size)) return MR_OK;
    return mr_fail(err, MR_ERR_DEVICE, "a sum differs from the broadcast of rank 0's");
}

static mr_status run(rank *self, mr_collective kind, int32_t n_rows, bool in_graph, mr_error *err)
{
    mr_device *device = self->device;
    mr_operands operands = {.src = {self->src}, .dst = self->dst};
    mr_batch batch = {.n_tokens = kind == MR_ALL_GATHER ? 1 : n_rows, .n_logit_rows = n_rows};
    if (!self->prepared[kind]) return MR_OK;
    if (!in_graph) return ON(self, run(device, self->prepared[kind], &operands, &batch, err));
    mr_graph *graph;
    MR_TRY(ON(self, begin_capture(device, err)));
    MR_TRY(ON(self, run(device, self->prepared[kind], &operands, &batch, err)));
    MR_TRY(ON(self, end_capture(&graph, device, err)));
    MR_TRY(ON(self, replay(device, graph, err)));
    MR_TRY(ON(self, wait(device, err)));
    ON(self, free_graph(device, graph));
    return MR_OK;
}

static mr_status check_step(rank *self, int32_t n_rows, bool in_graph, mr_error *err)
{
    size_t count = (size_t)n_rows * WIDTH;
    MR_TRY(fill(self, self->src, count, err));
    MR_TRY(run(self, MR_RECEIVE, n_rows, in_graph, err));
    if (self->stage) MR_TRY(compare(self, MR_RECEIVE, count, err));
    MR_TRY(run(self, MR_SEND, n_rows, in_graph, err));

    MR_TRY(run(self, MR_ALL_GATHER, n_rows, in_graph, err));
    MR_TRY(compare(self, MR_ALL_GATHER, (size_t)n_rows * STARTS[self->links.n_ranks], err));

    MR_TRY(fill(self, self->dst, count, err));
    MR_TRY(run(self, MR_ALL_REDUCE, n_rows, in_graph, err));
    MR_TRY(compare(self, MR_ALL_REDUCE, count, err));
    return compare_with_rank_0(self, count, err);
}

static mr_status prepare(rank *self, mr_error *err)
{
    const mr_links *links = &self->links;
    const mr_limits limits = {.tokens = MAX_ROWS, .logit_rows = MAX_ROWS};
    for (mr_collective kind = MR_ALL_REDUCE; kind <= MR_RECEIVE; kind++) {
        if ((kind == MR_SEND && links->next < 0) || (kind == MR_RECEIVE && links->previous < 0))
            continue;
        mr_op op = {MR_OP_COLLECTIVE,
                    "collective",
                    MR_BF16,
                    .src = {{.width = WIDTH}},
                    .dst = {.width = WIDTH},
                    .collective = {kind, true, links->n_ranks, STARTS}};
        if (kind == MR_ALL_GATHER)
            op.src[0].width = width_of(links->rank), op.dst.width = STARTS[links->n_ranks];
        MR_TRY(ON(self, prepare(&self->prepared[kind], self->device, &op, &limits, err)));
    }
    return ON(self, finish_preparing(self->device, err));
}

/* As a runner's life: the sums are in symmetric memory, which is counted and then given back. */
static mr_status check_with_new_memory(rank *self, bool in_graph, mr_error *err)
{
    mr_device *device = self->device;
    const mr_backend *backend = device->backend;
    size_t size = COUNT * sizeof(float), available, before, during, after;
    MR_TRY(backend->memory_use(&available, &before, device, err));
    MR_TRY(backend->allocate((void **)&self->src, device, size, err));
    MR_TRY((backend->allocate_symmetric ? backend->allocate_symmetric : backend->allocate)(
        (void **)&self->dst, device, size, err));
    if (backend->register_symmetric) MR_TRY(backend->register_symmetric(device, err));
    MR_TRY(backend->memory_use(&available, &during, device, err));

    static const int32_t ROWS[] = {1, 7, MAX_ROWS};
    MR_TRY(run(self, MR_ALL_GATHER, 0, false, err));
    for (size_t i = 0; i < MR_COUNT(ROWS); i++) MR_TRY(check_step(self, ROWS[i], in_graph, err));

    backend->release(device, self->src);
    backend->release(device, self->dst);
    MR_TRY(backend->memory_use(&available, &after, device, err));
    if (during >= before + 2 * size && after == before) return MR_OK;
    return mr_fail(err, MR_ERR_DEVICE, "it held %zu, %zu and %zu bytes", before, during, after);
}

static mr_status run_rank(rank *self, const mr_device_config *config, mr_error *err)
{
    static float host[COUNT];
    self->host = host;
    MR_TRY(mr_device_open(&self->device, config, err));
    const mr_backend *backend = self->device->backend;
    MR_TRY(backend->connect(self->device, &self->links, err));
    MR_TRY(prepare(self, err));
    MR_TRY(check_with_new_memory(self, false, err));
    if (backend->begin_capture) MR_TRY(check_with_new_memory(self, true, err));
    if (backend->check_connections) MR_TRY(backend->check_connections(self->device, err));
    for (size_t i = 0; i < MR_COUNT(self->prepared); i++)
        backend->free_prepared(self->device, self->prepared[i]);
    backend->close(self->device);
    return MR_OK;
}

static void link_pair(int *a, int *b)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair)) perror("socketpair"), exit(1);
    *a = pair[0], *b = pair[1];
}

static void link_ranks(rank *ranks, int32_t tp, int32_t n_ranks)
{
    for (int32_t i = 0; i < n_ranks; i++) {
        mr_links *links = &ranks[i].links;
        *links = (mr_links){.rank = i % tp, .n_ranks = tp, .previous = -1, .next = -1};
        ranks[i].stage = i / tp;
        for (int32_t r = 0; r < MR_MAX_RANKS; r++) links->peers[r] = -1;
        if (i % tp) link_pair(&links->peers[0], &ranks[i - i % tp].links.peers[i % tp]);
        if (i >= tp) link_pair(&links->previous, &ranks[i - tp].links.next);
    }
}

/* NCCL lets ranks share a card only if they seem to be on different hosts. */
static void pose_as_host(int32_t index)
{
    char name[32];
    snprintf(name, sizeof name, "rank%d", index);
    setenv("NCCL_HOSTID", name, 1);
    setenv("NCCL_NET", "Socket", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    setenv("NCCL_P2P_DISABLE", "1", 1);
    setenv("NCCL_SHM_DISABLE", "1", 1);
}

/* The first failure ends the others, which would wait for it. */
static int wait_for_ranks(pid_t *children, int32_t n_ranks)
{
    int failed = 0, status;
    for (pid_t ended; (ended = wait(&status)) > 0;) {
        failed |= status != 0;
        for (int32_t i = 0; i < n_ranks; i++) {
            if (children[i] == ended) children[i] = 0;
            if (failed && children[i]) kill(children[i], SIGKILL);
        }
    }
    return failed;
}

static bool has_word(char **words, const char *word)
{
    while (*words && strcmp(*words, word) != 0) words++;
    return *words;
}

int main(int argc, char **argv)
{
    static rank ranks[MR_MAX_RANKS];
    if (argc < 5) return 2;
    int32_t tp = (int32_t)strtol(argv[3], NULL, 10),
            n_ranks = tp * (int32_t)strtol(argv[4], NULL, 10);
    if (tp < 1 || tp > MAX_TP || n_ranks > MR_MAX_RANKS) return 2;
    mr_device_config config = {argv[2], argv[1], .threads = 1, .tuning = MR_TUNING_OFF,
                               .deterministic = has_word(argv + 5, "deterministic")};
    link_ranks(ranks, tp, n_ranks);
    pid_t children[MR_MAX_RANKS];
    for (int32_t i = 0; i < n_ranks; i++) {
        if ((children[i] = fork()) < 0) return perror("fork"), 1;
        if (children[i]) continue;
        alarm(300);
        pose_as_host(i);
        ranks[i].deterministic = config.deterministic;
        ranks[i].checked = !has_word(argv + 5, "unchecked");
        mr_error err;
        if (run_rank(&ranks[i], &config, &err) == MR_OK) exit(0);
        fprintf(stderr, "rank %d: status %d: %s\n", i, err.status, err.message);
        _exit(1);
    }
    return wait_for_ranks(children, n_ranks);
}
