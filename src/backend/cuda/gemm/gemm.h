/* The GEMM of a linear layer: y[tokens][rows] = x[tokens][columns] W[rows][columns]^T, so the
 * columns are K. Our kernels compute y^T = W x^T, with the weights as the MMA's A operand, since
 * its N side can be as narrow as 8 tokens. A prologue (RMSNorm, activation quantisation) comes
 * before the GEMM, and an epilogue (bias, soft cap, GLU, residual add) after it.
 *
 * A *config* is one way to run that for a given number of tokens: a kind of kernel and its tile
 * sizes. A config launches up to four kernels,
 *
 *     [prologue] -> [dequantise the weights] -> GEMM -> [epilogue]
 *
 * and in the best case, a GEMV with both ends fused, only one. A *plan* holds a config for each
 * batch bucket. All GEMMs of one shape, usually one in each layer, share a plan. */
#pragma once

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/rows/rows.h"
#include "backend/cuda/weights/matrix.h"

/* Batch bucket i serves up to 2^i tokens, and the last bucket serves any number. */
#define MR_GEMM_BUCKETS 12
#define MR_MAX_GEMM_CONFIGS 12

static inline int mr_gemm_bucket(int32_t tokens)
{
    int bucket = 0;
    while (bucket < MR_GEMM_BUCKETS - 1 && 1 << bucket < tokens) bucket++;
    return bucket;
}

/* All that the choice of a config, and its kernels, depend on. The struct has no padding, so it can
 * be compared and hashed as bytes. */
typedef struct mr_gemm_shape {
    mr_matrix_format matrix;
    mr_prologue prologue;
    mr_epilogue epilogue;
    mr_glu glu;
    mr_float_type output_type;
    int32_t output_pitch;
    bool bias, capped;
    bool deterministic;  /* a token's result has the same bits in every bucket and config */
    bool output_aligned; /* output rows are whole vectors of 8, aligned to 16 bytes */
} mr_gemm_shape;

/* The outputs for each token. A GLU epilogue makes one from a gate row and an up row. */
static inline int32_t mr_gemm_outputs(const mr_gemm_shape *shape)
{
    return shape->epilogue == MR_EPILOGUE_GLU ? shape->matrix.rows / 2 : shape->matrix.rows;
}

/* Whether cuBLASLt can run the GEMM on FP8 tensor cores: weights and activations are both FP8, and
 * neither has more than one scale for a row, so the scales can be applied to the sums. */
static inline bool mr_both_sides_are_fp8(const mr_gemm_shape *shape)
{
    mr_code code = shape->matrix.code;
    mr_input_scheme scheme = shape->prologue.scheme;
    return (code == MR_CODE_E4M3 || code == MR_CODE_E5M2) && !shape->matrix.group &&
           (scheme == MR_INPUT_E4M3_TOKEN || scheme == MR_INPUT_E4M3_STATIC);
}

/* Our own kernels come first, then cuBLASLt's in 16 bits, then cuBLASLt's on quantised operands.
 * Code compares kinds by this order. */
typedef enum mr_gemm_kind {
    MR_GEMM_PORTABLE,
    MR_GEMM_GEMV,
    MR_GEMM_TILED,
    MR_GEMM_TMA,
    MR_GEMM_PERSISTENT,
    MR_GEMM_BLAS,        /* in 16 bits; quantised weights are first dequantised into scratch */
    MR_GEMM_BLAS_FP8,    /* in FP8; the epilogue kernel applies the row and token scales */
    MR_GEMM_BLAS_SCALED, /* in FP8; cuBLASLt applies the scales */
    MR_GEMM_BLAS_NVFP4,
} mr_gemm_kind;

typedef struct mr_gemm_config {
    char name[64];
    mr_gemm_kind kind;
    int32_t tokens;                 /* tokens in a thread block's tile */
    int32_t min_tokens, token_step; /* wgmma: the narrower widths that a tile may be run with */
    int32_t warps, tile_k, stages;  /* each pipeline stage holds tile_k columns */
    int32_t tiles;                  /* 16-row MMA tiles for each warp */
    int32_t block_rows;             /* wgmma: weight rows in a thread block's tile */
    int32_t blocks, split_k;        /* thread blocks along the rows, and along the columns */
    bool gathers;                   /* wgmma: x is loaded row by row, as MoE needs */
    bool token_major;               /* wgmma: tokens are its M, and weights its N */
    bool two_per_sm;                /* GEMV: the grid has two blocks for each SM, not one */
    int32_t row_pieces;             /* blocks of the prologue kernel for each token */
    int32_t shared_bytes;
    int32_t heuristic; /* cuBLASLt: an index into its heuristic's results */
    bool fused;        /* the GEMV runs the prologue itself, or in MoE the kernel before does */
    /* NULL where the config has no such kernel. With cuBLASLt, `kernel` is NULL. */
    mr_kernel *prologue, *dequantize, *kernel, *epilogue;
} mr_gemm_config;

/* Whether the kernel is one of tma/, which use wgmma and reduce split-K within a cluster. */
static inline bool mr_uses_wgmma(const mr_gemm_config *config)
{
    return config->kind == MR_GEMM_TMA || config->kind == MR_GEMM_PERSISTENT;
}

/* A config's bit in a plan's masks. Configs with the same bit are ruled out together: there is a
 * bit for each kind, except that the two wgmma kernels share one. */
static inline unsigned mr_gemm_config_bit(const mr_gemm_config *config)
{
    return 1u << (mr_uses_wgmma(config) ? MR_GEMM_TMA : config->kind);
}

/* Lists the configs that suit a batch bucket, the default first, and returns their number. There is
 * always at least one, because the portable config is never ruled out. This function is pure
 * policy: it reads only the limits of `gpu`. */
int mr_list_gemm_configs(mr_gemm_config configs[MR_MAX_GEMM_CONFIGS], const mr_gpu *gpu,
                         const mr_gemm_shape *shape, int bucket, unsigned ruled_out);
extern const mr_gemm_config mr_portable_config;

/* The GEMV configs for one expert's matrices, when each of `n_tokens` has `n_active` experts. They
 * return false if the shape would need split-K, or does not fit at all. */
bool mr_moe_up_gemv_config(mr_gemm_config *config, const mr_gpu *gpu, const mr_gemm_shape *shape,
                           int32_t n_active, int32_t n_tokens);
bool mr_moe_down_gemv_config(mr_gemm_config *config, const mr_gpu *gpu, const mr_gemm_shape *shape,
                             int32_t n_active, int32_t n_tokens);
/* The tiled config for one expert's matrix, with `tokens` tokens in a tile. `reserved` bytes of
 * shared memory are left for the caller. There is a config for every matrix that passes
 * mr_suits_tensor_cores(). */
void mr_moe_tiled_config(mr_gemm_config *config, const mr_gpu *gpu, const mr_gemm_shape *shape,
                         int32_t tokens, int32_t reserved);

/* The form in which the config's GEMM takes x. */
mr_row_format mr_gemm_input_format(const mr_gemm_config *config, const mr_gemm_shape *shape);
/* Asks for scratch memory that holds x after a prologue, in any form. */
void mr_gemm_want_input(mr_gpu *gpu, const mr_gemm_shape *shape, size_t tokens);

/* Requests the config's kernels, and enough scratch memory for `tokens`. */
mr_status mr_gemm_prepare(mr_gemm_config *config, mr_gpu *gpu, const mr_gemm_shape *shape,
                          int32_t tokens, mr_error *err);

/* Requests `kernel`, compiled with the config's tile sizes and any extra `defines`, and the
 * config's prologue kernel. The MoE kernels reuse the GEMV and the tiled GEMM this way. Releases
 * `defines`. */
mr_status mr_gemm_prepare_as(mr_gemm_config *config, mr_gpu *gpu, const mr_gemm_shape *shape,
                             int32_t tokens, const char *kernel, mr_buffer *defines, mr_error *err);

/* Marks the config's GEMM and dequantise kernels as optional: if one fails to compile or launch,
 * the caller falls back to another config. */
void mr_gemm_make_optional(const mr_gemm_config *config);

/* The configs in use for one shape. The device keeps a list of plans. */
typedef struct mr_gemm_plan {
    struct mr_gemm_plan *next;
    mr_gemm_shape shape;
    int32_t max_tokens;
    mr_gemm_config configs[MR_GEMM_BUCKETS];
    /* Masks of mr_gemm_config_bit(): configs that have failed, and that cuBLASLt has accepted. */
    unsigned ruled_out, accepted;
    struct mr_gemm *gemms;
} mr_gemm_plan;

/* The largest batch that a plan's config for `bucket` must handle. */
static inline int32_t mr_gemm_plan_tokens(const mr_gemm_plan *plan, int bucket)
{
    return bucket == MR_GEMM_BUCKETS - 1 ? plan->max_tokens : MR_MIN(plan->max_tokens, 1 << bucket);
}

/* One GEMM of the model: its weights and constants on the device. */
typedef struct mr_gemm {
    struct mr_gemm *next; /* the next GEMM that shares the plan */
    const char *name;     /* the operator's name */
    mr_gemm_plan *plan;
    mr_gpu_matrix *matrix;
    mr_prologue_arguments prologue; /* only the fields that are the same for every run */
    const float *bias;
    float cap;
} mr_gemm;

/* Adds `gemm` to the plan for `shape` and `max_tokens`. The first GEMM to join creates the plan and
 * prepares its configs; the last to leave frees it. */
mr_status mr_gemm_join_plan(mr_gemm *gemm, mr_gpu *gpu, const mr_gemm_shape *shape,
                            int32_t max_tokens, mr_error *err);
void mr_gemm_leave_plan(mr_gpu *gpu, mr_gemm *gemm);

void mr_gemm_release(mr_gpu *gpu, mr_gemm *gemm);

/* What changes from one run to the next. */
typedef struct mr_gemm_operands {
    const void *x, *x_scales;
    const int32_t *row_indices;
    void *output;
    int32_t n_tokens;
    const mr_gpu_matrix *next; /* the matrix to prefetch, or NULL; see mr_operands.next_linear */
    bool in_step;              /* within a model's step, where kernels may be triggered early */
    /* For two GEMMs of one x. The first's prologue kernel leaves a `copy` for the second, which
     * takes that as an x that is `ready`, and may be `concurrent` as in mr_gemm_arguments. */
    void *copy;
    bool ready, concurrent;
    const void *up; /* if the prologue is a GLU, whose gates are x */
} mr_gemm_operands;

mr_status mr_gemm_run(mr_gpu *gpu, const mr_gemm_config *config, const mr_gemm *gemm,
                      const mr_gemm_operands *operands, mr_error *err);

/* Asks cuBLASLt whether it has a kernel for a cuBLASLt config. The library is opened in the
 * background, so call this after mr_gpu_finish_pending(). */
mr_status mr_gemm_check_blas(const mr_gpu *gpu, const mr_gemm_config *config, const mr_gemm *gemm,
                             int32_t n_tokens, mr_error *err);

/* The first half of mr_gemm_run(): launches the prologue kernel, if the config has one, and fills
 * in the GEMM kernel's arguments. */
mr_status mr_gemm_begin(mr_gemm_arguments *arguments, mr_gpu *gpu, const mr_gemm_config *config,
                        const mr_gemm *gemm, const mr_gemm_operands *operands, mr_error *err);

/* The range of `next` that a MoE kernel with `warps` warps in all prefetches into L2. It skips as
 * much as a GEMV prefetches, since the linear before the MoE operator has fetched that part. The
 * range is empty if `next` is NULL. */
mr_prefetch_arguments mr_prefetch_range(const mr_gpu *gpu, const mr_gpu_matrix *next, size_t warps);

/* The same for the persistent grouped GEMM, with a share for each block. */
mr_prefetch_arguments mr_prefetch_after_grouped(const mr_gpu *gpu, const mr_gpu_matrix *next);

/* The first matrix that a prepared linear reads, or NULL if `prepared` is NULL. */
const mr_gpu_matrix *mr_linear_matrix(const mr_prepared *prepared);

/* Requests epilogue.cu, the epilogue as a kernel of its own, for sums of `sum_type`. `row_factors`
 * and `token_scales` say which scales it still has to apply. */
mr_status mr_epilogue_kernel(mr_kernel **out, mr_gpu *gpu, const mr_gemm_shape *shape,
                             int32_t split_k, mr_float_type sum_type, bool row_factors,
                             bool token_scales, mr_error *err);
mr_grid mr_epilogue_grid(const mr_gemm_shape *shape, int32_t n_tokens);
