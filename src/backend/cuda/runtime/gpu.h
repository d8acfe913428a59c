/* The state of one open GPU, and the declarations that every file of the CUDA back end needs. */
#pragma once

#include "backend/backend.h"
#include "backend/cuda/runtime/arguments.h"
#include "backend/cuda/runtime/libraries.h"
#include "base/buffer.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/work_queue.h"

#define MR_MAX_LOADER_THREADS 16 /* for compiles, and as many for uploads */

/* Scratch (workspace) buffers. Operators run one after another, so they all share these. */
typedef enum mr_scratch {
    MR_SCRATCH_INPUT,        /* a GEMM's x after the prologue, or queries after RoPE */
    MR_SCRATCH_INPUT_SCALES, /* the scales of a quantised x */
    MR_SCRATCH_DEQUANTIZED,  /* weights dequantised to 16 bits */
    MR_SCRATCH_SUMS,         /* partial results, which a later kernel or block finishes */
    MR_SCRATCH_ROUTING,      /* which experts each token uses */
    MR_SCRATCH_INTERMEDIATE, /* GLU inputs, or the experts' hidden activations */
    MR_SCRATCH_COUNTERS,     /* atomic counters, split-KV partials; zero between kernels */
    MR_SCRATCH_BLAS,
    MR_SCRATCH_COUNT,
} mr_scratch;

/* A pinned staging buffer for host-to-device copies. It may be written again once `sent`, the event
 * after its last copy, has completed. */
typedef struct mr_staging {
    void *bytes;
    CUevent sent;
} mr_staging;

#define MR_STAGING_BYTES ((size_t)4 << 20)

typedef struct mr_kernel mr_kernel;

typedef struct mr_gpu {
    mr_device device;
    mr_device_config config; /* without its strings */
    char *cache_dir;         /* NULL if there is nowhere to keep one */
    mr_driver driver;
    mr_card card;
    CUcontext context;
    CUstream stream, own_stream;
    CUevent timer[2];

    /* The architecture to compile for, which --cuda-arch may set below the card's. */
    int arch;
    int shared_bytes; /* the most shared memory for one block */
    /* The most shared memory that a block can take and still leave room on its SM for a block of
     * its PDL successor. Where that would be under 99 KB, or there is no PDL, it is the lesser of
     * 99 KB and shared_bytes. */
    int half_sm_shared_bytes;
    bool pdl_next;     /* the next launch uses PDL (see common.cuh) */
    bool capturing;    /* launches are being captured into a CUDA graph */
    bool sms_balanced; /* the previous kernel ran one block per SM; see mr_launch() */

    mr_nvrtc nvrtc;
    mr_work_queue compiles;
    mr_kernel *kernels, *copy_words, *fill_random;

    mr_cublaslt cublaslt;
    cublasLtHandle_t blas; /* NULL until it has started */
    bool blas_requested;
    mr_error blas_failure; /* why cuBLASLt has not started */

    mr_work_queue uploads;
    /* One for each upload thread, which fills one staging buffer while the other is being sent. */
    struct mr_uploader {
        CUstream stream;
        mr_staging staging[2];
        int current;
    } uploaders[MR_MAX_LOADER_THREADS];
    /* For mr_gpu_copy_in(), used in rotation so that the host can run ahead of the GPU. */
    mr_staging step_staging[3];
    int next_step_staging;

    struct mr_communicators *communicators; /* NULL until it is connected */
    struct mr_window *windows;

    size_t held; /* bytes from mr_gpu_allocate(), and in `windows` */
    struct {
        void *memory;
        size_t size, wanted;
    } scratch[MR_SCRATCH_COUNT];
    void **outgrown; /* replaced scratch buffers, which a CUDA graph may still point to */
    size_t n_outgrown, outgrown_capacity;
    int n_graphs;

    struct mr_gpu_matrix *matrices;
    struct mr_gemm_plan *plans;
    struct mr_attention_plan *attention_plans;
    struct mr_gpu_moe *moes;
    json_t *profile; /* the tuning profile's entries by key; NULL until it has been read */
} mr_gpu;

#define MR_CU(gpu, err, ...) MR_DRIVER(&(gpu)->driver, err, __VA_ARGS__)

/* Makes the GPU's context current. Every entry point begins with this call, since it may run on a
 * thread that has not used the GPU before. */
static inline mr_gpu *mr_gpu_enter(mr_device *device)
{
    mr_gpu *gpu = (mr_gpu *)device;
    gpu->driver.cuCtxSetCurrent(gpu->context);
    return gpu;
}

/* Whether kernels may use hopper.cuh: wgmma exists only on sm_90, in a cubin built for sm_90a. */
static inline bool mr_gpu_is_hopper(const mr_gpu *gpu)
{
    return gpu->arch == 90 && gpu->card.arch == 90;
}

static inline CUdeviceptr mr_address(const void *pointer)
{
    return (uintptr_t)pointer;
}

/* Takes `item` out of a list that is linked through `next`. */
#define MR_UNLINK(head, item)                                                                      \
    do {                                                                                           \
        __typeof__(head) link_ = (head);                                                           \
        while (*link_ != (item)) link_ = &(*link_)->next;                                          \
        *link_ = (item)->next;                                                                     \
    } while (0)

/* A prepared operator: the first member of each kind's own state. `release` frees what the operator
 * owns, if anything, and must accept one whose preparation failed halfway. */
struct mr_prepared {
    mr_status (*run)(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err);
    void (*release)(mr_gpu *gpu, mr_prepared *prepared);
};

/* The check that mr_cuda_check_op() makes for each kind of operator. An operator is prepared only
 * after it has passed. */
typedef mr_status mr_gpu_checker(const mr_op *op, mr_error *err);
mr_gpu_checker mr_gpu_check_linear, mr_gpu_check_attention, mr_gpu_check_delta,
    mr_gpu_check_latent_attention, mr_gpu_check_mamba, mr_gpu_check_short_convolution,
    mr_gpu_check_hyper_connection, mr_gpu_check_indexer, mr_gpu_check_ngram_embed,
    mr_gpu_check_ngram_gate, mr_gpu_check_merge, mr_gpu_check_moe, mr_gpu_check_centroid_head,
    mr_gpu_check_selector;

/* Prepares one kind of operator. Sets `*out` as soon as there is something to release, even if it
 * then fails. */
typedef mr_status mr_gpu_preparer(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                  const mr_limits *limits, mr_error *err);
mr_gpu_preparer mr_gpu_prepare_embed, mr_gpu_prepare_linear, mr_gpu_prepare_attention,
    mr_gpu_prepare_delta, mr_gpu_prepare_latent_attention, mr_gpu_prepare_mamba,
    mr_gpu_prepare_short_convolution, mr_gpu_prepare_hyper_connection, mr_gpu_prepare_indexer,
    mr_gpu_prepare_ngram_embed, mr_gpu_prepare_ngram_gate, mr_gpu_prepare_rows,
    mr_gpu_prepare_merge, mr_gpu_prepare_moe, mr_gpu_prepare_concat, mr_gpu_prepare_shift,
    mr_gpu_prepare_sample, mr_gpu_prepare_scatter, mr_gpu_prepare_centroid_head,
    mr_gpu_prepare_convolution, mr_gpu_prepare_selector, mr_gpu_prepare_collective;

/* Replaces the optional kernels that have failed with the next best. Sets `*changed` if
 * mr_gpu_finish_pending() must be called again. The reason goes to mr_gpu_note_fallback(). */
typedef mr_status mr_gpu_fallback(bool *changed, mr_gpu *gpu, mr_error *err);
mr_gpu_fallback mr_gpu_fall_back_linear, mr_gpu_fall_back_attention, mr_gpu_fall_back_moe;

static inline void mr_gpu_note_fallback(mr_gpu *gpu, const mr_error *why)
{
    if (gpu->device.fallback.status == MR_OK) gpu->device.fallback = *why;
}

/* Completes what preparing has started: waits for the uploads, the compiles and the stream, and
 * allocates the scratch that was asked for. */
mr_status mr_gpu_finish_pending(mr_gpu *gpu, mr_error *err);

/* The folder for compiled kernels and tuning, for mr_free(); NULL if there is none. */
char *mr_gpu_cache_dir(const mr_device_config *config);
