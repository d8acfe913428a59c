/* How the blocks of the streaming product are shaped. */
#include <stdio.h>

#include "backend/cuda/gemm/configs.h"

enum { FUSED_COLUMNS = 16384 };       /* the row has to fit in a block's registers */
enum { LEAST_RING_BYTES = 48 << 10 }; /* latency times a block's share of bandwidth, and some */

/* sizeof(Operands), or a little more. */
static int32_t operand_bytes(const mr_matrix_format *matrix, int32_t tokens, int32_t columns)
{
    bool shifted = matrix->zeros || matrix->offsets || matrix->zero || matrix->code == MR_CODE_INT8;
    int32_t x_sums = shifted ? columns / (matrix->group ? matrix->group : 128) : 1;
    int32_t table = matrix->code == MR_CODE_TABLE4 ? 32 << 10 : 16;
    return MR_ROUND_UP(tokens * (2 * columns + 64 + 4 * x_sums) + table, 16);
}

/* Gives the rings what x and the partial sums leave of `budget`, if that is enough. */
static bool fit_stream(mr_gemm_config *route, const mr_gemm_shape *shape, int32_t n_sms,
                       int32_t budget, int32_t ring_bytes)
{
    const mr_matrix_format *matrix = &shape->matrix;
    int32_t outputs = mr_gemm_outputs(shape), wave = MR_MAX(1, n_sms / route->splits), sums = 0;
    for (route->blocks = MR_MIN(wave, MR_DIVIDE_UP(outputs, 2));; route->blocks += wave) {
        int32_t tiles = MR_DIVIDE_UP(MR_DIVIDE_UP(outputs, route->blocks), mr_tile_outputs(shape));
        sums = (tiles + route->warps - 1) * route->tokens * 16 * (int32_t)sizeof(float) + 2 * tiles;
        if (sums <= budget / 5 || tiles == 1) break;
    }
    int32_t steps = MR_DIVIDE_UP(MR_DIVIDE_UP(matrix->columns, route->width), route->splits);
    int32_t fixed = operand_bytes(matrix, route->tokens, steps * route->width) + sums +
                    route->tokens * (route->warps * 8 + 4);
    int32_t stage = route->warps * mr_weight_tile_bytes(matrix, 16, route->width);
    route->stages = MR_MIN(MR_MAX(2, ring_bytes / stage), (budget - fixed) / stage);
    route->shared_bytes = MR_ROUND_UP(fixed + route->stages * stage, 16);
    return route->stages >= 2 && route->stages * stage >= MR_MIN(ring_bytes, LEAST_RING_BYTES);
}

typedef struct stream_style {
    int32_t warps, row_bytes; /* of a slab */
    int32_t ring_bytes;
} stream_style;

/* Leaves room for the next kernel if it can, and splits the columns only if it must. */
static bool plan_stream(mr_gemm_config *route, const mr_gpu *gpu, const mr_gemm_shape *shape,
                        int32_t tokens, int32_t n_sms, stream_style style)
{
    const mr_matrix_format *matrix = &shape->matrix;
    *route = (mr_gemm_config){.kind = MR_GEMM_GEMV,
                              .tokens = tokens,
                              .warps = style.warps,
                              .splits = 1,
                              .width = style.row_bytes * 8 / mr_code_bits(matrix->code)};
    while (!fit_stream(route, shape, n_sms, gpu->half_sm_shared_bytes, style.ring_bytes)) {
        if (fit_stream(route, shape, n_sms, gpu->shared_bytes, style.ring_bytes)) break;
        if (++route->splits > MR_DIVIDE_UP(matrix->columns, route->width)) return false;
    }
    bool ready = mr_prologue_is_idle(&shape->input) && matrix->columns == mr_padded_columns(matrix);
    route->fused = !ready && route->splits == 1 && tokens <= MR_FUSED_TOKENS &&
                   matrix->columns <= FUSED_COLUMNS;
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
static bool plan_beside_attention(mr_gemm_config *route, const mr_gemm_config_list *l)
{
    enum { SPARED_BYTES = 10496 }; /* by heads of 128 */
    const mr_gpu *gpu = l->gpu;
    stream_style usual = default_style(&l->shape->matrix), lean = {8, 128, 52 << 10};
    int32_t n = gpu->card.n_sms, room = gpu->half_sm_shared_bytes + SPARED_BYTES;
    return gpu->arch >= 90 && plan_stream(route, gpu, l->shape, l->tokens, n, usual) &&
           route->shared_bytes > room && plan_stream(route, gpu, l->shape, l->tokens, n, lean) &&
           route->splits == 1 && route->shared_bytes <= room;
}

static int32_t ring_columns(const mr_gemm_config *route)
{
    return route->stages * route->width;
}

/* With 8 bits or more, the largest rings that leave room for the next kernel were the fastest in a
 * whole step on an H200, by up to 3%. */
void mr_add_gemv_configs(mr_gemm_config_list *l)
{
    const mr_matrix_format *matrix = &l->shape->matrix;
    const stream_style styles[] = {default_style(matrix), {8, 256, 100 << 10}, {8, 128, 100 << 10}};
    mr_gemm_config route, *first = &l->routes[l->count];
    if (plan_beside_attention(&route, l)) mr_add_gemm_config(l, &route);
    for (size_t i = 0; i < MR_COUNT(styles); i++)
        if (plan_stream(&route, l->gpu, l->shape, l->tokens, l->gpu->card.n_sms, styles[i]))
            mr_add_gemm_config(l, &route);
    for (mr_gemm_config *r = first + 1; r < l->routes + l->count && mr_code_bits(matrix->code) >= 8;
         r++)
        if (r->shared_bytes <= l->gpu->half_sm_shared_bytes && r->splits == 1 &&
            ring_columns(r) > ring_columns(first))
            route = *r, *r = *first, *first = route;
}

bool mr_moe_gemv_config(mr_gemm_config *route, const mr_gpu *gpu, const mr_gemm_shape *shape,
                        int32_t n_choices)
{
    return plan_stream(route, gpu, shape, 1, gpu->card.n_sms / n_choices,
                       default_style(&shape->matrix)) &&
           route->splits == 1;
}
