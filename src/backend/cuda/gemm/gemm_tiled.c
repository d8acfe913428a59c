/* Configs for the tiled GEMM, in its mma form (tiled_mma.cuh) and wgmma form (tiled_wgmma.cuh). */
#include <stdio.h>

#include "backend/cuda/gemm/config_list.h"

static int32_t narrow_tile_k(const mr_matrix_format *matrix)
{
    return mr_code_bits(matrix->code) == 16 ? 64 : 128;
}

typedef struct tile_style {
    int32_t warps, tiles, tile_k;
    int32_t per_sm; /* split-K aims at this many blocks for each SM */
    bool whole_sm;  /* a block may take all the shared memory, not only half */
    bool hopper;
} tile_style;

/* Fills in a config without split-K, with as many stages as fit in `budget` bytes of shared memory.
 * Returns false if fewer than two fit. */
static bool plan_tiled(mr_gemm_config *config, const mr_gemm_shape *shape, int32_t tokens,
                       tile_style style, int32_t budget)
{
    bool hopper = style.hopper;
    int32_t tiles = style.warps * style.tiles, x = 2 * tokens * style.tile_k;
    int32_t stage = mr_weight_tile_bytes(&shape->matrix, 16 * tiles, style.tile_k) + x;
    int32_t spare = hopper ? x : 0, sums = hopper ? tokens * (16 * tiles + 4) * 4 : 0;
    *config = (mr_gemm_config){
        .kind = MR_GEMM_TILED,
        .hopper = hopper,
        .tokens = tokens,
        .warps = style.warps,
        .tiles = style.tiles,
        .tile_k = style.tile_k,
        .stages = MR_MIN((budget - spare) / stage, 6),
        .blocks = MR_DIVIDE_UP(mr_gemm_outputs(shape), tiles * mr_tile_outputs(shape)),
        .split_k = 1,
    };
    config->shared_bytes = MR_MAX(config->stages * stage + spare, sums);
    return config->stages >= 2 && config->shared_bytes <= budget;
}

/* The split-K that brings the grid up to `per_sm` blocks for each SM, with at most 8 splits of at
 * least 512 columns. */
static int32_t choose_split_k(const mr_gemm_config_list *l, int32_t blocks, int32_t per_sm)
{
    int32_t limit = MR_MIN(l->shape->matrix.columns / 512, 8);
    return MR_MAX(1, MR_MIN(per_sm * l->gpu->card.n_sms / blocks, limit));
}

static void add_named(mr_gemm_config_list *l, mr_gemm_config *config)
{
    snprintf(config->name, sizeof config->name, "%s-%dx%dx%dx%d/%d",
             config->hopper ? "wgmma" : "tiled", config->warps, 16 * config->tiles, config->tokens,
             config->tile_k, config->split_k);
    mr_add_gemm_config(l, config);
}

/* Split-K decides the order of summation, so under --deterministic it must not depend on the batch.
 * Every bucket then takes the split-K that suits a few tokens in blocks of 128 rows. */
static void add_tiled(mr_gemm_config_list *l, tile_style style)
{
    int32_t tokens = MR_MIN(MR_MAX(l->tokens, 8), style.hopper ? 128 : 64);
    mr_gemm_config config;
    if (!plan_tiled(&config, l->shape, tokens, style,
                    style.whole_sm ? l->gpu->shared_bytes : l->gpu->half_sm_shared_bytes))
        return;
    config.split_k =
        l->shape->deterministic
            ? choose_split_k(l, MR_DIVIDE_UP(l->shape->matrix.rows, 128), 1)
            : choose_split_k(l, config.blocks * MR_DIVIDE_UP(l->tokens, tokens), style.per_sm);
    add_named(l, &config);
}

/* A warp takes two 16-row tiles; four cost more in registers than they save in loads of x. 4-bit
 * weights get twice the tile_k, because a narrow stage would read only 64 bytes of each row, which
 * DRAM serves poorly. */
static void add_mma_configs(mr_gemm_config_list *l)
{
    int32_t narrow = narrow_tile_k(&l->shape->matrix);
    int32_t tile_k = mr_code_bits(l->shape->matrix.code) == 4 ? 2 * narrow : narrow;
    add_tiled(l, (tile_style){4, 2, tile_k, .per_sm = 2});
    if (l->hopper) return;
    add_tiled(l, (tile_style){8, 2, tile_k, .per_sm = 1, .whole_sm = true});
    add_tiled(l, (tile_style){4, 2, narrow, .per_sm = 2});
    add_tiled(l, (tile_style){2, 2, narrow, .per_sm = 2});
}

/* A wgmma config whose blocks each have an SM to themselves. As in gemm_tma.c, a GEMM with a plain
 * store epilogue first tries to leave the rest of the SM to the attention that follows. */
static bool plan_exclusive(mr_gemm_config *config, const mr_gemm_config_list *l, int32_t warps)
{
    int32_t exclusive = mr_exclusive_shared_bytes(l->gpu), all = l->gpu->shared_bytes;
    int32_t narrow = narrow_tile_k(&l->shape->matrix);
    const int32_t tile_ks[] = {narrow, 2 * narrow, narrow}, budgets[] = {exclusive, all, all};
    for (size_t i = l->shape->epilogue != MR_EPILOGUE_STORE; i < MR_COUNT(tile_ks); i++) {
        tile_style style = {warps, 1, tile_ks[i], .hopper = true};
        if (!plan_tiled(config, l->shape, l->tokens, style, budgets[i])) continue;
        config->shared_bytes = MR_MAX(config->shared_bytes, exclusive);
        return true;
    }
    return false;
}

/* Adds a config whose whole grid runs in one wave. Dequantising bounds this kernel, so the config
 * with the least work for each block (rows over split-K) is the fastest. */
static void add_one_wave(mr_gemm_config_list *l)
{
    mr_gemm_config best = {.warps = 1}, config;
    for (int32_t split_k = 1; split_k <= 4 && split_k <= l->shape->matrix.columns / 512; split_k++)
        for (int32_t warps = 8; warps <= 16; warps += 4)
            if (warps * best.split_k < best.warps * split_k && plan_exclusive(&config, l, warps) &&
                config.blocks <= mr_max_active_clusters(l->gpu, split_k))
                best = config, best.split_k = split_k;
    if (best.split_k) add_named(l, &best);
}

/* Two blocks for each SM need a larger split-K, and so larger clusters, which the hardware places
 * unevenly. Only long rows repay that. */
static void add_wgmma_configs(mr_gemm_config_list *l)
{
    const mr_matrix_format *matrix = &l->shape->matrix;
    int32_t tile_k = narrow_tile_k(matrix), per_sm = matrix->columns >= 8192 ? 2 : 1;
    if (!l->shape->deterministic && l->tokens <= MR_TILED_TOKENS) add_one_wave(l);
    add_tiled(l, (tile_style){8, 1, tile_k, per_sm, .hopper = true});
    add_tiled(l, (tile_style){l->tokens > 64 ? 8 : 4, l->tokens > 64 ? 2 : 1, tile_k, 1,
                              .whole_sm = l->tokens > 64, .hopper = true});
    if (l->tokens <= 64) add_tiled(l, (tile_style){4, 1, tile_k, 2, .hopper = true});
}

/* Up to 16 tokens, dequantising is most of the work, and the mma form does it more cheaply because
 * it may permute the columns. Nothing promises that mma rounds as wgmma does, so --deterministic
 * keeps to one form. */
void mr_add_tiled_configs(mr_gemm_config_list *l)
{
    if (!l->hopper || (l->tokens <= 16 && !l->shape->deterministic)) add_mma_configs(l);
    if (l->hopper) add_wgmma_configs(l);
}

/* The mma form is the fallback. Two of its stages fit on every card, even if the scales take as
 * many bytes as the codes. */
void mr_moe_tiled_config(mr_gemm_config *config, const mr_gpu *gpu, const mr_gemm_shape *shape,
                         int32_t tokens, bool may_use_wgmma)
{
    int32_t tile_k = narrow_tile_k(&shape->matrix);
    /* Two blocks share an SM, and each also keeps its tile's assignments in shared memory. */
    int32_t budget = gpu->half_sm_shared_bytes - 1024;
    /* For small tiles the mma form is faster, by 9% for gpt-oss on an H200. */
    if (may_use_wgmma && (tokens > 16 || gpu->config.deterministic) &&
        plan_tiled(config, shape, tokens, (tile_style){8, 1, tile_k, .hopper = true}, budget))
        return;
    plan_tiled(config, shape, tokens, (tile_style){4, 2, .tile_k = tile_k}, budget);
}
