/* Device memory and the copies of a step. Those that take an mr_device are entries of the table. */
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

/* Queues a fill with values in (-scale, scale) of an mr_float_type, or with MR_RANDOM_BYTES. */
#define MR_RANDOM_BYTES (-1)
mr_status mr_gpu_fill(mr_gpu *gpu, void *to, int type, size_t count, float scale, uint64_t seed,
                      mr_error *err);

/* Sets the pointer at `out` to a copy of a small array, or to NULL if `from` is. `from` may be
 * freed at once. */
mr_status mr_gpu_constant(void *out, mr_gpu *gpu, const void *from, size_t size, mr_error *err);

/* Scratch is asked for while preparing, and exists once the device has settled. */
void mr_scratch_want(mr_gpu *gpu, mr_scratch which, size_t size);
mr_status mr_scratch_allocate(mr_gpu *gpu, mr_error *err);
void mr_scratch_release(mr_gpu *gpu);

/* Waits until the staging buffer is free, making it on first use. */
mr_status mr_staging_acquire(mr_gpu *gpu, mr_staging *staging, mr_error *err);
void mr_staging_release(mr_gpu *gpu, mr_staging *staging);
