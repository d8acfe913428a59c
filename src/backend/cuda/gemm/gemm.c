/* Preparing and running a route. */
#include "backend/cuda/gemm/gemm.h"

#include "backend/cuda/gemm/blas.h"
#include "backend/cuda/gemm/gemm_tma.h"
#include "backend/cuda/runtime/memory.h"

/* Only a vocabulary's worth of rows is larger, and is expanded a part at a time. */
#define MOST_EXPANDED_BYTES ((size_t)256 << 20)

static bool takes_codes(const mr_gemm_config *route)
{
    return route->kind > MR_GEMM_BLAS;
}

/* cuBLASLt can store or add sums that need nothing more. */
static bool leaves_sums(const mr_gemm_config *route, const mr_gemm_shape *shape)
{
    if (route->kind < MR_GEMM_BLAS) return route->splits > 1 && !route->hopper;
    bool scaled = route->kind == MR_GEMM_BLAS || route->kind == MR_GEMM_BLAS_SCALED;
    return !scaled || shape->bias || shape->capped || shape->epilogue == MR_EPILOGUE_GLU ||
           !shape->output_aligned;
}

static mr_float_type sum_type(const mr_gemm_config *route, const mr_gemm_shape *shape)
{
    bool unscaled = route->kind == MR_GEMM_BLAS_FP8 || route->kind == MR_GEMM_BLAS_NVFP4;
    if (route->kind < MR_GEMM_BLAS || (unscaled && shape->output_type == MR_F16)) return MR_F32;
    return shape->output_type;
}

static int32_t rows_expanded_at_once(const mr_matrix_format *matrix)
{
    size_t fitting = MOST_EXPANDED_BYTES / (2 * (size_t)mr_padded_columns(matrix)) / 128 * 128;
    return (int32_t)MR_MIN((size_t)matrix->rows, fitting);
}

/* ---- Preparing ------------------------------------------------------------------------------- */

static void define_output(mr_buffer *defines, const mr_gemm_shape *shape, int32_t splits)
{
    static const char *const STEPS[] = {
        [MR_EPILOGUE_STORE] = "STORE", [MR_EPILOGUE_ADD] = "ADD", [MR_EPILOGUE_GLU] = "GATED"};
    mr_buffer_printf(defines, "BIAS=%d CAPPED=%d EPILOGUE=%s OUTPUT_GATE=%s ", shape->bias,
                     shape->capped, STEPS[shape->epilogue],
                     mr_glu_define(shape->epilogue == MR_EPILOGUE_GLU, shape->glu));
    mr_buffer_printf(defines, "OUTPUT_TYPE=%s OUTPUT_PITCH=%d OUTPUT_ALIGNED=%d SPLITS=%d ",
                     mr_type_define(shape->output_type), shape->output_pitch, shape->output_aligned,
                     splits);
}

mr_status mr_epilogue_kernel(mr_kernel **out, mr_gpu *gpu, const mr_gemm_shape *shape,
                             int32_t splits, mr_float_type type, bool row_factors,
                             bool token_factors, mr_error *err)
{
    mr_buffer defines = {0};
    define_output(&defines, shape, splits);
    mr_buffer_printf(&defines, "ROWS=%d COLUMNS=%d ROW_FACTORS=%d TOKEN_FACTORS=%d SUM_TYPE=%s ",
                     shape->matrix.rows, shape->matrix.columns, row_factors, token_factors,
                     mr_type_define(type));
    return mr_kernel_request(out, gpu, "epilogue", &defines, 4, 0, err);
}

static mr_status prepare_input(mr_gemm_config *route, mr_gpu *gpu, const mr_gemm_shape *shape,
                               size_t tokens, mr_error *err)
{
    int32_t pitch = mr_padded_columns(&shape->matrix);
    if (route->fused || (mr_prologue_is_idle(&shape->input) && shape->input.pitch == pitch))
        return MR_OK;
    mr_scratch_want(gpu, MR_SCRATCH_INPUT, tokens * pitch * 2);
    mr_scratch_want(gpu, MR_SCRATCH_INPUT_SCALES, tokens * sizeof(float));
    if (route->kind == MR_GEMM_BLAS_NVFP4)
        mr_scratch_want(gpu, MR_SCRATCH_INPUT_SCALES,
                        mr_tiled_scale_bytes(tokens, pitch / MR_NVFP4_BLOCK));
    bool codes = takes_codes(route) || (route->kind == MR_GEMM_TMA && mr_both_sides_are_fp8(shape));
    mr_row_form form = codes                         ? MR_ROW_CODES
                       : route->kind == MR_GEMM_BLAS ? MR_ROW_VALUES
                                                     : MR_ROW_FACTORED;
    return mr_rows_kernel(&route->input, gpu, &shape->input, form, shape->input.activation_type,
                          pitch, err);
}

static mr_status prepare_blas(mr_gemm_config *route, mr_gpu *gpu, const mr_matrix_format *matrix,
                              mr_error *err)
{
    MR_TRY(mr_blas_request(gpu, err));
    bool tile_scales = route->kind == MR_GEMM_BLAS_NVFP4;
    if (!tile_scales && (takes_codes(route) || mr_matrix_is_plain(matrix))) return MR_OK;

    size_t columns = mr_padded_columns(matrix);
    mr_scratch_want(gpu, MR_SCRATCH_DEQUANTIZED,
                    tile_scales ? mr_tiled_scale_bytes(matrix->rows, columns / MR_NVFP4_BLOCK)
                                : 2 * columns * rows_expanded_at_once(matrix));
    mr_buffer defines = {0};
    mr_matrix_define(&defines, matrix);
    mr_buffer_printf(&defines, "EMBED=0 OUTPUT_PITCH=%zu ", columns);
    return mr_kernel_request(&route->expand, gpu, tile_scales ? "tile_scales" : "dequantize",
                             &defines, 8, 0, err);
}

mr_status mr_gemm_prepare_as(mr_gemm_config *route, mr_gpu *gpu, const mr_gemm_shape *shape,
                             int32_t tokens, const char *kernel, mr_buffer *defines, mr_error *err)
{
    mr_matrix_define(defines, &shape->matrix);
    define_output(defines, shape, route->splits);
    mr_buffer_printf(defines,
                     "X_PITCH=%d TOKENS=%d WARPS=%d WIDTH=%d STAGES=%d BLOCKS=%d FUSED=%d ",
                     mr_padded_columns(&shape->matrix), route->tokens, route->warps, route->width,
                     route->stages, route->blocks, route->fused);
    mr_buffer_printf(defines, "TOKEN_FACTORS=%d ", mr_scheme_scales_tokens(shape->input.scheme));
    if (route->kind == MR_GEMM_GEMV) mr_prologue_define(defines, &shape->input);
    if (route->kind == MR_GEMM_TMA) mr_buffer_printf(defines, "BLOCK_ROWS=%d ", route->height);
    if (route->kind == MR_GEMM_TILED)
        mr_buffer_printf(defines, "TILES=%d HOPPER=%d ", route->tiles, route->hopper);
    if (route->kind == MR_GEMM_TILED || route->kind == MR_GEMM_TMA)
        mr_buffer_printf(defines, "RESIDENT=%d ",
                         route->shared_bytes <= gpu->half_sm_shared_bytes ? 2 : 1);
    MR_TRY(mr_kernel_request(&route->product, gpu, kernel, defines, route->warps,
                             route->shared_bytes, err));
    if (route->kind == MR_GEMM_GEMV) mr_kernel_set_one_block_per_sm(route->product);
    return prepare_input(route, gpu, shape, tokens, err);
}

void mr_gemm_make_optional(const mr_gemm_config *route)
{
    if (route->product) mr_kernel_make_optional(route->product, route->hopper ? route->splits : 1);
    if (route->expand) mr_kernel_make_optional(route->expand, 1);
}

mr_status mr_gemm_prepare(mr_gemm_config *route, mr_gpu *gpu, const mr_gemm_shape *shape,
                          int32_t tokens, mr_error *err)
{
    static const char *const KERNELS[] = {[MR_GEMM_PORTABLE] = "gemm_portable",
                                          [MR_GEMM_GEMV] = "gemv",
                                          [MR_GEMM_TILED] = "gemm_tiled",
                                          [MR_GEMM_TMA] = "gemm_tma"};
    if (route->kind < MR_GEMM_BLAS) {
        MR_TRY(mr_gemm_prepare_as(route, gpu, shape, tokens, KERNELS[route->kind], &(mr_buffer){0},
                                  err));
    } else {
        MR_TRY(prepare_blas(route, gpu, &shape->matrix, err));
        MR_TRY(prepare_input(route, gpu, shape, tokens, err));
    }
    if (route->kind != MR_GEMM_PORTABLE) mr_gemm_make_optional(route);
    if (!leaves_sums(route, shape)) return MR_OK;

    mr_float_type type = sum_type(route, shape);
    bool scaled = route->kind == MR_GEMM_BLAS || route->kind == MR_GEMM_BLAS_SCALED;
    mr_scratch_want(gpu, MR_SCRATCH_SUMS,
                    (size_t)route->splits * tokens * shape->matrix.rows * mr_float_size(type));
    return mr_epilogue_kernel(&route->output, gpu, shape, route->splits, type,
                              shape->matrix.row_factors && !scaled, route->kind == MR_GEMM_BLAS_FP8,
                              err);
}

/* ---- Running --------------------------------------------------------------------------------- */

mr_grid mr_epilogue_grid(const mr_gemm_shape *shape, int32_t n_tokens)
{
    int32_t each = shape->output_aligned ? 8 * 128 : 128;
    return (mr_grid){n_tokens, MR_DIVIDE_UP(mr_gemm_outputs(shape), each), 1};
}

static mr_blas_gemm describe_blas(const mr_gpu *gpu, const mr_gemm_config *route,
                                  const mr_gemm_shape *shape, const mr_gemm_arguments *a)
{
    const mr_matrix_format *matrix = &shape->matrix;
    mr_blas_gemm p = {
        .w = a->matrix.elements,
        .x = a->input.x,
        .y = route->output ? a->sums : a->output,
        .w_type = !takes_codes(route)            ? matrix->activation_type
                  : matrix->code == MR_CODE_E5M2 ? MR_E5M2
                                                 : MR_E4M3,
        .x_type = takes_codes(route) ? MR_E4M3 : matrix->activation_type,
        .y_type = sum_type(route, shape),
        .rows = matrix->rows,
        .columns = mr_padded_columns(matrix),
        .tokens = a->n_tokens,
        .y_pitch = route->output ? matrix->rows : shape->output_pitch,
        .add = !route->output && shape->epilogue == MR_EPILOGUE_ADD,
        .x_scales = gpu->scratch[MR_SCRATCH_INPUT_SCALES].memory,
        .rank = route->rank,
    };
    if (route->kind == MR_GEMM_BLAS_SCALED)
        p.scaling = MR_BLAS_OUTER, p.w_scales = a->matrix.row_factors;
    if (route->kind == MR_GEMM_BLAS_NVFP4)
        p.scaling = MR_BLAS_NVFP4, p.w_scales = gpu->scratch[MR_SCRATCH_DEQUANTIZED].memory;
    return p;
}

mr_status mr_gemm_check_blas(const mr_gpu *gpu, const mr_gemm_config *route, const mr_gemm *product,
                             int32_t n_tokens, mr_error *err)
{
    /* Of x and y only the alignment matters, and NULL has the best. */
    mr_gemm_arguments a = {.matrix = product->matrix->arrays, .n_tokens = n_tokens};
    mr_blas_gemm p = describe_blas(gpu, route, &product->plan->shape, &a);
    return mr_blas_check(gpu, &p, err);
}

static mr_status run_blas(mr_gpu *gpu, const mr_gemm_config *route, const mr_gemm_shape *shape,
                          mr_gemm_arguments *a, mr_error *err)
{
    const mr_matrix_format *matrix = &shape->matrix;
    void *expanded = gpu->scratch[MR_SCRATCH_DEQUANTIZED].memory;
    mr_blas_gemm p = describe_blas(gpu, route, shape, a);
    mr_dequantize_arguments expand = {.matrix = a->matrix, .output = expanded, .scale = 1};
    if (route->kind == MR_GEMM_BLAS_NVFP4) {
        a->factor = a->input.scale;
        MR_TRY(mr_launch(gpu, route->expand, (mr_grid){MR_DIVIDE_UP(matrix->rows, 128), 1, 1},
                         &expand, err));
    }
    if (route->kind != MR_GEMM_BLAS || !route->expand) return mr_blas_multiply(gpu, &p, err);

    for (p.w = expanded; expand.first_row < matrix->rows; expand.first_row += p.rows) {
        p.rows = MR_MIN(rows_expanded_at_once(matrix), matrix->rows - expand.first_row);
        MR_TRY(mr_launch(gpu, route->expand, (mr_grid){p.rows, 1, 1}, &expand, err));
        MR_TRY(mr_blas_multiply(gpu, &p, err));
        p.y = (char *)p.y + p.rows * mr_float_size(p.y_type);
    }
    return MR_OK;
}

static mr_grid grid_of(const mr_gemm_config *route, const mr_gemm_shape *shape, int32_t n_tokens)
{
    unsigned token_blocks = MR_DIVIDE_UP(n_tokens, route->tokens);
    if (route->kind == MR_GEMM_GEMV) return (mr_grid){route->blocks, route->splits, 1};
    if (route->kind != MR_GEMM_PORTABLE)
        return (mr_grid){token_blocks, route->blocks, route->splits};
    return (mr_grid){MR_DIVIDE_UP(mr_gemm_outputs(shape), route->warps), token_blocks, 1};
}

/* What a multiprocessor fetches into L2 for the next matrix as a kernel ends. More than DRAM
 * delivers in a microsecond would hold up the activations. */
enum { AHEAD_BYTES = 32 << 10 };

/* The pieces are evenly spread over the matrix, so that they are of use to all of its blocks. */
static mr_prefetch_arguments plan_ahead(const mr_gpu *gpu, const mr_gpu_matrix *matrix,
                                        size_t warps, size_t skipped, size_t wanted)
{
    enum { LINE = 128 };
    size_t stride = (size_t)matrix->format.rows * matrix->format.pitch / warps / LINE * LINE;
    size_t n_sms = gpu->card.n_sms;
    size_t begin = MR_MIN(skipped * n_sms / warps / LINE * LINE, stride);
    size_t size = MR_MIN(wanted * n_sms / warps / LINE * LINE, stride - begin);
    return (mr_prefetch_arguments){matrix->arrays.elements + begin, stride, size};
}

/* Many blocks keep DRAM busy by themselves. A tiled product takes longer to end than a stream. */
static mr_prefetch_arguments plan_next(const mr_gpu *gpu, const mr_gemm_config *route,
                                       const mr_gpu_matrix *next, mr_grid grid)
{
    size_t blocks = (size_t)grid.x * grid.y * grid.z;
    if (!next || blocks > 4 * (size_t)gpu->card.n_sms) return (mr_prefetch_arguments){0};
    return plan_ahead(gpu, next, blocks * route->warps, 0,
                      route->kind == MR_GEMM_GEMV ? AHEAD_BYTES : 3 * AHEAD_BYTES / 2);
}

mr_prefetch_arguments mr_prefetch_range(const mr_gpu *gpu, const mr_prepared *next_linear,
                                        size_t warps)
{
    if (!next_linear) return (mr_prefetch_arguments){0};
    return plan_ahead(gpu, mr_linear_matrix(next_linear), warps, AHEAD_BYTES, AHEAD_BYTES);
}

mr_status mr_gemm_begin(mr_gemm_arguments *a, mr_gpu *gpu, const mr_gemm_config *route,
                        const mr_gemm *product, const mr_gemm_operands *operands, mr_error *err)
{
    *a = (mr_gemm_arguments){
        .matrix = product->matrix->arrays,
        .input = product->input,
        .sums = gpu->scratch[MR_SCRATCH_SUMS].memory,
        .bias = product->bias,
        .output = operands->output,
        .factor = 1,
        .cap = product->cap,
        .n_tokens = operands->n_tokens,
    };
    a->input.x = operands->x;
    a->input.scales = operands->x_scales;
    a->input.picked_rows = operands->picked_rows;
    if (!route->input) return MR_OK;
    /* Blocks that could pair up would do so, on the first multiprocessors to fall free. */
    bool alone = route->shared_bytes > gpu->half_sm_shared_bytes;
    mr_rows_arguments rows = {a->input, gpu->scratch[MR_SCRATCH_INPUT].memory,
                              gpu->scratch[MR_SCRATCH_INPUT_SCALES].memory, a->n_tokens,
                              .admits_early = alone && operands->next};
    a->input.x = rows.output;
    a->input.scales = rows.output_scales;
    return mr_rows_launch(gpu, route->input, route->kind == MR_GEMM_BLAS_NVFP4, &rows, err);
}

mr_status mr_gemm_run(mr_gpu *gpu, const mr_gemm_config *route, const mr_gemm *product,
                      const mr_gemm_operands *operands, mr_error *err)
{
    const mr_gemm_shape *shape = &product->plan->shape;
    mr_gemm_arguments a;
    MR_TRY(mr_gemm_begin(&a, gpu, route, product, operands, err));
    if (route->product) {
        mr_grid grid = grid_of(route, shape, a.n_tokens);
        a.ahead = plan_next(gpu, route, operands->next, grid);
        MR_TRY(route->kind == MR_GEMM_TMA ? mr_tma_gemm_launch(gpu, route, shape, grid, &a, err)
                                          : mr_launch(gpu, route->product, grid, &a, err));
    } else {
        MR_TRY(run_blas(gpu, route, shape, &a, err));
    }
    if (!route->output) return MR_OK;
    return mr_launch(gpu, route->output, mr_epilogue_grid(shape, a.n_tokens), &a, err);
}

void mr_gemm_release(mr_gpu *gpu, mr_gemm *product)
{
    mr_matrix_release(gpu, product->matrix);
    mr_gpu_release(&gpu->device, (void *)product->input.norm_weight);
    mr_gpu_release(&gpu->device, (void *)product->bias);
}
