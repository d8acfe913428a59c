#include "backend/cuda/collectives/symmetric.h"

#include "backend/cuda/collectives/communicators.h"
#include "backend/cuda/runtime/memory.h"

enum { GRANULARITY = 2 << 20 }; /* what ncclMemAlloc() rounds a size up to */

typedef struct mr_window {
    struct mr_window *next; /* in the order of allocation, which is that of registration */
    void *memory;
    size_t size;
    bool registered;
    ncclWindow_t handle; /* may stay NULL, where NCCL cannot use windows */
} mr_window;

/* Whether the cards can reach each other is left to NCCL. If they cannot, registering succeeds and
 * its ordinary kernels run. */
static bool uses_windows(const mr_gpu *gpu)
{
    return mr_stage_ranks(gpu) > 1 && gpu->communicators->nccl.has_windows &&
           !mr_sums_in_rank_order(gpu);
}

mr_status mr_gpu_allocate_symmetric(void **out, mr_device *device, size_t size, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    if (!uses_windows(gpu)) return mr_gpu_allocate(out, device, size, err);
    *out = NULL;
    mr_window *window = mr_alloc(1, sizeof *window);
    if (!window) return mr_fail_memory(err);
    window->size = MR_ROUND_UP(MR_MAX(size, 1), GRANULARITY);
    mr_status status =
        MR_NCCL(&gpu->communicators->nccl, err, ncclMemAlloc, &window->memory, window->size);
    if (status != MR_OK) {
        mr_free(window);
        return status;
    }
    mr_window **last = &gpu->windows;
    while (*last) last = &(*last)->next;
    *last = window;
    gpu->held += window->size;
    *out = window->memory;
    return MR_OK;
}

mr_status mr_gpu_register_symmetric(mr_device *device, mr_error *err)
{
    mr_gpu *gpu = mr_gpu_enter(device);
    for (mr_window *window = gpu->windows; window; window = window->next) {
        if (window->registered) continue;
        mr_status status = MR_NCCL(&gpu->communicators->nccl, err, ncclCommWindowRegister,
                                   gpu->communicators->stage, window->memory, window->size,
                                   &window->handle, NCCL_WIN_COLL_SYMMETRIC);
        if (status != MR_OK) {
            mr_error_prefix(err, "cannot make a symmetric window (NCCL_WIN_ENABLE=0 does without)");
            return status;
        }
        window->registered = true;
    }
    return MR_OK;
}

void mr_gpu_release_any(mr_device *device, void *memory)
{
    mr_window *window = ((mr_gpu *)device)->windows;
    while (window && window->memory != memory) window = window->next;
    if (!window) {
        mr_gpu_release(device, memory);
        return;
    }
    mr_gpu *gpu = mr_gpu_enter(device);
    const mr_communicators *communicators = gpu->communicators;
    mr_work_queue_wait(&gpu->uploads);
    gpu->driver.cuStreamSynchronize(gpu->stream);
    if (window->registered && window->handle)
        communicators->nccl.ncclCommWindowDeregister(communicators->stage, window->handle);
    communicators->nccl.ncclMemFree(memory);
    gpu->held -= window->size;
    MR_UNLINK(&gpu->windows, window);
    mr_free(window);
}
