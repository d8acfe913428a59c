/* The host side of slices.cuh, for the kernels that are built on it. */
#pragma once

#include "backend/cuda/runtime/compiler.h"
#include "backend/cuda/sampling/arguments.h"

typedef struct mr_sampling_kernel {
    mr_kernel *kernel;
    int32_t vocabulary;
} mr_sampling_kernel;

static inline size_t mr_token_mask_bytes(int32_t vocabulary)
{
    return MR_DIVIDE_UP(vocabulary, 32) * sizeof(uint32_t);
}

/* Requests the kernel `name`, and its scratch. `adjusts` is the define ADJUSTS. */
mr_status mr_sampling_request(mr_sampling_kernel *out, mr_gpu *gpu, const char *name,
                              int32_t vocabulary, int32_t max_samples, bool adjusts, mr_error *err);

/* Fills in `scratch`, which is a member of `arguments`, and launches. */
mr_status mr_sampling_launch(mr_gpu *gpu, const mr_sampling_kernel *kernel, int32_t n_samples,
                             const void *arguments, mr_sampler_scratch *scratch, mr_error *err);
