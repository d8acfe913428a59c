/* Describes the stand-alone norms, gates and quantisers from their public options. */
#include "ops/ops.h"

static const mr_input_scheme SCHEMES[] = {
    [MR_QUANTIZER_NONE] = MR_INPUT_16BIT,
    [MR_QUANTIZER_FP8_STATIC] = MR_INPUT_E4M3_STATIC,
    [MR_QUANTIZER_FP8_TOKEN] = MR_INPUT_E4M3_TOKEN,
    [MR_QUANTIZER_FP8_GROUP] = MR_INPUT_E4M3_GROUP,
    [MR_QUANTIZER_NVFP4] = MR_INPUT_NVFP4,
};

mr_quantizer mr_scheme_quantizer(mr_input_scheme scheme)
{
    for (size_t i = 0; i < MR_COUNT(SCHEMES); i++)
        if (SCHEMES[i] == scheme) return (mr_quantizer)i;
    return MR_QUANTIZER_NONE;
}

size_t mr_quantizer_scale_bytes(mr_quantizer quantizer, int32_t n_tokens, int32_t columns)
{
    if ((unsigned)quantizer >= MR_COUNT(SCHEMES) || n_tokens < 1 || columns < 1) return 0;
    return mr_row_scale_bytes(SCHEMES[quantizer], n_tokens, columns);
}

static mr_status take_consumers_format(mr_input_format *format, const mr_rows_options *options,
                                       mr_error *err)
{
    const mr_weight *weight = &options->consumer->weight;
    if (options->quantizer || options->scale != 0)
        return mr_fail(err, MR_ERR_ARGUMENT, "give a consumer or a quantizer, not both");
    if (mr_scheme_quantizer(weight->input.scheme) == MR_QUANTIZER_NONE)
        return mr_fail(err, MR_ERR_ARGUMENT, "%s takes neither FP8 nor NVFP4 inputs", weight->name);
    if (weight->columns != options->columns)
        return mr_fail(err, MR_ERR_ARGUMENT, "%s has %d columns, but the rows have %d",
                       weight->name, weight->columns, options->columns);
    *format = weight->input;
    return MR_OK;
}

static mr_status describe_quantizer(mr_input_format *format, const mr_rows_options *options,
                                    mr_error *err)
{
    if ((unsigned)options->quantizer >= MR_COUNT(SCHEMES))
        return mr_fail(err, MR_ERR_ARGUMENT, "there is no quantizer %d", options->quantizer);
    if (!isfinite(options->scale) || options->scale < 0)
        return mr_fail(err, MR_ERR_ARGUMENT, "a quantizer's scale cannot be %g", options->scale);
    *format = (mr_input_format){.scheme = SCHEMES[options->quantizer],
                                .scale = options->scale > 0 ? options->scale : 1};
    if (options->consumer) MR_TRY(take_consumers_format(format, options, err));
    if (format->scheme == MR_INPUT_NVFP4 && options->columns % MR_NVFP4_BLOCK)
        return mr_fail(err, MR_ERR_ARGUMENT, "NVFP4 needs a multiple of %d columns, not %d",
                       MR_NVFP4_BLOCK, options->columns);
    return MR_OK;
}

static mr_status describe(mr_operator *self, const void *given, mr_error *err)
{
    mr_rows_options options;
    mr_op *op = &self->op;
    int32_t tokens;
    MR_TRY(mr_read_options(&options, sizeof options, given, err));
    MR_TRY(mr_read_count(&tokens, options.max_tokens, 1, "max_tokens", err));
    self->limits = (mr_limits){tokens, tokens, tokens, tokens};
    *op = (mr_op){.kind = MR_OP_ROWS, .name = "rows", .rows = {.gated = options.gating}};
    MR_TRY(mr_describe_types(self, options.dtype, err));
    if (options.f32_input) op->src[0].type = MR_F32;

    MR_TRY(mr_read_count(&op->dst.width, options.columns, 0, "columns", err));
    MR_TRY(mr_read_count(&op->src[0].width, options.input_stride, options.columns, "input_stride",
                         err));
    if (op->src[0].width < options.columns)
        return mr_fail(err, MR_ERR_ARGUMENT, "input_stride is %d, less than the %d columns",
                       op->src[0].width, options.columns);
    if (options.gating && options.norm.weight)
        return mr_fail(err, MR_ERR_ARGUMENT, "rows take a norm or a gate, not both");
    MR_TRY(mr_describe_gate(&op->rows.glu, options.gating, err));
    MR_TRY(mr_describe_norm(&op->rows.norm, self, &options.norm, options.columns, err));
    return describe_quantizer(&op->rows.quantizer, &options, err);
}

mr_status mr_rows_prepare(mr_operator **out, mr_context *context, const mr_rows_options *options,
                          mr_error *err)
{
    return mr_operator_prepare(out, context, describe, options, err);
}
