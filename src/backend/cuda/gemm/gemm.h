/* One matrix times a batch of rows, with the input and output steps around it.
 *
 * A *route* is one way to do that for a given number of tokens: up to four kernels in a row,
 *
 *     [input step] -> [expand the weights] -> product -> [output step]
 *
 * of which the streaming product needs only itself. A *plan* holds a route for each size of batch,
 * and is shared by all products of the same shape, usually one in each layer. */
#pragma once

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/rows/rows.h"
#include "backend/cuda/weights/matrix.h"

/* Size i serves up to 2^i tokens, and the last serves any number. */
#define MR_GEMM_BUCKETS 12
#define MR_MAX_GEMM_CONFIGS 12

static inline int mr_gemm_bucket(int32_t tokens)
{
    int bucket = 0;
    while (bucket < MR_GEMM_BUCKETS - 1 && 1 << bucket < tokens) bucket++;
    return bucket;
}

/* It has no padding, so memcmp compares it. */
typedef struct mr_gemm_shape {
    mr_matrix_format matrix;
    mr_prologue prologue;
    mr_epilogue epilogue;
    mr_glu glu;
    mr_float_type output_type;
    int32_t output_pitch;
    bool bias, capped;
    bool deterministic;  /* a token's sums have the same bits by every route */
    bool output_aligned; /* its rows are whole runs of 8, aligned to 16 bytes */
} mr_gemm_shape;

static inline int32_t mr_gemm_outputs(const mr_gemm_shape *shape)
{
    return shape->epilogue == MR_EPILOGUE_GLU ? shape->matrix.rows / 2 : shape->matrix.rows;
}

/* Tensor cores multiply narrow weights only by narrow inputs, each with one scale for its row. */
static inline bool mr_both_sides_are_fp8(const mr_gemm_shape *shape)
{
    mr_code code = shape->matrix.code;
    mr_input_scheme scheme = shape->prologue.scheme;
    return (code == MR_CODE_E4M3 || code == MR_CODE_E5M2) && !shape->matrix.group &&
           (scheme == MR_INPUT_E4M3_TOKEN || scheme == MR_INPUT_E4M3_STATIC);
}

typedef enum mr_gemm_kind {
    MR_GEMM_PORTABLE,
    MR_GEMM_GEMV,
    MR_GEMM_TILED,
    MR_GEMM_TMA,
    MR_GEMM_BLAS,        /* in 16 bits, after expanding the weights if need be */
    MR_GEMM_BLAS_FP8,    /* the output step applies the factors */
    MR_GEMM_BLAS_SCALED, /* FP8 too, but the library applies them */
    MR_GEMM_BLAS_NVFP4,
} mr_gemm_kind;

typedef struct mr_gemm_config {
    char name[64];
    mr_gemm_kind kind;
    int32_t tokens;                /* in a block */
    int32_t warps, tile_k, stages; /* a stage is `width` columns */
    int32_t tiles;                 /* of 16 rows, for each warp of a tiled product */
    int32_t block_rows;            /* the rows of a block of panels */
    int32_t blocks, split_k;       /* along the rows, and along the columns */
    int32_t shared_bytes;
    int32_t heuristic; /* among cuBLASLt's suggestions */
    bool fused;        /* the product runs the input step itself */
    bool hopper;       /* the product uses wgmma, and adds up its own splits */
    mr_kernel *prologue, *dequantize, *kernel, *epilogue; /* NULL where there is none */
} mr_gemm_config;

/* Routes that are ruled out together have the same bit. Hopper's two kernels share one. */
static inline unsigned mr_gemm_config_bit(const mr_gemm_config *config)
{
    return 1u << (config->hopper ? MR_GEMM_TMA : config->kind);
}

/* Lists the routes that suit a size of batch, the default first, and returns how many: one at
 * least, since the portable route cannot be `ruled_out`. This is pure policy: it uses no more of
 * `gpu` than its limits. */
int mr_list_gemm_configs(mr_gemm_config configs[MR_MAX_GEMM_CONFIGS], const mr_gpu *gpu,
                         const mr_gemm_shape *shape, int bucket, unsigned ruled_out);
mr_gemm_config mr_portable_config(void);

/* For one expert's shape. A token's `n_choices` experts share the card; a tile takes `uses` tokens.
 * The first returns false if the shape does not allow it; tiles take any that suits tensor cores.
 */
bool mr_moe_gemv_config(mr_gemm_config *config, const mr_gpu *gpu, const mr_gemm_shape *shape,
                        int32_t n_active);
void mr_moe_tiled_config(mr_gemm_config *config, const mr_gpu *gpu, const mr_gemm_shape *shape,
                         int32_t tokens, bool may_use_wgmma);

/* Asks for the route's kernels, and for scratch enough for `tokens`. */
mr_status mr_gemm_prepare(mr_gemm_config *config, mr_gpu *gpu, const mr_gemm_shape *shape,
                          int32_t tokens, mr_error *err);

/* The same, with another kernel built on the route's phases. It takes over `defines`. */
mr_status mr_gemm_prepare_as(mr_gemm_config *config, mr_gpu *gpu, const mr_gemm_shape *shape,
                             int32_t tokens, const char *kernel, mr_buffer *defines, mr_error *err);

/* Lets the route's own kernels fail without an error. */
void mr_gemm_make_optional(const mr_gemm_config *config);

typedef struct mr_gemm_plan {
    struct mr_gemm_plan *next;
    mr_gemm_shape shape;
    int32_t max_tokens;
    mr_gemm_config configs[MR_GEMM_BUCKETS];
    unsigned ruled_out, accepted; /* bits of routes that have failed, and that cuBLASLt has taken */
    struct mr_gemm *gemms;
} mr_gemm_plan;

/* The most tokens that a plan's route for `size` has to take. */
static inline int32_t mr_gemm_plan_tokens(const mr_gemm_plan *plan, int bucket)
{
    return bucket == MR_GEMM_BUCKETS - 1 ? plan->max_tokens : MR_MIN(plan->max_tokens, 1 << bucket);
}

typedef struct mr_gemm {
    struct mr_gemm *next; /* in its plan */
    const char *name;     /* its operator's */
    mr_gemm_plan *plan;
    mr_gpu_matrix *matrix;
    mr_prologue_arguments prologue; /* those that never change */
    const float *bias;
    float cap;
} mr_gemm;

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
    const mr_gpu_matrix *next; /* as mr_operands.next_linear */
} mr_gemm_operands;

mr_status mr_gemm_run(mr_gpu *gpu, const mr_gemm_config *config, const mr_gemm *gemm,
                      const mr_gemm_operands *operands, mr_error *err);

/* Asks cuBLASLt whether it takes one of its routes. The device has settled. */
mr_status mr_gemm_check_blas(const mr_gpu *gpu, const mr_gemm_config *config, const mr_gemm *gemm,
                             int32_t n_tokens, mr_error *err);

/* The first half of mr_gemm_run(): runs any input kernel, and gives the product's arguments. */
mr_status mr_gemm_begin(mr_gemm_arguments *arguments, mr_gpu *gpu, const mr_gemm_config *config,
                        const mr_gemm *gemm, const mr_gemm_operands *operands, mr_error *err);

mr_status mr_tma_gemm_launch(mr_gpu *gpu, const mr_gemm_config *config, const mr_gemm_shape *shape,
                             mr_grid grid, const mr_gemm_arguments *arguments, mr_error *err);

/* What a kernel of so many warps may fetch of a linear, beyond what the linear before that does. */
mr_prefetch_arguments mr_prefetch_range(const mr_gpu *gpu, const mr_gpu_matrix *next, size_t warps);

/* The first that a linear reads. */
const mr_gpu_matrix *mr_linear_matrix(const mr_prepared *prepared);

/* The output step alone, on sums of `sum_type` that may still lack the factors of their rows and
 * tokens. */
mr_status mr_epilogue_kernel(mr_kernel **out, mr_gpu *gpu, const mr_gemm_shape *shape,
                             int32_t split_k, mr_float_type sum_type, bool row_factors,
                             bool token_scales, mr_error *err);
mr_grid mr_epilogue_grid(const mr_gemm_shape *shape, int32_t n_tokens);
