/* Configs for the GEMV (gemv.cuh): its grid, tile width, pipeline depth and split-K. */
#include <stdio.h>

#include "backend/cuda/gemm/config_list.h"

/* The least weight data in flight for each block: DRAM latency times an SM's share of the
 * bandwidth, plus a margin. */
enum { MIN_PIPELINE_BYTES = 48 << 10 };

/* An upper bound on sizeof(SharedInput) in gemv_sums.cuh. */
static int32_t input_bytes(const mr_matrix_format *matrix, int32_t tokens, int32_t columns)
{
    bool has_sum = matrix->zeros || matrix->offsets || matrix->zero || matrix->code == MR_CODE_INT8;
    bool has_scale = matrix->code == MR_CODE_E4M3 && matrix->group == 128;
    int32_t terms = has_sum || has_scale ? columns / (matrix->group ? matrix->group : 128) : 1;
    return MR_ROUND_UP(tokens * (2 * columns + 64 + 4 * terms), 16);
}

/* sizeof(PairTable). */
static int32_t table_bytes(const mr_matrix_format *matrix)
{
    return mr_code_has_table(matrix->code) ? 32 << 10 : 16;
}

/* Chooses the number of blocks and of stages. The pipelines get what x and the partial sums leave
 * of `budget` bytes of shared memory, up to `pipeline_bytes`. Returns false if that is too
 * little. */
static bool fit_gemv(mr_gemm_config *config, const mr_gemm_shape *shape, int32_t n_sms,
                     int32_t budget, int32_t pipeline_bytes)
{
    enum { TILE_SUM_BYTES = 16 * sizeof(float) };
    const mr_matrix_format *matrix = &shape->matrix;
    int32_t outputs = mr_gemm_outputs(shape), wave = MR_MAX(1, n_sms / config->split_k), sums = 0;
    for (config->blocks = MR_MIN(wave, MR_DIVIDE_UP(outputs, 2));; config->blocks += wave) {
        int32_t tiles = MR_DIVIDE_UP(MR_DIVIDE_UP(outputs, config->blocks), mr_tile_outputs(shape));
        sums = (tiles + config->warps - 1) * config->tokens * TILE_SUM_BYTES + 2 * tiles;
        if (sums <= budget / 5 || tiles == 1) break;
    }
    int32_t k_tiles = MR_DIVIDE_UP(MR_DIVIDE_UP(matrix->columns, config->tile_k), config->split_k);
    int32_t fixed = input_bytes(matrix, config->tokens, k_tiles * config->tile_k) +
                    table_bytes(matrix) + sums + config->tokens * (config->warps * 8 + 4);
    int32_t stage = config->warps * mr_weight_tile_bytes(matrix, 16, config->tile_k);
    config->stages = MR_MIN(MR_MAX(2, pipeline_bytes / stage), (budget - fixed) / stage);
    config->shared_bytes = MR_ROUND_UP(fixed + config->stages * stage, 16);
    return config->stages >= 2 &&
           config->stages * stage >= MR_MIN(pipeline_bytes, MIN_PIPELINE_BYTES);
}

typedef struct gemv_style {
    int32_t warps, row_bytes; /* row_bytes: the width of a weight tile; half that for 2 bits */
    int32_t pipeline_bytes;
} gemv_style;

/* Prefers half an SM's shared memory, which leaves room for the next kernel under PDL, and then a
 * whole SM's. Split-K is the last resort: for int4 at 8 tokens it is slower, even with a reduction
 * in clusters. */
static bool plan_gemv(mr_gemm_config *config, const mr_gpu *gpu, const mr_gemm_shape *shape,
                      int32_t tokens, int32_t n_sms, gemv_style style)
{
    const mr_matrix_format *matrix = &shape->matrix;
    *config = (mr_gemm_config){.kind = MR_GEMM_GEMV,
                               .tokens = tokens,
                               .warps = style.warps,
                               .split_k = 1,
                               .tile_k = style.row_bytes * 8 / mr_matrix_vec_bits(matrix)};
    while (!fit_gemv(config, shape, n_sms, gpu->half_sm_shared_bytes, style.pipeline_bytes)) {
        if (fit_gemv(config, shape, n_sms, gpu->shared_bytes, style.pipeline_bytes)) break;
        if (++config->split_k > MR_DIVIDE_UP(matrix->columns, config->tile_k)) return false;
    }
    bool ready =
        mr_prologue_is_identity(&shape->prologue) && matrix->columns == mr_padded_columns(matrix);
    config->fused = !ready && config->split_k == 1 && tokens <= MR_MAX_FUSED_TOKENS &&
                    matrix->columns <= MR_MAX_FUSED_COLUMNS;
    snprintf(config->name, sizeof config->name, "gemv-%dx%dx%d/%d", style.warps, config->stages,
             style.row_bytes, config->split_k);
    return true;
}

/* Wide weight tiles spend fewer instructions on loads. Narrow ones suit short rows, and NF4, whose
 * lookup table takes shared memory. Deeper pipelines do not help int4 at 8 tokens. 16 warps are no
 * faster than 8 for FP8 or int4; for NF4 they hide more lookups when the kernel is timed alone, yet
 * make a whole step 8% slower. */
static gemv_style default_style(const mr_matrix_format *matrix)
{
    bool wide =
        !mr_code_has_table(matrix->code) && (matrix->pitch % 256 == 0 || matrix->pitch > 2048);
    return (gemv_style){8, wide ? 256 : 128, 80 << 10};
}

/* With several tokens, x makes a block too large to share its SM with the next GEMV. Decode
 * attention takes less than half an SM, though, so a block with shallow pipelines still lets
 * attention start early and spread over the SMs. Returns true if the default is too large for that
 * and the shallow config is not. */
static bool plan_beside_attention(mr_gemm_config *config, const mr_gemm_config_list *l)
{
    enum { SPARE_BYTES = 10496 }; /* what attention at head size 128 leaves of half an SM */
    const mr_gpu *gpu = l->gpu;
    gemv_style usual = default_style(&l->shape->matrix), lean = {8, 128, 52 << 10};
    int32_t n = gpu->card.n_sms, room = gpu->half_sm_shared_bytes + SPARE_BYTES;
    return gpu->arch >= 90 && plan_gemv(config, gpu, l->shape, l->tokens, n, usual) &&
           config->shared_bytes > room && plan_gemv(config, gpu, l->shape, l->tokens, n, lean) &&
           config->split_k == 1 && config->shared_bytes <= room;
}

static int32_t pipeline_columns(const mr_gemm_config *config)
{
    return config->stages * config->tile_k;
}

/* For weights of 8 bits or more, the default is the config with the deepest pipelines that still
 * fits in half an SM. In a whole step on an H200 that one is the fastest, by up to 3%. */
void mr_add_gemv_configs(mr_gemm_config_list *l)
{
    const mr_matrix_format *matrix = &l->shape->matrix;
    const gemv_style styles[] = {default_style(matrix), {8, 256, 100 << 10}, {8, 128, 100 << 10}};
    mr_gemm_config config, *first = &l->configs[l->count];
    if (plan_beside_attention(&config, l)) mr_add_gemm_config(l, &config);
    for (size_t i = 0; i < MR_COUNT(styles); i++)
        if (plan_gemv(&config, l->gpu, l->shape, l->tokens, l->gpu->card.n_sms, styles[i]))
            mr_add_gemm_config(l, &config);
    for (mr_gemm_config *r = first + 1; r < l->configs + l->count && matrix->bits >= 8; r++)
        if (r->shared_bytes <= l->gpu->half_sm_shared_bytes && r->split_k == 1 &&
            pipeline_columns(r) > pipeline_columns(first))
            config = *r, *r = *first, *first = config;
}

/* The columns of weight tiles that a block's busiest warp takes. */
static int32_t longest_share(const mr_gemm_config *config, const mr_gemm_shape *shape)
{
    int32_t outputs = MR_DIVIDE_UP(mr_gemm_outputs(shape), config->blocks);
    int32_t tiles = MR_DIVIDE_UP(outputs, mr_tile_outputs(shape)) *
                    MR_DIVIDE_UP(shape->matrix.columns, config->tile_k);
    return MR_DIVIDE_UP(tiles, config->warps) * config->tile_k;
}

/* One token's blocks leave half of each SM to the down projection's. Several tokens' take both
 * halves, in one wave. A block has few weight tiles, so narrow ones may divide more evenly. */
bool mr_moe_up_gemv_config(mr_gemm_config *config, const mr_gpu *gpu, const mr_gemm_shape *shape,
                           int32_t n_active, int32_t n_tokens)
{
    int32_t blocks = MR_MIN(n_tokens, 2) * gpu->card.n_sms / (n_active * n_tokens);
    gemv_style style = default_style(&shape->matrix);
    if (!plan_gemv(config, gpu, shape, 1, blocks, style) || config->split_k > 1) return false;
    mr_gemm_config narrow;
    style.row_bytes = 128;
    if (plan_gemv(&narrow, gpu, shape, 1, blocks, style) && narrow.split_k == 1 &&
        longest_share(&narrow, shape) < longest_share(config, shape))
        *config = narrow;
    config->two_per_sm = n_tokens > 1;
    return true;
}

/* This mirrors struct Shared in moe_gemv_down.cu. A block tries to fit beside one of gate and up,
 * which takes just over half of an SM. */
bool mr_moe_down_gemv_config(mr_gemm_config *config, const mr_gpu *gpu, const mr_gemm_shape *shape,
                             int32_t n_active, int32_t n_tokens)
{
    enum { BLOCK_ROWS = 32, ROW_BYTES = 128, MAX_WARP_COLUMNS = 1536 };
    const mr_matrix_format *matrix = &shape->matrix;
    int32_t n_sms = gpu->card.n_sms, expert_warps = MR_MAX(1, 8 / n_active);
    *config = (mr_gemm_config){
        .kind = MR_GEMM_GEMV,
        .tokens = 1,
        .warps = expert_warps * n_active,
        .tile_k = MR_MAX(ROW_BYTES * 8 / mr_matrix_vec_bits(matrix), 128),
        .blocks = MR_ROUND_UP(MR_DIVIDE_UP(matrix->rows, BLOCK_ROWS), n_tokens > 1 ? 1 : n_sms),
        .two_per_sm = n_tokens > 1,
        .split_k = 1,
        .fused =
            matrix->columns <= MAX_WARP_COLUMNS && (!mr_prologue_is_identity(&shape->prologue) ||
                                                    matrix->columns != mr_padded_columns(matrix)),
    };
    int32_t k_tiles = MR_DIVIDE_UP(matrix->columns, config->tile_k);
    int32_t tiles =
        MR_DIVIDE_UP(k_tiles, expert_warps) * MR_DIVIDE_UP(matrix->rows, 16 * config->blocks);
    int32_t fixed = n_active * input_bytes(matrix, 1, k_tiles * config->tile_k) +
                    table_bytes(matrix) + config->warps * BLOCK_ROWS * (int32_t)sizeof(float);
    int32_t stage = config->warps * mr_weight_tile_bytes(matrix, 16, config->tile_k);
    int32_t budget = gpu->half_sm_shared_bytes - (mr_exclusive_shared_bytes(gpu) ? 2048 : 0);
    if (fixed + 2 * stage > budget) budget = gpu->shared_bytes;
    config->stages = MR_MIN((budget - fixed) / stage, MR_MAX(tiles, 2));
    config->shared_bytes = fixed + config->stages * stage;
    return config->stages >= 2;
}
