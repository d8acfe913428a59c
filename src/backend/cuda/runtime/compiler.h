/* Kernels: compiled for this card and these shapes, in the background, and launched. */
#pragma once

#include "backend/cuda/runtime/gpu.h"

typedef struct mr_grid {
    unsigned x, y, z;
} mr_grid;

/* Opens NVRTC, and settles what to compile for. */
mr_status mr_compiler_open(mr_gpu *gpu, mr_error *err);
void mr_compiler_close(mr_gpu *gpu);

/* Asks for the kernel `name` of kernels/name.cu, with blocks of `warps` warps and `shared_bytes` of
 * dynamic shared memory. `defines`, which is released here, holds words such as "ROWS=96 ". Equal
 * requests share a kernel. It lives as long as the device, and can run once that has settled. */
mr_status mr_kernel_request(mr_kernel **out, mr_gpu *gpu, const char *name, mr_buffer *defines,
                            int warps, int shared_bytes, mr_error *err);
/* Just over half of a multiprocessor's shared memory, where kernels can overlap; or else 0. */
int mr_exclusive_shared_bytes(const mr_gpu *gpu);
/* How many clusters of `size` such blocks can be counted on to run at once. */
int mr_max_active_clusters(const mr_gpu *gpu, int size);
/* Says that the kernel wants one block on each multiprocessor, and never two. */
void mr_kernel_set_one_block_per_sm(mr_kernel *kernel);
bool mr_kernel_ready(const mr_kernel *kernel);

/* Says that the kernel has a fallback, so that its failure to compile, load or launch is no error.
 * `cluster_size` is its __cluster_dims__ along z, or 1. */
void mr_kernel_make_optional(mr_kernel *kernel, int cluster_size);
/* Waits for all kernels and tries a launch of the optional ones. Fails if another one has. */
mr_status mr_compiler_finish(mr_gpu *gpu, mr_error *err);
/* After that: whether `kernel`, which may be NULL, has failed. If so the device notes why. */
bool mr_kernel_failed(const mr_kernel *kernel);

/* Every kernel takes one struct of arguments.h. */
mr_status mr_launch(mr_gpu *gpu, const mr_kernel *kernel, mr_grid grid, const void *arguments,
                    mr_error *err);

/* Tells builds of the kernels apart. */
uint64_t mr_kernel_sources_hash(void);

/* As the kernels spell it. */
const char *mr_type_define(mr_float_type type);
