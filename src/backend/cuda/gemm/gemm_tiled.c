/* How the blocks of the tiled products are shaped. */
#include <stdio.h>

#include "backend/cuda/gemm/configs.h"

static int32_t narrow_width(const mr_matrix_format *matrix)
{
    return mr_code_bits(matrix->code) == 16 ? 64 : 128;
}

typedef struct tile_style {
    int32_t warps, tiles, width;
    int32_t blocks_each; /* the columns are split until a multiprocessor has about so many */
    bool alone;          /* a block may take all the shared memory */
    bool hopper;
} tile_style;

static bool plan_tiled(mr_gemm_config *route, const mr_gemm_shape *shape, int32_t tokens,
                       tile_style style, int32_t budget)
{
    bool hopper = style.hopper;
    int32_t tiles = style.warps * style.tiles, x = 2 * tokens * style.width;
    int32_t stage = mr_weight_tile_bytes(&shape->matrix, 16 * tiles, style.width) + x;
    int32_t spare = hopper ? x : 0, sums = hopper ? tokens * (16 * tiles + 4) * 4 : 0;
    *route = (mr_gemm_config){
        .kind = MR_GEMM_TILED,
        .hopper = hopper,
        .tokens = tokens,
        .warps = style.warps,
        .tiles = style.tiles,
        .width = style.width,
        .stages = MR_MIN((budget - spare) / stage, 6),
        .blocks = MR_DIVIDE_UP(mr_gemm_outputs(shape), tiles * mr_tile_outputs(shape)),
        .splits = 1,
    };
    route->shared_bytes = MR_MAX(route->stages * stage + spare, sums);
    return route->stages >= 2 && route->shared_bytes <= budget;
}

static int32_t splits_for(const mr_gemm_config_list *l, int32_t blocks, int32_t blocks_each)
{
    int32_t most = MR_MIN(l->shape->matrix.columns / 512, 8);
    return MR_MAX(1, MR_MIN(blocks_each * l->gpu->card.n_sms / blocks, most));
}

static void add_named_tiles(mr_gemm_config_list *l, mr_gemm_config *route)
{
    snprintf(route->name, sizeof route->name, "%s-%dx%dx%dx%d/%d",
             route->hopper ? "wgmma" : "tiled", route->warps, 16 * route->tiles, route->tokens,
             route->width, route->splits);
    mr_add_gemm_config(l, route);
}

/* A fixed order takes the splits that suit a few tokens in blocks of 128 rows, for any number. */
static void add_tiled(mr_gemm_config_list *l, tile_style style)
{
    int32_t tokens = MR_MIN(MR_MAX(l->tokens, 8), style.hopper ? 128 : 64);
    mr_gemm_config route;
    if (!plan_tiled(&route, l->shape, tokens, style,
                    style.alone ? l->gpu->shared_bytes : l->gpu->half_sm_shared_bytes))
        return;
    route.splits =
        l->shape->fixed_order
            ? splits_for(l, MR_DIVIDE_UP(l->shape->matrix.rows, 128), 1)
            : splits_for(l, route.blocks * MR_DIVIDE_UP(l->tokens, tokens), style.blocks_each);
    add_named_tiles(l, &route);
}

/* A warp takes two tiles; four took more registers than they saved in loads of x. At 4 bits a
 * narrow stage takes only 64 bytes of each row, which DRAM serves poorly. */
static void add_plain_tiles(mr_gemm_config_list *l)
{
    int32_t narrow = narrow_width(&l->shape->matrix);
    int32_t width = mr_code_bits(l->shape->matrix.code) == 4 ? 2 * narrow : narrow;
    add_tiled(l, (tile_style){4, 2, width, .blocks_each = 2});
    if (l->hopper) return;
    add_tiled(l, (tile_style){8, 2, width, .blocks_each = 1, .alone = true});
    add_tiled(l, (tile_style){4, 2, narrow, .blocks_each = 2});
    add_tiled(l, (tile_style){2, 2, narrow, .blocks_each = 2});
}

/* As for panels: a multiprocessor for each block, and room for the attention after a store. */
static bool plan_lone_tiles(mr_gemm_config *route, const mr_gemm_config_list *l, int32_t warps)
{
    int32_t lone = mr_exclusive_shared_bytes(l->gpu), all = l->gpu->shared_bytes;
    int32_t narrow = narrow_width(&l->shape->matrix);
    const int32_t widths[] = {narrow, 2 * narrow, narrow}, budgets[] = {lone, all, all};
    for (size_t i = l->shape->epilogue != MR_EPILOGUE_STORE; i < MR_COUNT(widths); i++) {
        tile_style style = {warps, 1, widths[i], .hopper = true};
        if (!plan_tiled(route, l->shape, l->tokens, style, budgets[i])) continue;
        route->shared_bytes = MR_MAX(route->shared_bytes, lone);
        return true;
    }
    return false;
}

/* Decoding bounds these, so of the ways to make one wave, the smallest block is the quickest. */
static void add_one_wave(mr_gemm_config_list *l)
{
    mr_gemm_config best = {.warps = 1}, route;
    for (int32_t splits = 1; splits <= 4 && splits <= l->shape->matrix.columns / 512; splits++)
        for (int32_t warps = 8; warps <= 16; warps += 4)
            if (warps * best.splits < best.warps * splits && plan_lone_tiles(&route, l, warps) &&
                route.blocks <= mr_max_active_clusters(l->gpu, splits))
                best = route, best.splits = splits;
    if (best.splits) add_named_tiles(l, &best);
}

/* Large clusters are placed unevenly, so only long rows repay a second block for each
 * multiprocessor. */
static void add_hopper_tiles(mr_gemm_config_list *l)
{
    const mr_matrix_format *matrix = &l->shape->matrix;
    int32_t width = narrow_width(matrix), each = matrix->columns >= 8192 ? 2 : 1;
    if (!l->shape->fixed_order && l->tokens <= MR_TILED_TOKENS) add_one_wave(l);
    add_tiled(l, (tile_style){8, 1, width, each, .hopper = true});
    add_tiled(l, (tile_style){l->tokens > 64 ? 8 : 4, l->tokens > 64 ? 2 : 1, width, 1,
                              .alone = l->tokens > 64, .hopper = true});
    if (l->tokens <= 64) add_tiled(l, (tile_style){4, 1, width, 2, .hopper = true});
}

/* For up to 16 tokens decoding is most of the work, and mma's own order makes that cheaper. Nothing
 * promises that it rounds as wgmma does, so a fixed order keeps to one of them. */
void mr_add_tiled_configs(mr_gemm_config_list *l)
{
    if (!l->hopper || (l->tokens <= 16 && !l->shape->fixed_order)) add_plain_tiles(l);
    if (l->hopper) add_hopper_tiles(l);
}

/* Two stages of the plain kernel fit every card, even with as many bytes of scales as of codes. */
void mr_moe_tiled_config(mr_gemm_config *route, const mr_gpu *gpu, const mr_gemm_shape *shape,
                         int32_t uses, bool may_use_wgmma)
{
    int32_t width = narrow_width(&shape->matrix);
    int32_t budget = gpu->half_sm_shared_bytes - 1024; /* two blocks, with their lists of uses */
    /* For a few uses the plain product is the quicker one, by 9% for gpt-oss on an H200. */
    if (may_use_wgmma && (uses > 16 || gpu->config.deterministic) &&
        plan_tiled(route, shape, uses, (tile_style){8, 1, width, .hopper = true}, budget))
        return;
    plan_tiled(route, shape, uses, (tile_style){4, 2, .width = width}, budget);
}
