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

/* Gives the rings what x and the partial sums leave of `budget`, if that is enough. */
static bool fit_stream(mr_route *route, const list *l, int32_t budget, int32_t ring_bytes)
{
    const mr_matrix_format *matrix = &l->shape->matrix;
    int32_t outputs = mr_product_outputs(l->shape),
            wave = MR_MAX(1, l->gpu->card.multiprocessors / route->splits);
    int32_t sums = 0;
    for (route->blocks = MR_MIN(wave, MR_DIVIDE_UP(outputs, 4));; route->blocks += wave) {
        int32_t tiles = MR_DIVIDE_UP(MR_DIVIDE_UP(outputs, route->blocks), tile_outputs(l->shape));
        sums = (tiles + route->warps - 1) * route->tokens * 16 * (int32_t)sizeof(float);
        if (sums <= budget / 5 || tiles == 1) break;
    }
    int32_t steps = MR_DIVIDE_UP(MR_DIVIDE_UP(matrix->columns, route->width), route->splits);
    int32_t x = route->tokens * (2 * steps * route->width + 64);
    int32_t fixed = x + sums + route->tokens * route->warps * 8;
    int32_t stage = route->warps * slab_bytes(matrix, 16, route->width);
    route->stages = MR_MIN(MR_MAX(2, ring_bytes / stage), (budget - fixed) / stage);
    route->shared_bytes = MR_ROUND_UP(fixed + route->stages * stage, 16);
    return route->stages >= 2 && route->stages * stage >= MR_MIN(ring_bytes, LEAST_RING_BYTES);
}

static void add_stream(list *l, int32_t warps, int32_t row_bytes, int32_t ring_bytes)
{
    const mr_gpu *gpu = l->gpu;
    const mr_product_shape *shape = l->shape;
    mr_route route = {.kind = MR_ROUTE_STREAM,
                      .tokens = l->tokens,
                      .warps = warps,
                      .splits = 1,
                      .width = row_bytes * 8 / mr_code_bits(shape->matrix.code)};
    if (!fit_stream(&route, l, gpu->paired_shared_bytes, ring_bytes))
        while (!fit_stream(&route, l, gpu->shared_bytes, ring_bytes))
            if (++route.splits > MR_DIVIDE_UP(shape->matrix.columns, route.width)) return;

    /* Attention leaves multiprocessors idle, and two blocks of the product after it could land on
     * one of them. Asking for just over half of the shared memory rules that out. */
    if (shape->step == MR_OUTPUT_ADD && gpu->paired_shared_bytes < gpu->shared_bytes / 2 &&
        knob("X_BIG", 1))
        route.shared_bytes = MR_MAX(route.shared_bytes, gpu->paired_shared_bytes + 2048);
    route.fused = route.splits == 1 && route.tokens <= knob("X_FUSED", FUSED_TOKENS) &&
                  shape->matrix.columns <= FUSED_COLUMNS &&
                  !(mr_input_step_is_idle(&shape->input) &&
                    shape->matrix.columns == mr_padded_columns(&shape->matrix));
    snprintf(route.name, sizeof route.name, "stream-%dx%dx%d", warps, route.stages, row_bytes);
    add(l, &route);
}

static void add_streams(list *l)
{
    add_stream(l, knob("X_WARPS", 8), knob("X_ROW", 128), knob("X_RING", 96) << 10);
    add_stream(l, 8, 256, 96 << 10);
    add_stream(l, 8, 128, 64 << 10);
}

/* ---- Tiles ----------------------------------------------------------------------------------- */

/* Splits the columns until there are about `blocks_each` blocks for each multiprocessor. */
static void add_tiled(list *l, int32_t warps, int32_t blocks_each)
{
    const mr_matrix_format *matrix = &l->shape->matrix;
    mr_route route = {.kind = MR_ROUTE_TILED,
                      .tokens = MR_MIN(MR_MAX(l->tokens, 8), 64),
                      .warps = warps,
                      .width = mr_code_bits(matrix->code) == 16 ? 64 : 128};
    route.blocks = MR_DIVIDE_UP(mr_product_outputs(l->shape), 2 * warps * tile_outputs(l->shape));
    int32_t blocks = route.blocks * MR_DIVIDE_UP(l->tokens, route.tokens);
    int32_t most_splits = MR_MIN(matrix->columns / (4 * route.width), 8);
    route.splits =
        MR_MAX(1, MR_MIN(blocks_each * l->gpu->card.multiprocessors / blocks, most_splits));

    int32_t stage = slab_bytes(matrix, 32 * warps, route.width) + 2 * route.tokens * route.width;
    int32_t budget = blocks_each > 1 ? l->gpu->paired_shared_bytes : l->gpu->shared_bytes;
    route.stages = MR_MIN(budget / stage, 6);
    route.shared_bytes = route.stages * stage;
    snprintf(route.name, sizeof route.name, "tiled-%dx%d/%d", 32 * warps, route.tokens,
             route.splits);
    if (route.stages >= 2) add(l, &route);
}

static void add_tiles(list *l)
{
    add_tiled(l, 4, 2);
    add_tiled(l, 8, 1);
    add_tiled(l, 4, 1);
    add_tiled(l, 2, 2);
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
        if (ours && l.tokens == STREAM_TOKENS) add_tiled(&l, 4, 2);
        add(&l, &portable);
        if (plain) add_blas(&l, MR_ROUTE_BLAS, "cublaslt", 1);
        return l.count;
    }
    add_fp8_blas(&l);
    if (ours && !plain && l.tokens <= TILED_TOKENS) add_tiles(&l);
    add_blas(&l, MR_ROUTE_BLAS, "cublaslt", plain ? MR_BLAS_RANKS : 1);
    if (ours && l.tokens <= (plain ? 32 : 4 * TILED_TOKENS)) add_tiled(&l, 4, 2);
    add_nvfp4_blas(
        &l); /* never the default: no such card has run it, so it has to pass the tuner */
    if (l.tokens <= 64) add(&l, &portable);
    return l.count;
}
