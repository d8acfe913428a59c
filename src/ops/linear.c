/* Describes a linear operator from its public options. */
#include "ops/ops.h"

static mr_status describe_parts(mr_operator *self, const mr_linear_options *options, mr_error *err)
{
    mr_op *op = &self->op;
    const mr_matrix *const *parts = options->parts;
    if (!parts[0]) return mr_fail(err, MR_ERR_ARGUMENT, "a linear needs a matrix in parts[0]");
    op->src[0].width = parts[0]->weight.columns;
    for (size_t i = 0; i < MR_COUNT(options->parts) && parts[i]; i++) {
        const mr_weight *weight = &parts[i]->weight;
        if (weight->columns != op->src[0].width)
            return mr_fail(err, MR_ERR_ARGUMENT, "%s has %d columns, but %s has %d", weight->name,
                           weight->columns, parts[0]->weight.name, op->src[0].width);
        op->linear.parts[op->linear.n_parts++] = weight;
        op->dst.width += weight->rows;
    }
    return MR_OK;
}

/* Parts without a bias get zeros, if any has one. */
static mr_status join_biases(mr_operator *self, const mr_matrix *const *parts, mr_error *err)
{
    float *bias = NULL;
    for (int32_t i = 0, row = 0; i < self->op.linear.n_parts; row += parts[i++]->weight.rows) {
        if (!parts[i]->bias) continue;
        if (!bias) bias = mr_arena_alloc(&self->arena, self->op.dst.width, sizeof *bias);
        if (!bias) return mr_fail_memory(err);
        memcpy(bias + row, parts[i]->bias, parts[i]->weight.rows * sizeof *bias);
    }
    self->op.linear.bias = bias;
    return MR_OK;
}

static bool same_format(const mr_input_format *a, const mr_input_format *b)
{
    return a->scheme == b->scheme && a->scale == b->scale && a->bound == b->bound &&
           a->power_of_two == b->power_of_two;
}

static mr_status check_prequantized(const mr_linear_op *linear, const mr_linear_options *options,
                                    mr_error *err)
{
    const mr_weight *first = linear->parts[0];
    if (options->norm.weight || options->f32_input || options->activations == MR_ACTIVATIONS_16BIT)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "a prequantized input cannot also be normed, f32 or in 16 bits");
    if (mr_scheme_quantizer(first->input.scheme) == MR_QUANTIZER_NONE)
        return mr_fail(err, MR_ERR_ARGUMENT, "%s takes neither FP8 nor NVFP4 inputs", first->name);
    for (int32_t i = 1; i < linear->n_parts; i++)
        if (!same_format(&linear->parts[i]->input, &first->input))
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "%s and %s quantise their inputs differently, so cannot share them",
                           first->name, linear->parts[i]->name);
    return MR_OK;
}

static mr_status describe_input(mr_operator *self, const mr_linear_options *options, mr_error *err)
{
    mr_linear_op *linear = &self->op.linear;
    if ((unsigned)options->activations > MR_ACTIVATIONS_CHECKPOINT)
        return mr_fail(err, MR_ERR_ARGUMENT, "there is no activations mode %d",
                       options->activations);
    linear->prequantized = options->prequantized;
    if (linear->prequantized) return check_prequantized(linear, options, err);
    if (options->f32_input) self->op.src[0].type = MR_F32;
    for (int32_t i = 0; i < linear->n_parts; i++)
        linear->quantize_input |= mr_input_is_quantized(
            &linear->parts[i]->input, options->activations, self->context->device->has_fp8);
    return mr_describe_norm(&linear->norm, self, &options->norm, self->op.src[0].width, err);
}

static mr_status describe_output(mr_op *op, const mr_linear_options *options, mr_error *err)
{
    mr_linear_op *linear = &op->linear;
    if (options->f32_output || options->accumulate) op->dst.type = MR_F32;
    linear->epilogue = options->accumulate ? MR_EPILOGUE_ADD : MR_EPILOGUE_STORE;
    if (options->gating == MR_GATING_NONE) return MR_OK;
    if (options->accumulate || linear->n_parts != 2 ||
        linear->parts[0]->rows != linear->parts[1]->rows)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "a gated linear takes two parts with as many rows, and cannot accumulate");
    linear->epilogue = MR_EPILOGUE_GLU;
    op->dst.width /= 2;
    return mr_describe_gate(&linear->glu, options->gating, err);
}

static mr_status describe(mr_operator *self, const void *given, mr_error *err)
{
    mr_linear_options options;
    int32_t tokens;
    MR_TRY(mr_read_options(&options, sizeof options, given, err));
    MR_TRY(mr_read_count(&tokens, options.max_tokens, 1, "max_tokens", err));
    self->limits = (mr_limits){tokens, tokens, tokens, tokens};
    self->op = (mr_op){.kind = MR_OP_LINEAR, .name = "linear", .linear = {.n_parts = 0}};
    MR_TRY(mr_describe_types(self, options.dtype, err));
    MR_TRY(describe_parts(self, &options, err));
    MR_TRY(join_biases(self, options.parts, err));
    MR_TRY(describe_input(self, &options, err));
    return describe_output(&self->op, &options, err);
}

mr_status mr_linear_prepare(mr_operator **out, mr_context *context,
                            const mr_linear_options *options, mr_error *err)
{
    return mr_operator_prepare(out, context, describe, options, err);
}
