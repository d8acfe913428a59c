/* JIT compilation and launch. NVRTC compiles each kernel on a background thread, for this GPU and
 * with the model's shapes as constants. */
#pragma once

#include "backend/cuda/runtime/gpu.h"

typedef struct mr_grid {
    unsigned x, y, z;
} mr_grid;

/* Opens NVRTC, and sets the target architecture and the shared memory limits in `gpu`. */
mr_status mr_compiler_open(mr_gpu *gpu, mr_error *err);
void mr_compiler_close(mr_gpu *gpu);

/* Starts compiling the kernel `name`, from the embedded file name.cu, for blocks of `warps` warps
 * with `shared_bytes` of dynamic shared memory. `defines` holds macros, each followed by a space,
 * as in "ROWS=96 ", and is released here; SHARED_BYTES is added to them. Equal requests share a
 * kernel. The device owns it, and it can be launched after mr_gpu_finish_pending(). */
mr_status mr_kernel_request(mr_kernel **out, mr_gpu *gpu, const char *name, mr_buffer *defines,
                            int warps, int shared_bytes, mr_error *err);
/* The shared memory that keeps a block from sharing its SM with another like it: just over half of
 * the SM's. It is 0 without PDL, and where half_sm_shared_bytes is already more than half. */
int mr_exclusive_shared_bytes(const mr_gpu *gpu);
/* A safe estimate of how many clusters of `size` blocks run at once, at one block per SM. */
int mr_max_active_clusters(const mr_gpu *gpu, int size);
/* Asks mr_launch() to keep two blocks of this kernel from landing on one SM. */
void mr_kernel_set_one_block_per_sm(mr_kernel *kernel);
bool mr_kernel_ready(const mr_kernel *kernel);

/* Marks the kernel as optional: the caller has a fallback, so a failure to compile, load or launch
 * it is no error. `cluster_size` is its __cluster_dims__ along z, or 1. */
void mr_kernel_make_optional(mr_kernel *kernel, int cluster_size);
/* Waits for all compiles, and has the driver validate a launch of each optional kernel. Fails if a
 * kernel that is not optional has failed. */
mr_status mr_compiler_finish(mr_gpu *gpu, mr_error *err);
/* After mr_compiler_finish(): whether `kernel`, which may be NULL, has failed. If so, the reason
 * goes to mr_gpu_note_fallback(). */
bool mr_kernel_failed(const mr_kernel *kernel);

/* Launches on gpu->stream, with PDL if gpu->pdl_next is set. `arguments` points to the kernel's one
 * parameter, a struct from its folder's arguments.h. */
mr_status mr_launch(mr_gpu *gpu, const mr_kernel *kernel, mr_grid grid, const void *arguments,
                    mr_error *err);

/* A hash of all the embedded kernel sources. Tuning profiles are valid for one value of it. */
uint64_t mr_kernel_sources_hash(void);

/* The name of a type in common.cuh's enum Type, for a define. */
const char *mr_type_define(mr_float_type type);
