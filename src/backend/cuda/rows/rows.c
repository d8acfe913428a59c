#include "backend/cuda/rows/rows.h"

#include "backend/cuda/runtime/memory.h"

bool mr_prologue_is_identity(const mr_prologue *prologue)
{
    return prologue->type == prologue->activation_type && prologue->scheme == MR_INPUT_16BIT &&
           !prologue->gated && !prologue->norm && !prologue->permuted && !prologue->gathered;
}

bool mr_scheme_scales_tokens(mr_input_scheme scheme)
{
    return scheme != MR_INPUT_16BIT && scheme != MR_INPUT_E4M3_GROUP && scheme != MR_INPUT_NVFP4;
}

const char *mr_glu_define(bool gated, mr_glu glu)
{
    static const char *const NAMES[] = {
        [MR_GLU_SILU] = "SILU", [MR_GLU_GELU_TANH] = "GELU_TANH", [MR_GLU_CLAMPED] = "CLAMPED"};
    return gated ? NAMES[glu] : "NO_GATE";
}

void mr_prologue_define(mr_buffer *defines, const mr_prologue *prologue)
{
    static const char *const SCHEMES[] = {
        [MR_INPUT_16BIT] = "UNQUANTIZED",
        [MR_INPUT_E4M3_STATIC] = "E4M3_STATIC",
        [MR_INPUT_E4M3_TOKEN] = "E4M3_TOKEN",
        [MR_INPUT_E4M3_GROUP] = "E4M3_GROUP",
        [MR_INPUT_INT8_STATIC] = "INT8_STATIC",
        [MR_INPUT_INT8_TOKEN] = "INT8_TOKEN",
        [MR_INPUT_NVFP4] = "NVFP4",
    };
    bool dynamic =
        prologue->scheme == MR_INPUT_E4M3_TOKEN || prologue->scheme == MR_INPUT_E4M3_GROUP;
    mr_buffer_printf(
        defines, "INPUT_TYPE=%s INPUT_PITCH=%d NORM=%d INPUT_GLU=%s PERMUTED=%d ",
        mr_type_define(prologue->prequantized ? prologue->activation_type : prologue->type),
        prologue->pitch, prologue->norm, mr_glu_define(prologue->gated, prologue->glu),
        prologue->permuted);
    mr_buffer_printf(defines, "SCHEME=%s POWER_OF_TWO=%d PREQUANTIZED=%d ",
                     SCHEMES[prologue->scheme], dynamic && prologue->power_of_two,
                     prologue->prequantized);
}

mr_status mr_prologue_constants(mr_prologue_arguments *out, mr_gpu *gpu, const mr_rmsnorm *norm,
                                const mr_input_format *quantizer, int32_t columns,
                                const int32_t *permutation, mr_error *err)
{
    *out = (mr_prologue_arguments){
        .epsilon = norm->epsilon,
        .scale = quantizer->scale,
        .bound = quantizer->scheme == MR_INPUT_E4M3_TOKEN ? quantizer->bound : 0,
        .zero = quantizer->scheme == MR_INPUT_INT8_STATIC ? (float)quantizer->zero : 0,
    };
    if (!norm->weight) return MR_OK;
    float *ordered = mr_alloc(columns, sizeof *ordered);
    if (!ordered) return mr_fail_memory(err);
    for (int32_t i = 0; i < columns; i++)
        ordered[i] = norm->weight[permutation ? permutation[i] : i];
    mr_status status =
        mr_gpu_constant(&out->norm_weight, gpu, ordered, columns * sizeof *ordered, err);
    mr_free(ordered);
    return status;
}

int mr_rows_define(mr_buffer *defines, const mr_prologue *prologue, mr_row_format output)
{
    /* Eight warps, as in the GEMV, so that a norm sums in the same order in both. Rows that would
     * give a thread over 32 values get more warps, and short ones without a norm fewer. */
    int warps = MR_MIN(MR_MAX(8, MR_DIVIDE_UP(prologue->columns, 32 * 32)), 32);
    if (!prologue->norm) warps = MR_MIN(warps, MR_DIVIDE_UP(prologue->columns, 32 * 8));
    mr_prologue_define(defines, prologue);
    bool codes = output.form == MR_ROW_CODES;
    mr_buffer_printf(defines, "TOKEN_SCALES=%d ACTIVATION=%s COLUMNS=%d WARPS=%d ",
                     output.form != MR_ROW_VALUES && mr_scheme_scales_tokens(prologue->scheme),
                     mr_type_define(prologue->activation_type), prologue->columns, warps);
    mr_buffer_printf(defines, "CODES=%d OUTPUT_TYPE=%s OUTPUT_PITCH=%d OUTPUT_SPAN=%d ", codes,
                     mr_type_define(codes ? MR_F32 : output.type), output.pitch, output.pair_span);
    return warps;
}

mr_status mr_rows_kernel(mr_kernel **out, mr_gpu *gpu, const mr_prologue *prologue,
                         mr_row_format output, mr_error *err)
{
    mr_buffer defines = {0};
    int warps = mr_rows_define(&defines, prologue, output);
    return mr_kernel_request(out, gpu, "rows", &defines, warps, 0, err);
}

mr_status mr_rows_launch(mr_gpu *gpu, const mr_kernel *kernel, bool nvfp4_codes,
                         const mr_rows_arguments *arguments, mr_error *err)
{
    /* Extra blocks, which zero the padding of NVFP4's scales; see pad_nvfp4_scales() in rows.cu. */
    enum { PADDING_BLOCKS = 16 };
    int padding = nvfp4_codes && arguments->n_tokens % 128 ? PADDING_BLOCKS : 0;
    return mr_launch(gpu, kernel, (mr_grid){arguments->n_tokens + padding, 1, 1}, arguments, err);
}

/* ---- The operator ---------------------------------------------------------------------------- */

typedef struct rows {
    mr_prepared base;
    mr_kernel *kernel;
    mr_input_scheme scheme;
    mr_prologue_arguments constants;
} rows;

static mr_status run(mr_gpu *gpu, mr_prepared *prepared, const mr_operands *operands,
                     const mr_batch *batch, mr_error *err)
{
    const rows *self = (const rows *)prepared;
    void *scales = self->scheme == MR_INPUT_E4M3_STATIC ? NULL : operands->dst_scales;
    mr_rows_arguments arguments = {self->constants, operands->dst, scales,
                                   .n_tokens = batch->n_tokens};
    arguments.prologue.x = operands->src[0];
    arguments.prologue.up = operands->src[1];
    return mr_rows_launch(gpu, self->kernel, self->scheme == MR_INPUT_NVFP4, &arguments, err);
}

static void release(mr_gpu *gpu, mr_prepared *prepared)
{
    mr_gpu_release(&gpu->device, (void *)((rows *)prepared)->constants.norm_weight);
}

mr_status mr_gpu_prepare_rows(mr_prepared **out, mr_gpu *gpu, const mr_op *op,
                              const mr_limits *limits, mr_error *err)
{
    (void)limits;
    const mr_input_format *quantizer = &op->rows.quantizer;
    rows *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    *self = (rows){{run, release}, .scheme = quantizer->scheme};
    *out = &self->base;

    mr_prologue prologue = {
        .columns = op->dst.width,
        .pitch = op->src[0].width,
        .type = op->src[0].type,
        .activation_type = op->activation_type,
        .scheme = quantizer->scheme,
        .glu = op->rows.glu,
        .gated = op->rows.gated,
        .norm = op->rows.norm.weight != NULL,
        .power_of_two = quantizer->power_of_two,
    };
    MR_TRY(mr_prologue_constants(&self->constants, gpu, &op->rows.norm, quantizer, prologue.columns,
                                 NULL, err));
    mr_row_format output = {prologue.scheme == MR_INPUT_16BIT ? MR_ROW_VALUES : MR_ROW_CODES,
                            op->dst.type, .pitch = prologue.columns};
    return mr_rows_kernel(&self->kernel, gpu, &prologue, output, err);
}
