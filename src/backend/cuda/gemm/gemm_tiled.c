/* Configs for the tiled GEMM (tiled.cuh). */
#include <stdio.h>

#include "backend/cuda/gemm/config_list.h"

static int32_t narrow_tile_k(const mr_matrix_format *matrix)
{
    return matrix->bits == 16 ? 64 : 128;
}

typedef struct tile_style {
    int32_t warps, tiles, tile_k;
    int32_t per_sm; /* split-K aims at this many blocks for each SM */
    bool whole_sm;  /* a block may take all the shared memory, not only half */
} tile_style;

/* Fills in a config without split-K, with as many stages as fit in `budget` bytes of shared memory.
 * Returns false if fewer than two fit. */
static bool plan_tiled(mr_gemm_config *config, const mr_gemm_shape *shape, int32_t tokens,
                       tile_style style, int32_t budget)
{
    int32_t tiles = style.warps * style.tiles, x = 2 * tokens * style.tile_k;
    int32_t stage = mr_weight_tile_bytes(&shape->matrix, 16 * tiles, style.tile_k) + x;
    *config = (mr_gemm_config){
        .kind = MR_GEMM_TILED,
        .tokens = tokens,
        .warps = style.warps,
        .tiles = style.tiles,
        .tile_k = style.tile_k,
        .stages = MR_MIN(budget / stage, 6),
        .blocks = MR_DIVIDE_UP(mr_gemm_outputs(shape), tiles * mr_tile_outputs(shape)),
        .split_k = 1,
    };
    config->shared_bytes = config->stages * stage;
    return config->stages >= 2;
}

/* The split-K that brings the grid up to `per_sm` blocks for each SM, with at most 8 splits of at
 * least 512 columns. */
static int32_t choose_split_k(const mr_gemm_config_list *l, int32_t blocks, int32_t per_sm)
{
    int32_t limit = MR_MIN(l->shape->matrix.columns / 512, 8);
    return MR_MAX(1, MR_MIN(per_sm * l->gpu->card.n_sms / blocks, limit));
}

/* Split-K decides the order of summation, so under --deterministic it must not depend on the batch.
 * Every bucket then takes the split-K that suits a few tokens in blocks of 128 rows. */
static void add_tiled(mr_gemm_config_list *l, tile_style style)
{
    int32_t tokens = MR_MIN(MR_MAX(l->tokens, 8), 64);
    mr_gemm_config config;
    if (!plan_tiled(&config, l->shape, tokens, style,
                    style.whole_sm ? l->gpu->shared_bytes : l->gpu->half_sm_shared_bytes))
        return;
    config.split_k =
        l->shape->deterministic
            ? choose_split_k(l, MR_DIVIDE_UP(l->shape->matrix.rows, 128), 1)
            : choose_split_k(l, config.blocks * MR_DIVIDE_UP(l->tokens, tokens), style.per_sm);
    snprintf(config.name, sizeof config.name, "tiled-%dx%dx%dx%d/%d", config.warps,
             16 * config.tiles, config.tokens, config.tile_k, config.split_k);
    mr_add_gemm_config(l, &config);
}

/* A warp takes two 16-row tiles; four cost more in registers than they save in loads of x. 4-bit
 * weights get twice the tile_k, because a narrow stage would read only 64 bytes of each row, which
 * DRAM serves poorly. */
void mr_add_tiled_configs(mr_gemm_config_list *l)
{
    int32_t narrow = narrow_tile_k(&l->shape->matrix);
    int32_t tile_k = l->shape->matrix.bits <= 4 ? 2 * narrow : narrow;
    add_tiled(l, (tile_style){4, 2, tile_k, .per_sm = 2});
    add_tiled(l, (tile_style){8, 2, tile_k, .per_sm = 1, .whole_sm = true});
    add_tiled(l, (tile_style){4, 2, narrow, .per_sm = 2});
    add_tiled(l, (tile_style){2, 2, narrow, .per_sm = 2});
}

/* Two blocks share an SM. Two stages fit on every card, even if the scales take as many bytes as
 * the codes. */
void mr_moe_tiled_config(mr_gemm_config *config, const mr_gpu *gpu, const mr_gemm_shape *shape,
                         int32_t tokens, int32_t reserved)
{
    plan_tiled(config, shape, tokens, (tile_style){4, 2, .tile_k = narrow_tile_k(&shape->matrix)},
               gpu->half_sm_shared_bytes - reserved);
}
