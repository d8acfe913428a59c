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
        sums = (tiles + route->warps - 1) * route->tokens * 16 * (int32_t)sizeof(float);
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
    bool lean; /* once the columns have to be split, split them until the next kernel fits too */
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
        if ((route->splits == 1 || !style.lean) &&
            fit_stream(route, shape, multiprocessors, gpu->shared_bytes, style.ring_bytes))
            break;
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

/* Wider slabs spend fewer instructions on fetching, but short rows and a table leave no room. */
static stream_style default_style(const mr_matrix_format *matrix)
{
    bool wide =
        matrix->code != MR_CODE_TABLE4 && (matrix->pitch % 256 == 0 || matrix->pitch > 2048);
    return (stream_style){8, wide ? 256 : 128, 80 << 10, true};
}

static void add_streams(list *l)
{
    const stream_style styles[] = {
        default_style(&l->shape->matrix), {8, 128, 96 << 10, true}, {8, 256, 112 << 10, false}};
    mr_route route;
    for (size_t i = 0; i < MR_COUNT(styles); i++)
        if (plan_stream(&route, l->gpu, l->shape, l->tokens, l->gpu->card.multiprocessors,
                        styles[i]))
            add(l, &route);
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

/* `route` has its tokens, warps and width, and gains the rest but for its splits. */
static bool plan_tiled(mr_route *route, const mr_product_shape *shape, int32_t budget)
{
    route->kind = MR_ROUTE_TILED;
    route->blocks = MR_DIVIDE_UP(mr_product_outputs(shape), 2 * route->warps * tile_outputs(shape));
    int32_t stage = slab_bytes(&shape->matrix, 32 * route->warps, route->width) +
                    2 * route->tokens * route->width;
    route->stages = MR_MIN(budget / stage, 6);
    route->shared_bytes = route->stages * stage;
    return route->stages >= 2;
}

/* Splits the columns until there are about `blocks_each` blocks for each multiprocessor. */
static void add_tiled(list *l, int32_t warps, int32_t width, int32_t blocks_each)
{
    mr_route route = {.tokens = MR_MIN(MR_MAX(l->tokens, 8), 64), .warps = warps, .width = width};
    if (!plan_tiled(&route, l->shape,
                    blocks_each > 1 ? l->gpu->paired_shared_bytes : l->gpu->shared_bytes))
        return;
    int32_t blocks = route.blocks * MR_DIVIDE_UP(l->tokens, route.tokens);
    int32_t most_splits = MR_MIN(l->shape->matrix.columns / 512, 8);
    route.splits =
        MR_MAX(1, MR_MIN(blocks_each * l->gpu->card.multiprocessors / blocks, most_splits));
    snprintf(route.name, sizeof route.name, "tiled-%dx%dx%d/%d", 32 * warps, route.tokens, width,
             route.splits);
    add(l, &route);
}

/* At 4 bits a narrow stage takes only 64 bytes of each row, which DRAM serves poorly. */
static void add_tiles(list *l)
{
    int32_t narrow = narrow_width(&l->shape->matrix);
    int32_t width = mr_code_bits(l->shape->matrix.code) == 4 ? 2 * narrow : narrow;
    add_tiled(l, 4, width, 2);
    add_tiled(l, 8, width, 1);
    add_tiled(l, 4, narrow, 2);
    add_tiled(l, 2, narrow, 2);
}

bool mr_route_expert_tiles(mr_route *route, const mr_gpu *gpu, const mr_product_shape *shape,
                           int32_t uses)
{
    *route =
        (mr_route){.tokens = uses, .warps = 4, .width = narrow_width(&shape->matrix), .splits = 1};
    /* Two blocks for each multiprocessor, with their lists of uses. */
    return suits_tensor_cores(&shape->matrix) &&
           plan_tiled(route, shape, gpu->paired_shared_bytes - 1024);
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
    if (l->gpu->arch == 90 && l->gpu->card.arch == 90 && l->gpu->nvrtc.library.version >= 12090)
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
    if (l.tokens <= STREAM_TOKENS) {
        if (ours) add_streams(&l);
        add(&l, &portable);
        if (plain) add_blas(&l, MR_ROUTE_BLAS, "cublaslt", 1);
        return l.count;
    }
    add_fp8_blas(&l);
    if (ours && !plain && l.tokens <= TILED_TOKENS) add_tiles(&l);
    add_blas(&l, MR_ROUTE_BLAS, "cublaslt", plain ? MR_BLAS_RANKS : 1);
    if (ours && l.tokens <= (plain ? 32 : 4 * TILED_TOKENS))
        add_tiled(&l, 4, narrow_width(&shape->matrix), 2);
    add_nvfp4_blas(
        &l); /* never the default: no such card has run it, so it has to pass the tuner */
    if (l.tokens <= 64) add(&l, &portable);
    return l.count;
}
