/* Which routes suit a product, and how their blocks are shaped. */
#include <stdio.h>

#include "backend/cuda/blas.h"
#include "backend/cuda/product.h"

enum {
    STREAM_TOKENS = 8,
    FUSED_TOKENS = 2,      /* every block repeats the input step; for more, a kernel is quicker */
    FUSED_COLUMNS = 16384, /* the row has to fit in a block's registers */
    TILED_TOKENS = 128,    /* beyond, expanding the weights for cuBLASLt pays */
    LEAST_RING_BYTES =
        48 << 10, /* latency times a multiprocessor's share of the bandwidth, and some */
};

typedef struct list {
    mr_route *routes;
    int count;
    const mr_gpu *gpu;
    const mr_product_shape *shape;
    int32_t tokens;
} list;

static void add(list *l, const mr_route *route)
{
    for (int i = 0; i < l->count; i++)
        if (strcmp(l->routes[i].name, route->name) == 0) return;
    if (l->count < MR_MOST_ROUTES) l->routes[l->count++] = *route;
}

/* sizeof(Slab<rows, width>) */
static int32_t slab_bytes(const mr_matrix_format *matrix, int32_t rows, int32_t width)
{
    int32_t cells = matrix->group ? MR_MAX(4, width / matrix->group * mr_cell_bytes(matrix)) : 0;
    return rows * (width * mr_code_bits(matrix->code) / 8 + cells);
}

/* A lane decodes 8 columns with one cell. */
static bool suits_tensor_cores(const mr_matrix_format *matrix)
{
    int bits = mr_code_bits(matrix->code);
    return !matrix->group ||
           (bits < 16 && matrix->group >= 8 && 8 * mr_cell_bytes(matrix) <= matrix->group * bits);
}

static int32_t tile_outputs(const mr_product_shape *shape)
{
    return shape->step == MR_OUTPUT_GATED ? 8 : 16;
}

/* ---- Streaming ------------------------------------------------------------------------------- */

/* sizeof(Operands), or a little more. */
static int32_t operand_bytes(const mr_matrix_format *matrix, int32_t tokens, int32_t columns)
{
    bool shifted = matrix->zeros || matrix->offsets || matrix->zero || matrix->code == MR_CODE_INT8;
    int32_t x_sums = shifted ? columns / (matrix->group ? matrix->group : 128) : 1;
    int32_t table = matrix->code == MR_CODE_TABLE4 ? 32 << 10 : 16;
    return MR_ROUND_UP(tokens * (2 * columns + 64 + 4 * x_sums) + table, 16);
}

/* Gives the rings what x and the partial sums leave of `budget`, if that is enough. */
static bool fit_stream(mr_route *route, const mr_product_shape *shape, int32_t multiprocessors,
                       int32_t budget, int32_t ring_bytes)
{
    const mr_matrix_format *matrix = &shape->matrix;
    int32_t outputs = mr_product_outputs(shape), wave = MR_MAX(1, multiprocessors / route->splits),
            sums = 0;
    for (route->blocks = MR_MIN(wave, MR_DIVIDE_UP(outputs, 2));; route->blocks += wave) {
        int32_t tiles = MR_DIVIDE_UP(MR_DIVIDE_UP(outputs, route->blocks), tile_outputs(shape));
        sums = (tiles + route->warps - 1) * route->tokens * 16 * (int32_t)sizeof(float) + 2 * tiles;
        if (sums <= budget / 5 || tiles == 1) break;
    }
    int32_t steps = MR_DIVIDE_UP(MR_DIVIDE_UP(matrix->columns, route->width), route->splits);
    int32_t fixed = operand_bytes(matrix, route->tokens, steps * route->width) + sums +
                    route->tokens * (route->warps * 8 + 4);
    int32_t stage = route->warps * slab_bytes(matrix, 16, route->width);
    route->stages = MR_MIN(MR_MAX(2, ring_bytes / stage), (budget - fixed) / stage);
    route->shared_bytes = MR_ROUND_UP(fixed + route->stages * stage, 16);
    return route->stages >= 2 && route->stages * stage >= MR_MIN(ring_bytes, LEAST_RING_BYTES);
}

typedef struct stream_style {
    int32_t warps, row_bytes; /* of a slab */
    int32_t ring_bytes;
} stream_style;

/* Leaves room for the next kernel if it can, and splits the columns only if it must. */
static bool plan_stream(mr_route *route, const mr_gpu *gpu, const mr_product_shape *shape,
                        int32_t tokens, int32_t multiprocessors, stream_style style)
{
    const mr_matrix_format *matrix = &shape->matrix;
    *route = (mr_route){.kind = MR_ROUTE_STREAM,
                        .tokens = tokens,
                        .warps = style.warps,
                        .splits = 1,
                        .width = style.row_bytes * 8 / mr_code_bits(matrix->code)};
    while (!fit_stream(route, shape, multiprocessors, gpu->paired_shared_bytes, style.ring_bytes)) {
        if (fit_stream(route, shape, multiprocessors, gpu->shared_bytes, style.ring_bytes)) break;
        if (++route->splits > MR_DIVIDE_UP(matrix->columns, route->width)) return false;
    }
    bool ready =
        mr_input_step_is_idle(&shape->input) && matrix->columns == mr_padded_columns(matrix);
    route->fused =
        !ready && route->splits == 1 && tokens <= FUSED_TOKENS && matrix->columns <= FUSED_COLUMNS;
    snprintf(route->name, sizeof route->name, "stream-%dx%dx%d/%d", style.warps, route->stages,
             style.row_bytes, route->splits);
    return true;
}

/* Wider slabs spend fewer instructions on fetching, but short rows and a table leave no room. 16
 * warps hid more of a table's look-ups when timed alone, and made a whole step 8% slower. */
static stream_style default_style(const mr_matrix_format *matrix)
{
    bool wide =
        matrix->code != MR_CODE_TABLE4 && (matrix->pitch % 256 == 0 || matrix->pitch > 2048);
    return (stream_style){8, wide ? 256 : 128, 80 << 10};
}

/* The x of several tokens leaves no room for another stream. But decode attention takes less than
 * half of a multiprocessor, so short rings still let it start early, and spread out. */
static bool plan_beside_attention(mr_route *route, const list *l)
{
    enum { SPARED_BYTES = 10496 }; /* by heads of 128 */
    const mr_gpu *gpu = l->gpu;
    stream_style usual = default_style(&l->shape->matrix), lean = {8, 128, 52 << 10};
    int32_t n = gpu->card.multiprocessors, room = gpu->paired_shared_bytes + SPARED_BYTES;
    return gpu->arch >= 90 && plan_stream(route, gpu, l->shape, l->tokens, n, usual) &&
           route->shared_bytes > room && plan_stream(route, gpu, l->shape, l->tokens, n, lean) &&
           route->splits == 1 && route->shared_bytes <= room;
}

static int32_t ring_columns(const mr_route *route)
{
    return route->stages * route->width;
}

/* With 8 bits or more, the largest rings that leave room for the next kernel were the fastest in a
 * whole step on an H200, by up to 3%. */
static void add_streams(list *l)
{
    const mr_matrix_format *matrix = &l->shape->matrix;
    const stream_style styles[] = {default_style(matrix), {8, 256, 100 << 10}, {8, 128, 100 << 10}};
    mr_route route, *first = &l->routes[0];
    if (plan_beside_attention(&route, l)) add(l, &route);
    for (size_t i = 0; i < MR_COUNT(styles); i++)
        if (plan_stream(&route, l->gpu, l->shape, l->tokens, l->gpu->card.multiprocessors,
                        styles[i]))
            add(l, &route);
    for (mr_route *r = first + 1; r < first + l->count && mr_code_bits(matrix->code) >= 8; r++)
        if (r->shared_bytes <= l->gpu->paired_shared_bytes && r->splits == 1 &&
            ring_columns(r) > ring_columns(first))
            route = *r, *r = *first, *first = route;
}

bool mr_route_expert_stream(mr_route *route, const mr_gpu *gpu, const mr_product_shape *shape,
                            int32_t n_choices)
{
    return plan_stream(route, gpu, shape, 1, gpu->card.multiprocessors / n_choices,
                       default_style(&shape->matrix)) &&
           route->splits == 1;
}

/* ---- Tiles ----------------------------------------------------------------------------------- */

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

static bool plan_tiled(mr_route *route, const mr_product_shape *shape, int32_t tokens,
                       tile_style style, int32_t budget)
{
    bool hopper = style.hopper;
    int32_t tiles = style.warps * style.tiles, x = 2 * tokens * style.width;
    int32_t stage = slab_bytes(&shape->matrix, 16 * tiles, style.width) + x;
    int32_t spare = hopper ? x : 0, sums = hopper ? tokens * (16 * tiles + 4) * 4 : 0;
    *route = (mr_route){
        .kind = MR_ROUTE_TILED,
        .hopper = hopper,
        .tokens = tokens,
        .warps = style.warps,
        .tiles = style.tiles,
        .width = style.width,
        .stages = MR_MIN((budget - spare) / stage, 6),
        .blocks = MR_DIVIDE_UP(mr_product_outputs(shape), tiles * tile_outputs(shape)),
        .splits = 1,
    };
    route->shared_bytes = MR_MAX(route->stages * stage + spare, sums);
    return route->stages >= 2 && route->shared_bytes <= budget;
}

static int32_t splits_for(const list *l, int32_t blocks, int32_t blocks_each)
{
    int32_t most = MR_MIN(l->shape->matrix.columns / 512, 8);
    return MR_MAX(1, MR_MIN(blocks_each * l->gpu->card.multiprocessors / blocks, most));
}

/* A fixed order takes the splits that suit a few tokens in blocks of 128 rows, for any number. */
static void add_tiled(list *l, tile_style style)
{
    int32_t tokens = MR_MIN(MR_MAX(l->tokens, 8), style.hopper ? 128 : 64);
    mr_route route;
    if (!plan_tiled(&route, l->shape, tokens, style,
                    style.alone ? l->gpu->shared_bytes : l->gpu->paired_shared_bytes))
        return;
    route.splits =
        l->shape->fixed_order
            ? splits_for(l, MR_DIVIDE_UP(l->shape->matrix.rows, 128), 1)
            : splits_for(l, route.blocks * MR_DIVIDE_UP(l->tokens, tokens), style.blocks_each);
    snprintf(route.name, sizeof route.name, "%s-%dx%dx%dx%d/%d", style.hopper ? "wgmma" : "tiled",
             style.warps, 16 * style.tiles, tokens, style.width, route.splits);
    add(l, &route);
}

/* A warp takes two tiles; four took more registers than they saved in loads of x. At 4 bits a
 * narrow stage takes only 64 bytes of each row, which DRAM serves poorly. */
static void add_plain_tiles(list *l)
{
    int32_t narrow = narrow_width(&l->shape->matrix);
    int32_t width = mr_code_bits(l->shape->matrix.code) == 4 ? 2 * narrow : narrow;
    add_tiled(l, (tile_style){4, 2, width, .blocks_each = 2});
    if (mr_gpu_is_hopper(l->gpu)) return;
    add_tiled(l, (tile_style){8, 2, width, .blocks_each = 1, .alone = true});
    add_tiled(l, (tile_style){4, 2, narrow, .blocks_each = 2});
    add_tiled(l, (tile_style){2, 2, narrow, .blocks_each = 2});
}

/* The defaults are from whole steps of Llama-3.1-8B on an H200. Large clusters are placed unevenly,
 * so only long rows repay a second block for each multiprocessor. */
static void add_hopper_tiles(list *l)
{
    const mr_matrix_format *matrix = &l->shape->matrix;
    int32_t width = narrow_width(matrix), each = matrix->columns >= 8192 ? 2 : 1;
    if (l->shape->fixed_order && mr_matrix_is_plain(matrix))
        add_tiled(l, (tile_style){4, l->tokens < 64 ? 1 : 2, width, 1, .hopper = true});
    add_tiled(l, (tile_style){8, 1, width, each, .hopper = true});
    add_tiled(l, (tile_style){l->tokens > 64 ? 8 : 4, l->tokens > 64 ? 2 : 1, width, 1,
                              .alone = l->tokens > 64, .hopper = true});
    if (l->tokens <= 64) add_tiled(l, (tile_style){4, 1, width, 2, .hopper = true});
}

/* For up to 16 tokens decoding is most of the work, and mma's own order makes that cheaper. Nothing
 * promises that it rounds as wgmma does, so a fixed order keeps to one of them. */
static void add_tiles(list *l)
{
    bool hopper = mr_gpu_is_hopper(l->gpu);
    if (!hopper || (l->tokens <= 16 && !l->shape->fixed_order)) add_plain_tiles(l);
    if (hopper) add_hopper_tiles(l);
}

bool mr_route_expert_tiles(mr_route *route, const mr_gpu *gpu, const mr_product_shape *shape,
                           int32_t uses)
{
    /* For a few uses the plain product is the quicker one, by 9% for gpt-oss on an H200. */
    bool hopper = mr_gpu_is_hopper(gpu) && (uses > 16 || gpu->config.deterministic);
    tile_style style = {.warps = hopper ? 8 : 4,
                        .tiles = hopper ? 1 : 2,
                        .width = narrow_width(&shape->matrix),
                        .hopper = hopper};
    /* Two blocks for each multiprocessor, with their lists of uses. */
    return suits_tensor_cores(&shape->matrix) &&
           plan_tiled(route, shape, uses, style, gpu->paired_shared_bytes - 1024);
}

/* ---- cuBLASLt -------------------------------------------------------------------------------- */

static void add_blas(list *l, mr_route_kind kind, const char *name, int32_t ranks)
{
    for (int32_t rank = 0; rank < ranks; rank++) {
        mr_route route = {.kind = kind, .splits = 1, .rank = rank};
        snprintf(route.name, sizeof route.name, rank ? "%s-%d" : "%s", name, rank + 1);
        add(l, &route);
    }
}

/* The library multiplies narrow weights only by narrow inputs, each with one scale for its row. */
static void add_fp8_blas(list *l)
{
    const mr_matrix_format *matrix = &l->shape->matrix;
    mr_input_scheme scheme = l->shape->input.scheme;
    if (!l->gpu->device.has_fp8 || (matrix->code != MR_CODE_E4M3 && matrix->code != MR_CODE_E5M2) ||
        matrix->group || matrix->rows % 16 ||
        (scheme != MR_INPUT_E4M3_TOKEN && scheme != MR_INPUT_E4M3_STATIC))
        return;
    /* Scaling by rows came with CUDA 12.9. The library is still loading, but NVRTC came with it. */
    if (mr_gpu_is_hopper(l->gpu) && l->gpu->nvrtc.library.version >= 12090)
        add_blas(l, MR_ROUTE_BLAS_SCALED, "cublaslt-fp8-scaled", 2);
    add_blas(l, MR_ROUTE_BLAS_FP8, "cublaslt-fp8", 2);
}

static void add_nvfp4_blas(list *l)
{
    const mr_matrix_format *matrix = &l->shape->matrix;
    if (l->gpu->arch >= 100 && l->shape->input.scheme == MR_INPUT_NVFP4 &&
        matrix->code == MR_CODE_E2M1 && matrix->group == MR_NVFP4_BLOCK &&
        matrix->scale_type == MR_E4M3 && matrix->rows % 16 == 0 && matrix->columns % 64 == 0)
        add_blas(l, MR_ROUTE_BLAS_NVFP4, "cublaslt-nvfp4", 1);
}

mr_route mr_route_portable(void)
{
    return (mr_route){"portable", MR_ROUTE_PORTABLE, .tokens = 4, .warps = 4, .splits = 1};
}

int mr_routes_list(mr_route routes[MR_MOST_ROUTES], const mr_gpu *gpu,
                   const mr_product_shape *shape, int size)
{
    list l = {routes, 0, gpu, shape, 1 << size};
    bool ours = suits_tensor_cores(&shape->matrix), plain = mr_matrix_is_plain(&shape->matrix);
    mr_route portable = mr_route_portable();
    if (shape->fixed_order) {
        if (ours)
            add_tiles(&l);
        else
            add(&l, &portable);
        return l.count;
    }
    if (l.tokens <= STREAM_TOKENS) {
        if (ours) add_streams(&l);
        add(&l, &portable);
        if (plain) add_blas(&l, MR_ROUTE_BLAS, "cublaslt", 1);
        return l.count;
    }
    add_fp8_blas(&l);
    if (ours && !plain && l.tokens <= TILED_TOKENS) add_tiles(&l);
    add_blas(&l, MR_ROUTE_BLAS, "cublaslt", plain ? MR_BLAS_RANKS : 1);
    if (ours && l.tokens <= (plain ? 1 : 4) * TILED_TOKENS) add_tiles(&l);
    /* Never the default: no such card has run it, so it has to pass the tuner. */
    add_nvfp4_blas(&l);
    if (l.tokens <= 64) add(&l, &portable);
    return l.count;
}
