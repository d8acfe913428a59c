#include "backend/cuda/collectives/communicators.h"

#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/runtime/memory.h"
#include "base/socket.h"

/* ---- Calls on the stream --------------------------------------------------------------------- */

/* NCCL's kernels neither trigger a PDL successor nor run one block on each SM. */
static mr_status queued(mr_gpu *gpu, mr_status status)
{
    gpu->pdl_next = gpu->sms_balanced = false;
    return status;
}

#define QUEUE(gpu, err, communicator, ...)                                                         \
    queued((gpu), MR_NCCL(&(gpu)->communicators->nccl, err, __VA_ARGS__,                           \
                          (gpu)->communicators->communicator, (gpu)->stream))

/* From 2.28 until 2.30.7, NCCL launches its symmetric kernels with PDL, but they lack the PDL wait.
 * Our kernels trigger their successor early, so those would read rows that are not yet written. */
static bool needs_fence(const mr_gpu *gpu)
{
    int version = gpu->communicators->nccl.library.version;
    return gpu->communicators->stage && gpu->card.arch >= 90 && version >= 22800 && version < 23007;
}

/* Goes before each call that has a symmetric kernel. */
static mr_status fence(mr_gpu *gpu, mr_error *err)
{
    const mr_kernel *kernel = gpu->communicators->pdl_fence;
    return kernel ? mr_launch(gpu, kernel, (mr_grid){1, 1, 1}, &(int){0}, err) : MR_OK;
}

mr_status mr_nccl_all_reduce(mr_gpu *gpu, float *values, size_t count, mr_error *err)
{
    MR_TRY(fence(gpu, err));
    return QUEUE(gpu, err, stage, ncclAllReduce, values, values, count, ncclFloat32, ncclSum);
}

mr_status mr_nccl_all_gather(mr_gpu *gpu, void *to, const void *from, size_t size, mr_error *err)
{
    MR_TRY(fence(gpu, err));
    return QUEUE(gpu, err, stage, ncclAllGather, from, to, size, ncclUint8);
}

mr_status mr_nccl_send(mr_gpu *gpu, const void *from, size_t size, mr_error *err)
{
    return QUEUE(gpu, err, next, ncclSend, from, size, ncclUint8, 1);
}

mr_status mr_nccl_receive(mr_gpu *gpu, void *to, size_t size, mr_error *err)
{
    return QUEUE(gpu, err, previous, ncclRecv, to, size, ncclUint8, 0);
}

mr_status mr_gpu_broadcast(mr_device *device, void *memory, size_t size, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    if (mr_stage_ranks(gpu) == 1 || !size) return MR_OK;
    return QUEUE(gpu, err, stage, ncclBroadcast, memory, memory, size, ncclUint8, 0);
}

/* ---- Connecting ------------------------------------------------------------------------------ */

/* Rank 0 makes the id and writes it to sockets[1..n_ranks); the others read it from sockets[0]. */
static mr_status join(ncclComm_t *out, const mr_nccl *nccl, int32_t rank, int32_t n_ranks,
                      const int *sockets, mr_error *err)
{
    ncclUniqueId id;
    MR_TRY(rank ? mr_socket_read(&id, sockets[0], sizeof id, err)
                : MR_NCCL(nccl, err, ncclGetUniqueId, &id));
    for (int32_t peer = 1; peer < n_ranks && !rank; peer++)
        MR_TRY(mr_socket_write(sockets[peer], &id, sizeof id, err));
    ncclComm_t communicator; /* a failure may leave one that cannot be destroyed */
    MR_TRY(MR_NCCL(nccl, err, ncclCommInitRank, &communicator, n_ranks, id, rank));
    *out = communicator;
    return MR_OK;
}

/* NCCL makes an algorithm's connections and buffers at its first use, and picks the algorithm by
 * size. So each call is made with every power of four in this range. */
enum { SMALLEST_WARM_UP = 256, LARGEST_WARM_UP = 16 << 20 };

typedef mr_status warm_up_call(mr_gpu *gpu, void *memory, size_t size, mr_error *err);

static mr_status call_stage(mr_gpu *gpu, void *memory, size_t size, mr_error *err)
{
    const mr_links *links = &gpu->communicators->links;
    size_t part = size / links->n_ranks;
    MR_TRY(mr_nccl_all_reduce(gpu, memory, size / sizeof(float), err));
    MR_TRY(mr_nccl_all_gather(gpu, memory, (char *)memory + links->rank * part, part, err));
    return mr_gpu_broadcast(&gpu->device, memory, size, err);
}

static mr_status call_next(mr_gpu *gpu, void *memory, size_t size, mr_error *err)
{
    return mr_nccl_send(gpu, memory, size, err);
}

static mr_status warm_up(mr_gpu *gpu, warm_up_call *call, void *memory, mr_error *err)
{
    for (size_t size = SMALLEST_WARM_UP; size <= LARGEST_WARM_UP; size *= 4)
        MR_TRY(call(gpu, memory, size, err));
    return MR_CU(gpu, err, cuStreamSynchronize, gpu->stream);
}

/* Joining and warming up wait for a communicator's other ranks. All ranks take theirs in one order,
 * the stages' own and then the links from the first stage on, so none can wait in a cycle. */
static mr_status join_all(mr_gpu *gpu, void *memory, mr_error *err)
{
    mr_communicators *self = gpu->communicators;
    const mr_links *links = &self->links;
    const struct {
        ncclComm_t *communicator;
        int32_t rank, n_ranks;
        const int *sockets;
        warm_up_call *call;
        const char *whom;
    } order[] = {
        {&self->stage, links->rank, links->n_ranks, links->peers, call_stage, "its stage's ranks"},
        {&self->previous, 1, links->previous < 0 ? 1 : 2, &links->previous, mr_nccl_receive,
         "the previous pipeline stage"},
        {&self->next, 0, links->next < 0 ? 1 : 2, (const int[]){-1, links->next}, call_next,
         "the next pipeline stage"},
    };
    MR_TRY(mr_gpu_clear(gpu, memory, LARGEST_WARM_UP, err));
    for (size_t i = 0; i < MR_COUNT(order); i++) {
        if (order[i].n_ranks == 1) continue;
        mr_status status = join(order[i].communicator, &self->nccl, order[i].rank, order[i].n_ranks,
                                order[i].sockets, err);
        if (status == MR_OK) status = warm_up(gpu, order[i].call, memory, err);
        if (status == MR_OK) continue;
        mr_error_prefix(err, "cannot connect to %s", order[i].whom);
        return status;
    }
    return MR_OK;
}

mr_status mr_gpu_connect(mr_device *device, const mr_links *links, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    mr_communicators *self = gpu->communicators = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    self->links = *links;
    if (links->n_ranks == 1 && links->previous < 0 && links->next < 0) return MR_OK;

    void *memory = NULL;
    mr_status status = mr_nccl_open(&self->nccl, gpu->driver.library.version, err);
    if (status == MR_OK) status = mr_gpu_allocate(&memory, device, LARGEST_WARM_UP, err);
    if (status == MR_OK) status = join_all(gpu, memory, err);
    if (status != MR_OK) {
        self->warm_up_memory = memory; /* releasing waits for the stream, and that for a peer */
        return status;
    }
    mr_gpu_release(device, memory);
    if (!needs_fence(gpu)) return MR_OK;
    return mr_kernel_request(&self->pdl_fence, gpu, "pdl_fence", &(mr_buffer){0}, 1, 0, err);
}

mr_status mr_gpu_check_connections(mr_device *device, mr_error *err)
{
    const mr_communicators *self = ((const mr_gpu *)device)->communicators;
    if (!self) return MR_OK;
    const ncclComm_t all[] = {self->stage, self->previous, self->next};
    for (size_t i = 0; i < MR_COUNT(all); i++) {
        ncclResult_t state = 0;
        if (all[i]) MR_TRY(MR_NCCL(&self->nccl, err, ncclCommGetAsyncError, all[i], &state));
        if (state != ncclInProgress) MR_TRY(mr_nccl_check(&self->nccl, state, "a connection", err));
    }
    return MR_OK;
}

void mr_communicators_close(mr_gpu *gpu)
{
    mr_communicators *self = gpu->communicators;
    if (!self) return;
    const ncclComm_t all[] = {self->stage, self->previous, self->next};
    for (size_t i = 0; i < MR_COUNT(all); i++)
        if (all[i]) self->nccl.ncclCommDestroy(all[i]);
    mr_gpu_release(&gpu->device, self->warm_up_memory);
    mr_free(self);
}
