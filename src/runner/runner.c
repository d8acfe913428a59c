/* Runs steps: directly, or from a recording if they only decode. */
#include "base/error.h"
#include "runner/state.h"

/* ---- Operators ------------------------------------------------------------------------------- */

static const void *start_of(const mr_runner *runner, const mr_value *value)
{
    return (const char *)runner->buffers[value->buffer] +
           value->column * mr_float_size(value->type);
}

mr_operands mr_runner_operands(const mr_runner *runner, const mr_op *op)
{
    mr_operands operands = {.output = runner->buffers[op->output.buffer]};
    if (op->kind != MR_OP_EMBED) operands.input = start_of(runner, &op->input);
    if (op->second.width) operands.up = start_of(runner, &op->second);
    if (op->kind == MR_OP_ATTENTION) {
        const char *row = operands.input;
        operands.keys = row + op->attention.key_column * mr_float_size(op->input.type);
        operands.values = row + op->attention.value_column * mr_float_size(op->input.type);
        operands.cache = runner->cache[op->attention.group].region.base;
    }
    if (op->kind == MR_OP_DELTA) operands.cache = runner->cache[MR_STATE_POOL].region.base;
    return operands;
}

static bool takes_part(const mr_op *op, const mr_batch *batch, const char *name)
{
    return (!name || strcmp(op->name, name) == 0) && (batch->n_logit_rows || !mr_is_head(op));
}

static const mr_prepared *linear_after(const mr_runner *runner, int32_t index,
                                       const mr_batch *batch, const char *name)
{
    for (int32_t i = index + 1; i < runner->program->n_ops; i++) {
        const mr_op *op = &runner->program->ops[i];
        if (op->kind == MR_OP_LINEAR && takes_part(op, batch, name)) return runner->prepared[i];
    }
    return NULL;
}

mr_status mr_runner_run(mr_runner *runner, const mr_batch *counts, const char *name, mr_error *err)
{
    mr_batch batch = mr_step_batch(&runner->step, counts, runner->block);
    batch.slots = runner->slots;
    for (int32_t i = 0; i < runner->program->n_ops; i++) {
        const mr_op *op = &runner->program->ops[i];
        if (!takes_part(op, &batch, name)) continue;
        mr_operands operands = mr_runner_operands(runner, op);
        operands.next_linear = linear_after(runner, i, &batch, name);
        MR_TRY(runner->backend->run(runner->device, runner->prepared[i], &operands, &batch, err));
    }
    return MR_OK;
}

mr_status mr_runner_capture(mr_graph **out, mr_runner *runner, const mr_batch *counts,
                            const char *name, mr_error *err)
{
    *out = NULL;
    MR_TRY(runner->backend->begin_capture(runner->device, err));
    mr_status status = mr_runner_run(runner, counts, name, err);
    if (status == MR_OK) return runner->backend->end_capture(out, runner->device, err);

    mr_graph *partial = NULL;
    mr_error consequence;
    if (runner->backend->end_capture(&partial, runner->device, &consequence) == MR_OK)
        runner->backend->free_graph(runner->device, partial);
    return status;
}

static mr_status find_graph(mr_graph **out, mr_runner *runner, const mr_batch *counts,
                            mr_error *err)
{
    mr_graph **kept = counts->verifies_drafts ? runner->draft_graphs : runner->graphs;
    kept += counts->n_sequences;
    if (!*kept) MR_TRY(mr_runner_capture(kept, runner, counts, NULL, err));
    *out = *kept;
    return MR_OK;
}

mr_status mr_runner_warm(mr_runner *runner, mr_error *err)
{
    if (!runner->step.pads) return MR_OK;
    for (int32_t n = 1; mr_batch_bucket(&runner->limits, n) >= n; n++) {
        mr_batch counts = mr_decode_counts(mr_batch_bucket(&runner->limits, n));
        mr_graph *graph;
        MR_TRY(find_graph(&graph, runner, &counts, err));
    }
    return MR_OK;
}

/* ---- The forward pass ------------------------------------------------------------------------ */

mr_status mr_runner_send_step(mr_runner *runner, mr_error *err)
{
    const mr_step *step = &runner->step;
    return runner->backend->copy_in(runner->device, runner->block, step->block,
                                    step->n_words * sizeof *step->block, err);
}

static mr_status queue_step(mr_runner *runner, mr_error *err)
{
    const mr_batch *counts = &runner->step.counts;
    MR_TRY(mr_runner_send_step(runner, err));
    if (!runner->step.bucket) return mr_runner_run(runner, counts, NULL, err);
    mr_graph *graph;
    MR_TRY(find_graph(&graph, runner, counts, err));
    return runner->backend->replay(runner->device, graph, err);
}

static mr_status catch_up(mr_runner *runner, mr_error *err)
{
    if (!runner->put_off) return MR_OK;
    runner->put_off = false;
    return queue_step(runner, err);
}

mr_status mr_runner_pack(mr_runner *runner, const mr_step_sequence *sequences, int32_t n_sequences,
                         mr_error *err)
{
    MR_TRY(catch_up(runner, err));
    return mr_step_pack(&runner->step, sequences, n_sequences, runner->cache, err);
}

mr_status mr_runner_forward(mr_runner *runner, const mr_step_sequence *sequences,
                            int32_t n_sequences, mr_error *err)
{
    MR_TRY(mr_runner_pack(runner, sequences, n_sequences, err));
    runner->put_off = !runner->device->is_gpu;
    return runner->put_off ? MR_OK : queue_step(runner, err);
}

/* ---- Results --------------------------------------------------------------------------------- */

static const float *logits_on_device(const mr_runner *runner)
{
    return runner->buffers[runner->program->ops[runner->program->n_ops - 1].output.buffer];
}

static mr_status check_index(int32_t index, int32_t least, int32_t end, const char *what,
                             mr_error *err)
{
    if (index >= least && index < end) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT, "%s is %d, which is outside %d to %d", what, index, least,
                   end - 1);
}

static mr_status check_draw(const mr_runner *runner, const mr_sample *draw, mr_error *err)
{
    int32_t vocabulary = runner->program->vocabulary;
    MR_TRY(check_index(draw->row, 0, runner->step.n_logits, "a draw's row of logits", err));
    MR_TRY(check_index(draw->slot, -1, runner->limits.sequences, "a draw's slot", err));
    MR_TRY(check_index(draw->forced, -1, vocabulary, "a forced token", err));
    MR_TRY(check_index(draw->n_top, 0, MR_MAX_TOP_LOGPROBS + 1, "the number of logprobs", err));
    for (int32_t i = 0; i < draw->n_adjustments; i++)
        MR_TRY(check_index(draw->adjustments[i].token, 0, vocabulary, "a biased token", err));
    return MR_OK;
}

mr_status mr_runner_sample(mr_runner *runner, const mr_sample *samples, int32_t n_samples,
                           mr_error *err)
{
    if (runner->uncollected)
        return mr_fail(err, MR_ERR_ARGUMENT, "the last draws have not been collected");
    MR_TRY(check_index(n_samples, 0, runner->limits.logit_rows + 1, "the number of draws", err));
    for (int32_t i = 0; i < n_samples; i++) MR_TRY(check_draw(runner, &samples[i], err));
    MR_TRY(catch_up(runner, err));
    MR_TRY(runner->backend->sample(runner->device, runner->sampler, logits_on_device(runner),
                                   runner->slots, samples, n_samples, err));
    runner->uncollected = true;
    return MR_OK;
}

mr_status mr_runner_collect(mr_sample_result *drawn, mr_runner *runner, mr_error *err)
{
    if (!runner->uncollected) return mr_fail(err, MR_ERR_ARGUMENT, "there are no draws to collect");
    runner->uncollected = false;
    return runner->backend->collect(drawn, runner->device, runner->sampler, err);
}

mr_status mr_runner_read_logits(float *logits, mr_runner *runner, int32_t first_row, int32_t n_rows,
                                mr_error *err)
{
    if (first_row < 0 || n_rows < 0 || n_rows > runner->step.n_logits - first_row)
        return mr_fail(err, MR_ERR_ARGUMENT, "cannot read %d rows from row %d of %d rows of logits",
                       n_rows, first_row, runner->step.n_logits);
    MR_TRY(catch_up(runner, err));
    if (n_rows == 0) return runner->backend->wait(runner->device, err);
    size_t width = runner->program->vocabulary;
    return runner->backend->copy_out(runner->device, logits,
                                     logits_on_device(runner) + first_row * width,
                                     n_rows * width * sizeof *logits, err);
}
