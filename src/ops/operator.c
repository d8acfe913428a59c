/* What all operators share: their life, the pieces of a description, and checking a run. */
#include "ops/ops.h"

/* ---- Preparing ------------------------------------------------------------------------------- */

mr_status mr_describe_types(mr_operator *self, mr_dtype dtype, mr_error *err)
{
    mr_float_type type;
    MR_TRY(mr_dtype_type(&type, dtype, err));
    if (type == MR_E4M3 || (type == MR_F32 && self->context->device->is_gpu))
        return mr_fail(err, MR_ERR_UNSUPPORTED, "%s does not compute in %s; use bf16 or f16",
                       self->context->device->name, mr_float_name(type));
    self->op.activation_type = self->op.src[0].type = self->op.dst.type = type;
    return MR_OK;
}

mr_status mr_describe_floats(const float **out, mr_operator *self, const float *values,
                             int32_t count, mr_error *err)
{
    *out = mr_arena_copy(&self->arena, values, count * sizeof *values);
    return *out ? MR_OK : mr_fail_memory(err);
}

mr_status mr_describe_norm(mr_rmsnorm *out, mr_operator *self, const mr_rms_norm *norm,
                           int32_t width, mr_error *err)
{
    if (!norm->weight) return MR_OK;
    if (!isfinite(norm->epsilon) || norm->epsilon < 0)
        return mr_fail(err, MR_ERR_ARGUMENT, "a norm's epsilon cannot be %g", norm->epsilon);
    out->epsilon = norm->epsilon;
    return mr_describe_floats(&out->weight, self, norm->weight, width, err);
}

mr_status mr_describe_gate(mr_glu *out, mr_gating gating, mr_error *err)
{
    if ((unsigned)gating > MR_GATING_GELU_TANH)
        return mr_fail(err, MR_ERR_ARGUMENT, "there is no gating %d", gating);
    *out = gating == MR_GATING_GELU_TANH ? MR_GLU_GELU_TANH : MR_GLU_SILU;
    return MR_OK;
}

mr_status mr_operator_prepare(mr_operator **out, mr_context *context, mr_describe *describe,
                              const void *options, mr_error *err)
{
    *out = NULL;
    MR_TRY(mr_context_check(context, err));
    mr_operator *self = mr_alloc(1, sizeof *self);
    if (!self) return mr_fail_memory(err);
    self->context = context;

    mr_device *device = context->device;
    mr_status status = describe(self, options, err);
    if (status == MR_OK) {
        context->preparing = true;
        status = device->backend->prepare(&self->prepared, device, &self->op, &self->limits, err);
    }
    if (status == MR_OK)
        *out = self;
    else
        mr_operator_free(self);
    return status;
}

void mr_operator_free(mr_operator *op)
{
    if (!op) return;
    mr_device *device = op->context->device;
    /* An upload may still be reading its arrays, and a kernel its weights. */
    mr_context_finish_preparing(op->context, NULL);
    device->backend->wait(device, NULL);
    if (op->prepared) device->backend->free_prepared(device, op->prepared);
    mr_arena_release(&op->arena);
    mr_free(op);
}

/* ---- Running --------------------------------------------------------------------------------- */

static bool writes_cache(const mr_op *op)
{
    return op->kind == MR_OP_ATTENTION && !op->attention.reads_only;
}

static bool has_scales(const mr_input_format *format)
{
    return format->scheme != MR_INPUT_16BIT && format->scheme != MR_INPUT_E4M3_STATIC;
}

static mr_status read_operands(mr_operands *operands, const mr_op *op,
                               const mr_operator_arguments *given, mr_error *err)
{
    bool attention = op->kind == MR_OP_ATTENTION, rows = op->kind == MR_OP_ROWS;
    bool write_only = attention && !op->attention.n_heads;
    const struct {
        const char *name;
        const void *pointer;
        bool needed;
    } arrays[] = {
        {"input", given->input, !write_only},
        {"output", given->output, !write_only},
        {"input_scales", given->input_scales,
         op->kind == MR_OP_LINEAR && op->linear.prequantized &&
             has_scales(&op->linear.parts[0]->input)},
        {"output_scales", given->output_scales, rows && has_scales(&op->rows.quantizer)},
        {"up", given->up, rows && op->rows.gated},
        {"keys", given->keys, write_only},
        {"values", given->values, write_only},
        {"cache", given->cache, attention},
    };
    for (size_t i = 0; i < MR_COUNT(arrays); i++)
        if (arrays[i].needed && (!arrays[i].pointer || (uintptr_t)arrays[i].pointer % 16))
            return mr_fail(err, MR_ERR_ARGUMENT, "`%s` %s", arrays[i].name,
                           arrays[i].pointer ? "is not aligned to 16 bytes" : "is missing");

    *operands = (mr_operands){.src = {given->input, given->up},
                              .dst = given->output,
                              .cache = given->cache,
                              .src_scales = given->input_scales,
                              .dst_scales = given->output_scales};
    if (write_only) operands->src[0] = operands->src[1] = given->keys;
    if (write_only) operands->src[2] = given->values;
    for (int i = 1; writes_cache(op) && !write_only && i < MR_MAX_SRC; i++)
        operands->src[i] =
            (const char *)given->input + op->src[i].column * mr_float_size(op->src[0].type);
    return MR_OK;
}

static mr_status check_plan(const mr_operator *self, const mr_plan *plan, mr_error *err)
{
    int32_t block_size = self->op.attention.cache.block_size;
    if (!plan || plan->context != self->context || !plan->batch.n_tokens)
        return mr_fail(err, MR_ERR_ARGUMENT, "it needs a plan of its own context, with a step set");
    if (plan->block_size != block_size)
        return mr_fail(err, MR_ERR_ARGUMENT, "its pages hold %d tokens, but the plan's hold %d",
                       block_size, plan->block_size);
    if (plan->batch.n_sequences > self->limits.sequences)
        return mr_fail(err, MR_ERR_ARGUMENT, "it got %d sequences, but max_sequences is %d",
                       plan->batch.n_sequences, self->limits.sequences);
    if (plan->longest > self->limits.context)
        return mr_fail(err, MR_ERR_TOO_LONG, "a sequence has %d tokens, but max_context is %d",
                       plan->longest, self->limits.context);
    if (writes_cache(&self->op) && plan->conflict >= 0)
        return mr_fail(err, MR_ERR_ARGUMENT, "two tokens would be written to slot %d of page %d",
                       (int)(plan->conflict % block_size), (int)(plan->conflict / block_size));
    return MR_OK;
}

static mr_status read_batch(mr_batch *batch, const mr_operator *self,
                            const mr_operator_arguments *given, mr_error *err)
{
    if (self->op.kind == MR_OP_ATTENTION) {
        MR_TRY(check_plan(self, given->plan, err));
        *batch = given->plan->batch;
    } else {
        *batch = (mr_batch){.n_tokens = given->n_tokens};
    }
    if (batch->n_tokens >= 1 && batch->n_tokens <= self->limits.tokens) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT, "it got %d tokens, but was prepared for 1 to %d",
                   batch->n_tokens, self->limits.tokens);
}

mr_status mr_operator_run(mr_operator *op, const mr_operator_arguments *arguments, mr_error *err)
{
    mr_operator_arguments given;
    mr_operands operands;
    mr_batch batch;
    mr_status status = mr_read_options(&given, sizeof given, arguments, err);
    if (status == MR_OK) status = read_batch(&batch, op, &given, err);
    if (status == MR_OK) status = read_operands(&operands, &op->op, &given, err);
    if (status != MR_OK) {
        mr_error_prefix(err, "%s", op->op.name);
        return status;
    }
    mr_device *device = op->context->device;
    MR_TRY(mr_context_finish_preparing(op->context, err));
    return device->backend->run(device, op->prepared, &operands, &batch, err);
}
