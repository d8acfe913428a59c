/* Device memory, small copies and scratch. The functions that take an mr_device are entries of
 * mr_backend, and backend.h describes them. */
#pragma once

#include "backend/cuda/runtime/gpu.h"

mr_status mr_gpu_allocate(void **out, mr_device *device, size_t size, mr_error *err);
void mr_gpu_release(mr_device *device, void *memory);
mr_status mr_gpu_memory_use(size_t *available, size_t *held, mr_device *device, mr_error *err);

mr_status mr_gpu_reserve_region(mr_region *region, mr_device *device, size_t size, mr_error *err);
mr_status mr_gpu_grow_region(mr_region *region, mr_device *device, size_t size, mr_error *err);
void mr_gpu_release_region(mr_region *region, mr_device *device);

mr_status mr_gpu_copy_in(mr_device *device, void *to, const void *from, size_t size, mr_error *err);
mr_status mr_gpu_copy_out(mr_device *device, void *to, const void *from, size_t size,
                          mr_error *err);
mr_status mr_gpu_clear(mr_gpu *gpu, void *memory, size_t size, mr_error *err);

/* Queues a fill with `count` random values in (-scale, scale). `type` is an mr_float_type, or
 * MR_RANDOM_BYTES for raw bytes. */
#define MR_RANDOM_BYTES (-1)
mr_status mr_gpu_fill(mr_gpu *gpu, void *to, int type, size_t count, float scale, uint64_t seed,
                      mr_error *err);

/* Allocates a device copy of a small host array, and stores its address in the pointer at `out`;
 * that is NULL if `from` is. `from` may be freed at once. */
mr_status mr_gpu_constant(void *out, mr_gpu *gpu, const void *from, size_t size, mr_error *err);

/* The same for the `width` weights of a norm, which it describes to a kernel. */
mr_status mr_gpu_norm(mr_rmsnorm_arguments *out, mr_gpu *gpu, const mr_rmsnorm *norm, size_t width,
                      mr_error *err);

/* Operators state the scratch that they need while they are prepared. mr_gpu_finish_pending() then
 * grows each buffer to the largest request, which may move it. */
void mr_scratch_want(mr_gpu *gpu, mr_scratch which, size_t size);
mr_status mr_scratch_allocate(mr_gpu *gpu, mr_error *err);
void mr_scratch_release(mr_gpu *gpu);

/* Waits until the staging buffer's last copy is complete. Allocates the buffer on first use. */
mr_status mr_staging_acquire(mr_gpu *gpu, mr_staging *staging, mr_error *err);
void mr_staging_release(mr_gpu *gpu, mr_staging *staging);
