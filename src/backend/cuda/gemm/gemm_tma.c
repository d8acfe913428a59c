/* Configs for the TMA GEMM (gemm_tma.cu), and its launch. */
#include <stdio.h>

#include "backend/cuda/gemm/config_list.h"

/* A K slice is 128 bytes of each row, the width of TMA's swizzle. A warpgroup multiplies a tile of
 * 64 rows. TMA copies the weights in groups of 8 rows. */
enum { SLICE_BYTES = 128, TILE_ROWS = 64, MAX_ROWS = 4 * TILE_ROWS, ROW_GROUP = 8 };
/* The splits are one cluster, and clusters of more than four blocks are slower at batch 64. */
enum { MAX_TOKENS = 128, MAX_SPLIT_K = 4, MIN_SPLIT_COLUMNS = 512 };

/* ---- Planning -------------------------------------------------------------------------------- */

static int32_t element_bytes(const mr_gemm_shape *shape)
{
    return shape->matrix.code == MR_CODE_E4M3 ? 1 : 2;
}

/* The fewest rows for each block with which the whole grid is resident at once. */
static int32_t rows_for_one_wave(const mr_gemm_config_list *l, int32_t split_k)
{
    int32_t rows = MR_DIVIDE_UP(l->shape->matrix.rows, mr_max_active_clusters(l->gpu, split_k));
    return MR_ROUND_UP(rows, 2 * ROW_GROUP);
}

bool mr_tma_gemm_suits(const mr_gemm_config_list *l)
{
    const mr_gemm_shape *shape = l->shape;
    if (!l->hopper || shape->matrix.columns * element_bytes(shape) % SLICE_BYTES ||
        mr_gemm_outputs(shape) % ROW_GROUP)
        return false;
    if (mr_matrix_is_plain(&shape->matrix)) return l->tokens <= MAX_TOKENS || shape->deterministic;
    /* FP8 is accumulated stage by stage. Its rounding then depends on tile_k, which rules it out
     * for --deterministic. It also takes a second set of accumulators, for which two blocks on one
     * SM have the registers only up to 64 tokens. */
    int32_t limit = rows_for_one_wave(l, 1) <= MAX_ROWS ? MAX_TOKENS : MAX_TOKENS / 2;
    return shape->matrix.code == MR_CODE_E4M3 && mr_both_sides_are_fp8(shape) &&
           !shape->deterministic && l->tokens <= limit;
}

/* Sizes the pipeline, with `slices` K slices in each stage, to fit `budget` bytes of shared memory.
 * This mirrors struct Shared in gemm_tma.cu. */
static bool fit_pipeline(mr_gemm_config *config, const mr_gemm_shape *shape, int32_t slices,
                         int32_t budget)
{
    enum { MIN_STAGES = 3, MAX_STAGES = 12, BARRIER_BYTES = 16 * MAX_STAGES };
    int32_t rows = config->block_rows, copied = rows + config->tokens;
    int32_t row = slices * SLICE_BYTES;
    int32_t overhang = MR_MAX(16, row * (MR_ROUND_UP(rows, TILE_ROWS) - copied));
    int32_t results = config->tokens * (rows + 4) * (int32_t)sizeof(float);
    int32_t fixed = BARRIER_BYTES + config->tokens * (int32_t)sizeof(float);
    config->tile_k = row / element_bytes(shape);
    config->stages = MR_MIN((budget - fixed - overhang) / (row * copied), MAX_STAGES);
    config->shared_bytes = MR_MAX(config->stages * row * copied + overhang, results) + fixed;
    return config->stages >= MIN_STAGES && config->shared_bytes <= budget;
}

/* For a grid of one wave. A block takes over half of an SM's shared memory, so that no two blocks
 * share an SM. A plain store epilogue is usually followed by attention, which gains more from the
 * rest of the SM than a deeper pipeline would. */
static bool fit_exclusive(mr_gemm_config *config, const mr_gpu *gpu, const mr_gemm_shape *shape)
{
    int32_t over_half = mr_exclusive_shared_bytes(gpu);
    bool fits =
        (shape->epilogue == MR_EPILOGUE_STORE && fit_pipeline(config, shape, 1, over_half)) ||
        fit_pipeline(config, shape, 2, gpu->shared_bytes) ||
        fit_pipeline(config, shape, 1, gpu->shared_bytes);
    config->shared_bytes = MR_MAX(config->shared_bytes, over_half);
    return fits;
}

static void add_config(mr_gemm_config_list *l, int32_t split_k)
{
    int32_t rows = rows_for_one_wave(l, split_k);
    bool one_wave = rows <= MAX_ROWS && l->tokens <= MAX_TOKENS;
    if (!one_wave) rows = 2 * TILE_ROWS;
    mr_gemm_config config = {
        .kind = MR_GEMM_TMA,
        .hopper = true,
        .tokens = MR_MIN(MR_MAX(l->tokens, 8), MAX_TOKENS),
        .warps = 4 * MR_DIVIDE_UP(rows, TILE_ROWS) + 1,
        .block_rows = rows,
        .blocks = MR_DIVIDE_UP(l->shape->matrix.rows, rows),
        .split_k = split_k,
    };
    bool fits = one_wave ? fit_exclusive(&config, l->gpu, l->shape)
                         : fit_pipeline(&config, l->shape, 1, l->gpu->half_sm_shared_bytes);
    snprintf(config.name, sizeof config.name, "tma-%dx%dx%d/%d", rows, config.tokens, config.tile_k,
             split_k);
    if (fits) mr_add_gemm_config(l, &config);
}

/* The default raises split-K until a block has a full 64-row tile. That does not depend on the
 * batch, so the default also serves --deterministic. */
void mr_add_tma_configs(mr_gemm_config_list *l)
{
    int32_t limit = MR_MIN(l->shape->matrix.columns / MIN_SPLIT_COLUMNS, MAX_SPLIT_K), split_k = 1;
    while (2 * split_k <= limit && rows_for_one_wave(l, split_k) < TILE_ROWS) split_k *= 2;
    add_config(l, split_k);
    for (split_k = 1; split_k <= limit && !l->shape->deterministic; split_k *= 2)
        if (rows_for_one_wave(l, split_k) <= MAX_ROWS) add_config(l, split_k);
}

/* ---- Launching ------------------------------------------------------------------------------- */

/* A tensor of 16-bit elements and the box that one TMA copy moves, innermost dimension first. The
 * strides are in bytes, and omit the innermost dimension. */
typedef struct tensor {
    const void *base;
    uint32_t rank;
    uint64_t sizes[4], strides[3];
    uint32_t box[4];
} tensor;

/* L2 promotion is off: promoting to 256 bytes makes a step 2% slower. */
static mr_status encode(mr_tensor_map *map, mr_gpu *gpu, const tensor *t, mr_error *err)
{
    static const uint32_t ELEMENT_STRIDES[] = {1, 1, 1, 1};
    return MR_CU(gpu, err, cuTensorMapEncodeTiled, (CUtensorMap *)map,
                 CU_TENSOR_MAP_DATA_TYPE_UINT16, t->rank, (void *)t->base, t->sizes, t->strides,
                 t->box, ELEMENT_STRIDES, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                 CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

mr_status mr_tma_gemm_launch(mr_gpu *gpu, const mr_gemm_config *config, const mr_gemm_shape *shape,
                             mr_grid grid, const mr_gemm_arguments *arguments, mr_error *err)
{
    enum { SLICE = SLICE_BYTES / 2 };
    uint64_t pitch = shape->matrix.pitch, rows = shape->matrix.rows;
    int32_t box_rows = config->block_rows / (shape->epilogue == MR_EPILOGUE_GLU ? 2 : 1);
    int32_t box_slices = config->tile_k * element_bytes(shape) / SLICE_BYTES;
    /* The weights are viewed as [8-row group][K slice][row in the group][column in the slice]. All
     * K slices of a row group are then requested together, so DRAM serves longer runs of each
     * row. */
    tensor weights = {arguments->matrix.elements, 4,
                      .sizes = {SLICE, ROW_GROUP, pitch / SLICE_BYTES, rows / ROW_GROUP},
                      .strides = {pitch, SLICE_BYTES, ROW_GROUP * pitch},
                      .box = {SLICE, ROW_GROUP, box_slices, box_rows / ROW_GROUP}};
    tensor x = {arguments->prologue.x, 2, .sizes = {pitch / 2, arguments->n_tokens},
                .strides = {pitch}, .box = {SLICE, config->tokens}};
    mr_tma_gemm_arguments mapped = {.gemm = *arguments};
    MR_TRY(encode(&mapped.weights, gpu, &weights, err));
    MR_TRY(encode(&mapped.x, gpu, &x, err));
    return mr_launch(gpu, config->kernel, grid, &mapped, err);
}
