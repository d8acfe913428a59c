/* The CUDA back end's state, and what its files share. */
#pragma once

#include "backend/backend.h"
#include "backend/cuda/runtime/arguments.h"
#include "backend/cuda/runtime/libraries.h"
#include "base/buffer.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/work_queue.h"

#define MR_MAX_LOADER_THREADS 16 /* for compiles, and as many for uploads */

/* Operators run one after another, so they share their temporary memory. */
typedef enum mr_scratch {
    MR_SCRATCH_INPUT,        /* x after the input step, or turned queries */
    MR_SCRATCH_INPUT_SCALES, /* the scales of a quantised x */
    MR_SCRATCH_DEQUANTIZED,  /* quantised weights in 16 bits */
    MR_SCRATCH_SUMS,         /* what a later kernel or block finishes */
    MR_SCRATCH_ROUTING,      /* which experts each token uses */
    MR_SCRATCH_INTERMEDIATE, /* between a gate and its linear, or the experts' products */
    MR_SCRATCH_COUNTERS,     /* zero between kernels */
    MR_SCRATCH_BLAS,
    MR_SCRATCH_COUNT,
} mr_scratch;

/* Pinned memory on its way to the device, and the event after which it may be written again. */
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

    /* What the kernels are built for, which --cuda-arch may set below the card's. */
    int arch;
    int shared_bytes;         /* the most for a block */
    int half_sm_shared_bytes; /* the most that leaves room for a block of the next kernel */
    bool pdl_next;            /* the next kernel may start before the last has ended */
    bool capturing;           /* launches go into a CUDA graph */
    bool sms_balanced;        /* the last kernel has one paired block on every multiprocessor */

    mr_nvrtc nvrtc;
    mr_work_queue compiles;
    mr_kernel *kernels, *copy_words, *fill_random;

    mr_cublaslt cublaslt;
    cublasLtHandle_t blas; /* NULL until it has started */
    bool blas_requested;
    mr_error blas_failure; /* why it has not */

    mr_work_queue uploads;
    struct mr_uploader {
        CUstream stream;
        mr_staging staging[2];
        int current;
    } uploaders[MR_MAX_LOADER_THREADS];
    mr_staging step_staging[3];
    int next_step_staging;

    size_t held; /* bytes */
    struct {
        void *memory;
        size_t size, wanted;
    } scratch[MR_SCRATCH_COUNT];
    void **outgrown; /* scratch that a recording may still use */
    size_t n_outgrown, outgrown_capacity;
    int n_graphs;

    struct mr_gpu_matrix *matrices;
    struct mr_gemm_plan *plans;
    struct mr_attention_plan *attention_plans;
    struct mr_gpu_moe *moes;
    json_t *profile; /* of tuning, once it has been read */
} mr_gpu;

#define MR_CU(gpu, err, ...) MR_DRIVER(&(gpu)->driver, err, __VA_ARGS__)

/* Every entry point begins here, since its thread may be new to us. */
static inline mr_gpu *mr_gpu_enter(mr_device *device)
{
    mr_gpu *gpu = (mr_gpu *)device;
    gpu->driver.cuCtxSetCurrent(gpu->context);
    return gpu;
}

/* wgmma exists on sm_90 alone, and only in a binary made for it. */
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

/* The first member of each operator's state. `release` frees what a perhaps unfinished one owns. */
struct mr_prepared {
    mr_status (*run)(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err);
    void (*release)(mr_gpu *gpu, mr_prepared *prepared);
};

/* The parts of mr_cuda_check_op(). A preparer is given only operators that pass. */
typedef mr_status mr_gpu_checker(const mr_op *op, mr_error *err);
mr_gpu_checker mr_gpu_check_linear, mr_gpu_check_attention, mr_gpu_check_delta, mr_gpu_check_merge,
    mr_gpu_check_moe;

/* Each sets `*out` as soon as there is something to release, even if it then fails. */
typedef mr_status mr_gpu_preparer(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                                  const mr_limits *limits, mr_error *err);
mr_gpu_preparer mr_gpu_prepare_embed, mr_gpu_prepare_linear, mr_gpu_prepare_attention,
    mr_gpu_prepare_delta, mr_gpu_prepare_rows, mr_gpu_prepare_merge, mr_gpu_prepare_moe;

/* Each replaces the optional kernels that have failed with the next best, and sets `*changed` if
 * that leaves the device to settle again. The reason goes to mr_gpu_note_fallback(). */
typedef mr_status mr_gpu_fallback(bool *changed, mr_gpu *gpu, mr_error *err);
mr_gpu_fallback mr_gpu_fall_back_linear, mr_gpu_fall_back_attention, mr_gpu_fall_back_moe;

static inline void mr_gpu_note_fallback(mr_gpu *gpu, const mr_error *why)
{
    if (gpu->device.fallback.status == MR_OK) gpu->device.fallback = *why;
}

/* Waits for uploads and compiles, and allocates the scratch that was asked for. */
mr_status mr_gpu_finish_pending(mr_gpu *gpu, mr_error *err);

/* The folder for compiled kernels and tuning, for mr_free(); NULL if there is none. */
char *mr_gpu_cache_dir(const mr_device_config *config);
