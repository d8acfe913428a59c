/* A rank's NCCL communicators, and the calls on them. The functions that take an mr_device are
 * entries of mr_backend, and backend.h describes them. */
#pragma once

#include "backend/cuda/runtime/gpu.h"

/* What connect() leaves in mr_gpu. It does not change afterwards, so any thread may read it. */
typedef struct mr_communicators {
    mr_links links;
    mr_nccl nccl;
    /* Each is NULL if it would have no other rank. In those between two stages, the earlier stage
     * is rank 0. */
    ncclComm_t stage, previous, next;
    mr_kernel *pdl_fence; /* NULL unless this NCCL needs it */
    void *warm_up_memory; /* only if connect() has failed */
} mr_communicators;

mr_status mr_gpu_connect(mr_device *device, const mr_links *links, mr_error *err);
mr_status mr_gpu_broadcast(mr_device *device, void *memory, size_t size, mr_error *err);
mr_status mr_gpu_check_connections(mr_device *device, mr_error *err);
void mr_communicators_close(mr_gpu *gpu);

/* The ranks that take part in the stage's collectives: 1 if the device is not connected. */
static inline int32_t mr_stage_ranks(const mr_gpu *gpu)
{
    return gpu->communicators ? gpu->communicators->links.n_ranks : 1;
}

/* NCCL picks its algorithm by a message's size, and with that the order of a sum. The order matters
 * from three terms on, so a deterministic engine then gathers the terms and adds them itself. */
static inline bool mr_sums_in_rank_order(const mr_gpu *gpu)
{
    return gpu->config.deterministic && mr_stage_ranks(gpu) > 2;
}

/* These queue work on gpu->stream, and may be captured. Each needs its communicator. */
mr_status mr_nccl_all_reduce(mr_gpu *gpu, float *values, size_t count, mr_error *err);
/* `to` gets `size` bytes from each rank, in rank order. */
mr_status mr_nccl_all_gather(mr_gpu *gpu, void *to, const void *from, size_t size, mr_error *err);
mr_status mr_nccl_send(mr_gpu *gpu, const void *from, size_t size, mr_error *err);
mr_status mr_nccl_receive(mr_gpu *gpu, void *to, size_t size, mr_error *err);
