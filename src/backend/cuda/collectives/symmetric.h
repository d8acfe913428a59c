/* Memory in NCCL's symmetric windows, on which its low-latency kernels run. The functions are
 * entries of mr_backend, and backend.h describes them. */
#pragma once

#include "backend/cuda/runtime/gpu.h"

mr_status mr_gpu_allocate_symmetric(void **out, mr_device *device, size_t size, mr_error *err);
mr_status mr_gpu_register_symmetric(mr_device *device, mr_error *err);

/* Releases such memory, or that of mr_gpu_allocate(). */
void mr_gpu_release_any(mr_device *device, void *memory);
