#include "backend/cuda/gemm/gemm_tma.h"

#include <stdio.h>

/* A panel is 128 bytes of each row, a warpgroup's tile is 64 rows, and copies go by octets. */
enum { PANEL = 128, TILE_ROWS = 64, MOST_ROWS = 4 * TILE_ROWS, OCTET = 8 };
enum { MOST_TOKENS = 128, MOST_SPLITS = 4, LEAST_COLUMNS = 512 /* of a split */ };

/* ---- Planning -------------------------------------------------------------------------------- */

static int32_t element_bytes(const mr_gemm_shape *shape)
{
    return shape->matrix.code == MR_CODE_E4M3 ? 1 : 2;
}

static int32_t rows_for_one_wave(const mr_gemm_config_list *l, int32_t splits)
{
    int32_t rows = MR_DIVIDE_UP(l->shape->matrix.rows, mr_max_active_clusters(l->gpu, splits));
    return MR_ROUND_UP(rows, 2 * OCTET);
}

bool mr_tma_gemm_suits(const mr_gemm_config_list *l)
{
    const mr_gemm_shape *shape = l->shape;
    if (!l->hopper || shape->matrix.columns * element_bytes(shape) % PANEL ||
        mr_gemm_outputs(shape) % OCTET)
        return false;
    if (mr_matrix_is_plain(&shape->matrix)) return l->tokens <= MOST_TOKENS || shape->fixed_order;
    /* Sums of E4M3 round by stages, and take registers that two blocks of all the tokens lack. */
    int32_t most = rows_for_one_wave(l, 1) <= MOST_ROWS ? MOST_TOKENS : MOST_TOKENS / 2;
    return shape->matrix.code == MR_CODE_E4M3 && mr_both_sides_are_fp8(shape) &&
           !shape->fixed_order && l->tokens <= most;
}

static bool fit_ring(mr_gemm_config *route, const mr_gemm_shape *shape, int32_t panels,
                     int32_t budget)
{
    enum { LEAST_STAGES = 3, MOST_STAGES = 12, BARRIER_BYTES = 16 * MOST_STAGES };
    int32_t copied = route->height + route->tokens, read = MR_ROUND_UP(route->height, TILE_ROWS);
    int32_t row = panels * PANEL, overhang = MR_MAX(16, row * (read - copied));
    int32_t results = route->tokens * (route->height + 4) * (int32_t)sizeof(float);
    int32_t fixed = BARRIER_BYTES + route->tokens * (int32_t)sizeof(float);
    route->width = row / element_bytes(shape);
    route->stages = MR_MIN((budget - fixed - overhang) / (row * copied), MOST_STAGES);
    route->shared_bytes = MR_MAX(route->stages * row * copied + overhang, results) + fixed;
    return route->stages >= LEAST_STAGES && route->shared_bytes <= budget;
}

/* In one wave a block takes over half of its multiprocessor, so that no two pair up. After a plain
 * store comes attention, which gains more from the rest than the ring would. */
static bool fit_alone(mr_gemm_config *route, const mr_gpu *gpu, const mr_gemm_shape *shape)
{
    int32_t lone = mr_exclusive_shared_bytes(gpu);
    bool fits = (shape->epilogue == MR_EPILOGUE_STORE && fit_ring(route, shape, 1, lone)) ||
                fit_ring(route, shape, 2, gpu->shared_bytes) ||
                fit_ring(route, shape, 1, gpu->shared_bytes);
    route->shared_bytes = MR_MAX(route->shared_bytes, lone);
    return fits;
}

static void add_panels(mr_gemm_config_list *l, int32_t splits)
{
    int32_t rows = rows_for_one_wave(l, splits);
    bool one_wave = rows <= MOST_ROWS && l->tokens <= MOST_TOKENS;
    if (!one_wave) rows = 2 * TILE_ROWS;
    mr_gemm_config route = {
        .kind = MR_GEMM_TMA,
        .hopper = true,
        .tokens = MR_MIN(MR_MAX(l->tokens, 8), MOST_TOKENS),
        .warps = 4 * MR_DIVIDE_UP(rows, TILE_ROWS) + 1,
        .height = rows,
        .blocks = MR_DIVIDE_UP(l->shape->matrix.rows, rows),
        .splits = splits,
    };
    bool fits = one_wave ? fit_alone(&route, l->gpu, l->shape)
                         : fit_ring(&route, l->shape, 1, l->gpu->half_sm_shared_bytes);
    snprintf(route.name, sizeof route.name, "panels-%dx%dx%d/%d", rows, route.tokens, route.width,
             splits);
    if (fits) mr_add_gemm_config(l, &route);
}

/* The default splits the columns until a block has a whole tile. That does not depend on the
 * tokens, so it also serves as a fixed order. */
void mr_add_tma_configs(mr_gemm_config_list *l)
{
    int32_t most = MR_MIN(l->shape->matrix.columns / LEAST_COLUMNS, MOST_SPLITS), splits = 1;
    while (2 * splits <= most && rows_for_one_wave(l, splits) < TILE_ROWS) splits *= 2;
    add_panels(l, splits);
    for (splits = 1; splits <= most && !l->shape->fixed_order; splits *= 2)
        if (rows_for_one_wave(l, splits) <= MOST_ROWS) add_panels(l, splits);
}

/* ---- Launching ------------------------------------------------------------------------------- */

/* Of 16-bit elements, innermost dimension first. The strides, in bytes, leave that one out. */
typedef struct tensor {
    const void *base;
    uint32_t rank;
    uint64_t sizes[4], strides[3];
    uint32_t box[4];
} tensor;

/* Having L2 fetch 256 bytes for each row of a box made a step 2% slower. */
static mr_status encode(mr_tensor_map *map, mr_gpu *gpu, const tensor *t, mr_error *err)
{
    static const uint32_t STEPS[] = {1, 1, 1, 1};
    return MR_CU(gpu, err, cuTensorMapEncodeTiled, (CUtensorMap *)map,
                 CU_TENSOR_MAP_DATA_TYPE_UINT16, t->rank, (void *)t->base, t->sizes, t->strides,
                 t->box, STEPS, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                 CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

mr_status mr_tma_gemm_launch(mr_gpu *gpu, const mr_gemm_config *route, const mr_gemm_shape *shape,
                             mr_grid grid, const mr_gemm_arguments *arguments, mr_error *err)
{
    enum { ACROSS = PANEL / 2 };
    uint64_t pitch = shape->matrix.pitch;
    int32_t box_rows = shape->epilogue == MR_EPILOGUE_GLU ? route->height / 2 : route->height;
    /* An octet's panels are asked for together, so that DRAM serves longer runs of each row. */
    tensor weights = {
        arguments->matrix.elements,
        4,
        {ACROSS, OCTET, pitch / PANEL, shape->matrix.rows / OCTET},
        {pitch, PANEL, OCTET * pitch},
        {ACROSS, OCTET, route->width * element_bytes(shape) / PANEL, box_rows / OCTET}};
    tensor x = {
        arguments->input.x, 2, {pitch / 2, arguments->n_tokens}, {pitch}, {ACROSS, route->tokens}};
    mr_tma_gemm_arguments mapped = {.product = *arguments};
    MR_TRY(encode(&mapped.weights, gpu, &weights, err));
    MR_TRY(encode(&mapped.x, gpu, &x, err));
    return mr_launch(gpu, route->product, grid, &mapped, err);
}
