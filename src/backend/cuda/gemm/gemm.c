/* Preparing and running one GEMM config. */
#include "backend/cuda/gemm/gemm.h"

#include "backend/cuda/gemm/blas.h"
#include "backend/cuda/runtime/memory.h"
#include "backend/cuda/tma/tma.h"

/* The most scratch memory for dequantised weights. In practice only an LM head is larger, and is
 * dequantised and multiplied in chunks of rows. */
#define MAX_DEQUANTIZED_BYTES ((size_t)256 << 20)

/* Whether cuBLASLt multiplies the FP8 or FP4 codes themselves. */
static bool is_quantized_blas(const mr_gemm_config *config)
{
    return config->kind > MR_GEMM_BLAS;
}

/* Our kernels fuse the epilogue, unless split-K leaves partial sums in global memory. cuBLASLt
 * writes the output itself only if the sums need nothing but a store or a residual add. */
static bool needs_epilogue_kernel(const mr_gemm_config *config, const mr_gemm_shape *shape)
{
    if (config->kind < MR_GEMM_BLAS) return config->split_k > 1 && !mr_uses_wgmma(config);
    bool scaled = config->kind == MR_GEMM_BLAS || config->kind == MR_GEMM_BLAS_SCALED;
    return !scaled || shape->bias || shape->capped || !shape->output_aligned ||
           (shape->epilogue != MR_EPILOGUE_STORE && shape->epilogue != MR_EPILOGUE_ADD);
}

/* The type of the sums that the epilogue kernel reads. Unscaled sums could overflow f16. */
static mr_float_type sum_type(const mr_gemm_config *config, const mr_gemm_shape *shape)
{
    bool unscaled = config->kind == MR_GEMM_BLAS_FP8 || config->kind == MR_GEMM_BLAS_NVFP4;
    if (config->kind < MR_GEMM_BLAS || (unscaled && shape->output_type == MR_F16)) return MR_F32;
    return shape->output_type;
}

static int32_t rows_per_chunk(const mr_matrix_format *matrix)
{
    size_t fitting = MAX_DEQUANTIZED_BYTES / (2 * (size_t)mr_padded_columns(matrix)) / 128 * 128;
    return (int32_t)MR_MIN((size_t)matrix->rows, fitting);
}

/* ---- Preparing ------------------------------------------------------------------------------- */

static void define_epilogue(mr_buffer *defines, const mr_gemm_shape *shape, int32_t split_k)
{
    static const char *const EPILOGUES[] = {[MR_EPILOGUE_STORE] = "STORE",
                                            [MR_EPILOGUE_ADD] = "ADD",
                                            [MR_EPILOGUE_GLU] = "GLU",
                                            [MR_EPILOGUE_RELU2] = "RELU2"};
    mr_buffer_printf(defines, "BIAS=%d CAPPED=%d EPILOGUE=%s OUTPUT_GLU=%s ", shape->bias,
                     shape->capped, EPILOGUES[shape->epilogue],
                     mr_glu_define(shape->epilogue == MR_EPILOGUE_GLU, shape->glu));
    mr_buffer_printf(defines, "OUTPUT_TYPE=%s OUTPUT_PITCH=%d OUTPUT_ALIGNED=%d SPLIT_K=%d ",
                     mr_type_define(shape->output_type), shape->output_pitch, shape->output_aligned,
                     split_k);
}

mr_status mr_epilogue_kernel(mr_kernel **out, mr_gpu *gpu, const mr_gemm_shape *shape,
                             int32_t split_k, mr_float_type type, bool row_factors,
                             bool token_scales, mr_error *err)
{
    mr_buffer defines = {0};
    define_epilogue(&defines, shape, split_k);
    mr_buffer_printf(&defines, "ROWS=%d COLUMNS=%d ROW_FACTORS=%d TOKEN_SCALES=%d SUM_TYPE=%s ",
                     shape->matrix.rows, shape->matrix.columns, row_factors, token_scales,
                     mr_type_define(type));
    return mr_kernel_request(out, gpu, "epilogue", &defines, 4, 0, err);
}

mr_row_format mr_gemm_input_format(const mr_gemm_config *config, const mr_gemm_shape *shape)
{
    if (mr_uses_wgmma(config)) return mr_tma_input_format(shape);
    mr_row_form form = is_quantized_blas(config)      ? MR_ROW_CODES
                       : config->kind == MR_GEMM_BLAS ? MR_ROW_VALUES
                                                      : MR_ROW_UNSCALED;
    return (mr_row_format){form, shape->prologue.activation_type,
                           .pitch = mr_padded_columns(&shape->matrix)};
}

void mr_gemm_want_input(mr_gpu *gpu, const mr_gemm_shape *shape, size_t tokens)
{
    size_t pitch = mr_padded_columns(&shape->matrix);
    mr_scratch_want(gpu, MR_SCRATCH_INPUT, tokens * pitch * 2);
    mr_scratch_want(gpu, MR_SCRATCH_INPUT_SCALES, tokens * sizeof(float));
    mr_scratch_want(gpu, MR_SCRATCH_INPUT_SCALES,
                    mr_row_scale_bytes(shape->prologue.scheme, tokens, pitch));
}

/* A prologue that needs no reduction over the row can treat a long row as several short ones, whose
 * blocks run on several SMs. Returns how many. */
static int32_t count_row_pieces(const mr_prologue *p, mr_row_format format)
{
    enum { MIN_PIECE = 1024, MAX_PIECE = 2048 };
    if (p->norm || p->permuted || p->gathered || p->pitch != p->columns ||
        format.pitch != p->columns ||
        (p->scheme != MR_INPUT_16BIT && p->scheme != MR_INPUT_E4M3_GROUP))
        return 1;
    for (int32_t piece = MAX_PIECE; piece >= MIN_PIECE; piece -= 128)
        if (p->columns % piece == 0) return p->columns / piece;
    return 1;
}

/* Requests the prologue as a kernel of its own, unless it is fused or x is usable as it is. */
static mr_status prepare_prologue(mr_gemm_config *config, mr_gpu *gpu, const mr_gemm_shape *shape,
                                  size_t tokens, mr_error *err)
{
    enum { MAX_PIECED_TOKENS = 256 }; /* more fill the SMs anyway, and prefer fewer blocks */
    mr_row_format format = mr_gemm_input_format(config, shape);
    if (config->fused || (mr_prologue_is_identity(&shape->prologue) &&
                          shape->prologue.pitch == format.pitch && !format.pair_span))
        return MR_OK;
    mr_gemm_want_input(gpu, shape, tokens);
    mr_prologue piece = shape->prologue;
    config->row_pieces = tokens <= MAX_PIECED_TOKENS ? count_row_pieces(&piece, format) : 1;
    piece.columns /= config->row_pieces, piece.pitch /= config->row_pieces,
        format.pitch /= config->row_pieces;
    return mr_rows_kernel(&config->prologue, gpu, &piece, format, err);
}

/* Requests cuBLASLt, and any kernel that converts the weights or their scales for it. */
static mr_status prepare_blas(mr_gemm_config *config, mr_gpu *gpu, const mr_matrix_format *matrix,
                              mr_error *err)
{
    MR_TRY(mr_blas_request(gpu, err));
    bool tile_scales = config->kind == MR_GEMM_BLAS_NVFP4;
    if (!tile_scales && (is_quantized_blas(config) || mr_matrix_is_plain(matrix))) return MR_OK;

    size_t columns = mr_padded_columns(matrix);
    mr_scratch_want(gpu, MR_SCRATCH_DEQUANTIZED,
                    tile_scales ? mr_tiled_scale_bytes(matrix->rows, columns / MR_NVFP4_BLOCK)
                                : 2 * columns * rows_per_chunk(matrix));
    mr_buffer defines = {0};
    mr_matrix_define(&defines, matrix);
    mr_buffer_printf(&defines, "EMBED=0 N_IDS=0 OUTPUT_PITCH=%zu ", columns);
    return mr_kernel_request(&config->dequantize, gpu, tile_scales ? "tile_scales" : "dequantize",
                             &defines, 8, 0, err);
}

mr_status mr_gemm_prepare_as(mr_gemm_config *config, mr_gpu *gpu, const mr_gemm_shape *shape,
                             int32_t tokens, const char *kernel, mr_buffer *defines, mr_error *err)
{
    mr_matrix_define(defines, &shape->matrix);
    define_epilogue(defines, shape, config->split_k);
    mr_buffer_printf(defines,
                     "X_PITCH=%d TOKENS=%d WARPS=%d TILE_K=%d STAGES=%d BLOCKS=%d FUSED=%d ",
                     mr_padded_columns(&shape->matrix), config->tokens, config->warps,
                     config->tile_k, config->stages, config->blocks, config->fused);
    mr_buffer_printf(defines, "TOKEN_SCALES=%d ", mr_scheme_scales_tokens(shape->prologue.scheme));
    /* Equal requests share a kernel, which is launched in only one of the two ways. */
    if (config->two_per_sm) mr_buffer_printf(defines, "BLOCKS_PER_SM=2 ");
    if (config->kind == MR_GEMM_GEMV) mr_prologue_define(defines, &shape->prologue);
    bool shares_sm =
        config->kind != MR_GEMM_PERSISTENT && config->shared_bytes <= gpu->half_sm_shared_bytes;
    if (config->kind >= MR_GEMM_TILED)
        mr_buffer_printf(defines, "TILES=%d BLOCKS_PER_SM=%d ", config->tiles, 1 + shares_sm);
    if (mr_uses_wgmma(config)) mr_tma_define(defines, config, shape, 1 + shares_sm);
    MR_TRY(mr_kernel_request(&config->kernel, gpu, kernel, defines, config->warps,
                             config->shared_bytes, err));
    if (config->kind == MR_GEMM_GEMV && !config->two_per_sm)
        mr_kernel_set_one_block_per_sm(config->kernel);
    return prepare_prologue(config, gpu, shape, tokens, err);
}

void mr_gemm_make_optional(const mr_gemm_config *config)
{
    if (config->kernel)
        mr_kernel_make_optional(config->kernel, mr_uses_wgmma(config) ? config->split_k : 1);
    if (config->dequantize) mr_kernel_make_optional(config->dequantize, 1);
}

mr_status mr_gemm_prepare(mr_gemm_config *config, mr_gpu *gpu, const mr_gemm_shape *shape,
                          int32_t tokens, mr_error *err)
{
    static const char *const KERNELS[] = {[MR_GEMM_PORTABLE] = "gemm_portable",
                                          [MR_GEMM_GEMV] = "gemv",
                                          [MR_GEMM_TILED] = "gemm_tiled",
                                          [MR_GEMM_TMA] = "gemm_tma",
                                          [MR_GEMM_PERSISTENT] = "gemm_persistent"};
    if (config->kind < MR_GEMM_BLAS) {
        mr_buffer defines = {0};
        if (config->kind == MR_GEMM_PERSISTENT) mr_tma_define_output(&defines, NULL, NULL);
        MR_TRY(mr_gemm_prepare_as(config, gpu, shape, tokens,
                                  config->kind == MR_GEMM_PERSISTENT && config->token_major
                                      ? "gemm_fp8_blocks"
                                      : KERNELS[config->kind],
                                  &defines, err));
    } else {
        MR_TRY(prepare_blas(config, gpu, &shape->matrix, err));
        MR_TRY(prepare_prologue(config, gpu, shape, tokens, err));
    }
    if (config->kind != MR_GEMM_PORTABLE) mr_gemm_make_optional(config);
    if (!needs_epilogue_kernel(config, shape)) return MR_OK;

    mr_float_type type = sum_type(config, shape);
    bool scaled = config->kind == MR_GEMM_BLAS || config->kind == MR_GEMM_BLAS_SCALED;
    mr_scratch_want(gpu, MR_SCRATCH_SUMS,
                    (size_t)config->split_k * tokens * shape->matrix.rows * mr_float_size(type));
    return mr_epilogue_kernel(&config->epilogue, gpu, shape, config->split_k, type,
                              shape->matrix.row_factors && !scaled,
                              config->kind == MR_GEMM_BLAS_FP8, err);
}

/* ---- Running --------------------------------------------------------------------------------- */

mr_grid mr_epilogue_grid(const mr_gemm_shape *shape, int32_t n_tokens)
{
    int32_t each = shape->output_aligned ? 8 * 128 : 128;
    return (mr_grid){n_tokens, MR_DIVIDE_UP(mr_gemm_outputs(shape), each), 1};
}

static mr_blas_gemm describe_blas(const mr_gpu *gpu, const mr_gemm_config *config,
                                  const mr_gemm_shape *shape, const mr_gemm_arguments *a)
{
    const mr_matrix_format *matrix = &shape->matrix;
    mr_blas_gemm p = {
        .w = a->matrix.elements,
        .x = a->prologue.x,
        .y = config->epilogue ? a->sums : a->output,
        .w_type = !is_quantized_blas(config)     ? matrix->activation_type
                  : matrix->code == MR_CODE_E5M2 ? MR_E5M2
                                                 : MR_E4M3,
        .x_type = is_quantized_blas(config) ? MR_E4M3 : matrix->activation_type,
        .y_type = sum_type(config, shape),
        .rows = matrix->rows,
        .columns = mr_padded_columns(matrix),
        .tokens = a->n_tokens,
        .y_pitch = config->epilogue ? matrix->rows : shape->output_pitch,
        .add = !config->epilogue && shape->epilogue == MR_EPILOGUE_ADD,
        .x_scales = gpu->scratch[MR_SCRATCH_INPUT_SCALES].memory,
        .heuristic = config->heuristic,
    };
    if (config->kind == MR_GEMM_BLAS_SCALED)
        p.scaling = MR_BLAS_OUTER, p.w_scales = a->matrix.row_factors;
    if (config->kind == MR_GEMM_BLAS_NVFP4)
        p.scaling = MR_BLAS_NVFP4, p.w_scales = gpu->scratch[MR_SCRATCH_DEQUANTIZED].memory;
    return p;
}

mr_status mr_gemm_check_blas(const mr_gpu *gpu, const mr_gemm_config *config, const mr_gemm *gemm,
                             int32_t n_tokens, mr_error *err)
{
    /* cuBLASLt looks only at the alignment of x and y, and NULL counts as fully aligned. */
    mr_gemm_arguments a = {.matrix = gemm->matrix->arrays, .n_tokens = n_tokens};
    mr_blas_gemm p = describe_blas(gpu, config, &gemm->plan->shape, &a);
    return mr_blas_check(gpu, &p, err);
}

static mr_status run_blas(mr_gpu *gpu, const mr_gemm_config *config, const mr_gemm_shape *shape,
                          mr_gemm_arguments *a, mr_error *err)
{
    const mr_matrix_format *matrix = &shape->matrix;
    void *dequantized = gpu->scratch[MR_SCRATCH_DEQUANTIZED].memory;
    mr_blas_gemm p = describe_blas(gpu, config, shape, a);
    mr_dequantize_arguments rows = {.matrix = a->matrix, .output = dequantized, .scale = 1};
    if (config->kind == MR_GEMM_BLAS_NVFP4) {
        a->factor = a->prologue.scale;
        MR_TRY(mr_launch(gpu, config->dequantize, (mr_grid){MR_DIVIDE_UP(matrix->rows, 128), 1, 1},
                         &rows, err));
    }
    if (config->kind != MR_GEMM_BLAS || !config->dequantize) return mr_blas_multiply(gpu, &p, err);

    for (p.w = dequantized; rows.first_row < matrix->rows; rows.first_row += p.rows) {
        p.rows = MR_MIN(rows_per_chunk(matrix), matrix->rows - rows.first_row);
        MR_TRY(mr_launch(gpu, config->dequantize, (mr_grid){p.rows, 1, 1}, &rows, err));
        MR_TRY(mr_blas_multiply(gpu, &p, err));
        p.y = (char *)p.y + p.rows * mr_float_size(p.y_type);
    }
    return MR_OK;
}

static mr_grid grid_of(const mr_gpu *gpu, const mr_gemm_config *config, const mr_gemm_shape *shape,
                       int32_t n_tokens)
{
    if (mr_uses_wgmma(config)) return mr_tma_grid(gpu, config, shape, n_tokens);
    unsigned token_blocks = MR_DIVIDE_UP(n_tokens, config->tokens);
    if (config->kind == MR_GEMM_GEMV) return (mr_grid){config->blocks, config->split_k, 1};
    if (config->kind != MR_GEMM_PORTABLE)
        return (mr_grid){token_blocks, config->blocks, config->split_k};
    return (mr_grid){MR_DIVIDE_UP(mr_gemm_outputs(shape), config->warps), token_blocks, 1};
}

/* The bytes of the next matrix that each SM prefetches into L2 as a kernel ends: about what DRAM
 * delivers in a microsecond. A larger prefetch holds up the activations, and so is slower.
 * Prefetching during the PDL wait does not pay either. */
enum { PREFETCH_BYTES = 32 << 10 };

/* Gives each of `warps` warps a piece of `matrix` to prefetch. The pieces are evenly spaced, so
 * that all thread blocks of the next kernel gain. `skipped` and `wanted` are bytes for each SM. */
static mr_prefetch_arguments plan_prefetch(const mr_gpu *gpu, const mr_gpu_matrix *matrix,
                                           size_t warps, size_t skipped, size_t wanted)
{
    enum { LINE = 128 };
    size_t stride = (size_t)matrix->format.rows * matrix->format.pitch / warps / LINE * LINE;
    size_t n_sms = gpu->card.n_sms;
    size_t begin = MR_MIN(skipped * n_sms / warps / LINE * LINE, stride);
    size_t size = MR_MIN(wanted * n_sms / warps / LINE * LINE, stride - begin);
    return (mr_prefetch_arguments){matrix->arrays.elements + begin, stride, size};
}

/* A grid of more than four blocks for each SM keeps DRAM busy by itself, and prefetches nothing. A
 * GEMM takes longer over its epilogue than a GEMV, so it has time to prefetch more. */
static mr_prefetch_arguments prefetch_for_next(const mr_gpu *gpu, const mr_gemm_config *config,
                                               const mr_gpu_matrix *next, mr_grid grid)
{
    size_t blocks = (size_t)grid.x * grid.y * grid.z;
    if (!next || config->kind == MR_GEMM_PERSISTENT || blocks > 4 * (size_t)gpu->card.n_sms)
        return (mr_prefetch_arguments){0};
    return plan_prefetch(gpu, next, blocks * config->warps, 0,
                         config->kind == MR_GEMM_GEMV ? PREFETCH_BYTES : 3 * PREFETCH_BYTES / 2);
}

mr_prefetch_arguments mr_prefetch_range(const mr_gpu *gpu, const mr_gpu_matrix *next, size_t warps)
{
    if (!next) return (mr_prefetch_arguments){0};
    return plan_prefetch(gpu, next, warps, PREFETCH_BYTES, PREFETCH_BYTES);
}

/* Two small kernels come between the grouped GEMM and the next, which gives time for more. */
mr_prefetch_arguments mr_prefetch_after_grouped(const mr_gpu *gpu, const mr_gpu_matrix *next)
{
    if (!next) return (mr_prefetch_arguments){0};
    return plan_prefetch(gpu, next, gpu->card.n_sms, 0, 3 * PREFETCH_BYTES);
}

mr_status mr_gemm_begin(mr_gemm_arguments *a, mr_gpu *gpu, const mr_gemm_config *config,
                        const mr_gemm *gemm, const mr_gemm_operands *operands, mr_error *err)
{
    *a = (mr_gemm_arguments){
        .matrix = gemm->matrix->arrays,
        .prologue = gemm->prologue,
        .sums = gpu->scratch[MR_SCRATCH_SUMS].memory,
        .bias = gemm->bias,
        .output = operands->output,
        .factor = 1,
        .cap = gemm->cap,
        .n_tokens = operands->n_tokens,
        .concurrent = operands->concurrent,
    };
    a->prologue.x = operands->x;
    a->prologue.up = operands->up;
    a->prologue.scales = operands->x_scales;
    a->prologue.row_indices = operands->row_indices;
    if (!config->prologue || operands->ready) return MR_OK;
    /* The prologue kernel triggers the GEMM early (PDL) only if a GEMM block needs more than half
     * an SM. Smaller blocks would land in pairs on the first SMs to fall free, and unbalance the
     * load. */
    bool exclusive = config->shared_bytes > gpu->half_sm_shared_bytes;
    mr_rows_arguments rows = {a->prologue,
                              gpu->scratch[MR_SCRATCH_INPUT].memory,
                              gpu->scratch[MR_SCRATCH_INPUT_SCALES].memory,
                              a->n_tokens * config->row_pieces,
                              operands->copy,
                              .early_pdl = exclusive && operands->in_step};
    a->prologue.x = rows.output;
    a->prologue.scales = rows.output_scales;
    return mr_rows_launch(gpu, config->prologue, config->kind == MR_GEMM_BLAS_NVFP4, &rows, err);
}

mr_status mr_gemm_run(mr_gpu *gpu, const mr_gemm_config *config, const mr_gemm *gemm,
                      const mr_gemm_operands *operands, mr_error *err)
{
    const mr_gemm_shape *shape = &gemm->plan->shape;
    mr_gemm_arguments a;
    MR_TRY(mr_gemm_begin(&a, gpu, config, gemm, operands, err));
    if (config->kernel) {
        mr_grid grid = grid_of(gpu, config, shape, a.n_tokens);
        a.prefetch = prefetch_for_next(gpu, config, operands->next, grid);
        MR_TRY(mr_uses_wgmma(config) ? mr_tma_launch(gpu, config, gemm, &a, err)
                                     : mr_launch(gpu, config->kernel, grid, &a, err));
    } else {
        MR_TRY(run_blas(gpu, config, shape, &a, err));
    }
    if (!config->epilogue) return MR_OK;
    return mr_launch(gpu, config->epilogue, mr_epilogue_grid(shape, a.n_tokens), &a, err);
}

void mr_gemm_release(mr_gpu *gpu, mr_gemm *gemm)
{
    mr_matrix_release(gpu, gemm->matrix);
    mr_gpu_release(&gpu->device, (void *)gemm->prologue.norm_weight);
    mr_gpu_release(&gpu->device, (void *)gemm->bias);
}
