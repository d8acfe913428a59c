/* Runs steps: operator by operator, or for decode steps by replaying a CUDA graph. */
#include "runner/state.h"

/* ---- Operators ------------------------------------------------------------------------------- */

bool mr_runner_selects(const mr_runner *runner, const mr_step *step, const char *name, int32_t op)
{
    int32_t pass = 0;
    while (op >= runner->program->passes[pass].end) pass++;
    return step->key.passes >> pass & 1 &&
           (!name || strcmp(runner->program->ops[op].name, name) == 0);
}

static bool skips_prefetch(const mr_op *op)
{
    return op->kind == MR_OP_LINEAR && op->linear.skips_prefetch;
}

/* The linear whose weights an operator may prefetch into L2; it may be in the next pass. */
static const mr_prepared *prefetch_target(const mr_runner *runner, const mr_step *step,
                                          const char *name, int32_t index)
{
    const mr_op *ops = runner->program->ops;
    if (skips_prefetch(&ops[index])) return NULL;
    for (int32_t i = index + 1; i < runner->program->n_ops; i++)
        if (ops[i].kind == MR_OP_LINEAR && !skips_prefetch(&ops[i]) &&
            mr_runner_selects(runner, step, name, i))
            return runner->prepared[i];
    return NULL;
}

mr_status mr_runner_run_op(mr_runner *runner, const mr_step *step, const char *name, int32_t index,
                           mr_error *err)
{
    const mr_op *op = &runner->program->ops[index];
    const mr_cache_layout *cache = mr_op_cache(op);
    mr_operands operands = {.dst = runner->values[op->dst.value],
                            .cache = cache ? runner->cache[cache->pool].region.base : NULL,
                            .next_linear = prefetch_target(runner, step, name, index)};
    for (const mr_view *src = op->src; src < op->src + MR_MAX_SRC && src->width; src++)
        operands.src[src - op->src] =
            (const char *)runner->values[src->value] + src->column * mr_float_size(src->type);
    mr_batch batch = mr_step_batch(step, runner->step);
    batch.slots = runner->slots;
    return runner->backend->run(runner->device, runner->prepared[index], &operands, &batch, err);
}

mr_status mr_runner_run(mr_runner *runner, const mr_step *step, const char *name, mr_error *err)
{
    for (int32_t op = 0; op < runner->program->n_ops; op++)
        if (mr_runner_selects(runner, step, name, op))
            MR_TRY(mr_runner_run_op(runner, step, name, op, err));
    return MR_OK;
}

mr_status mr_runner_capture(mr_graph **out, mr_runner *runner, const mr_step *step,
                            const char *name, mr_error *err)
{
    *out = NULL;
    MR_TRY(runner->backend->begin_capture(runner->device, err));
    mr_status status = mr_runner_run(runner, step, name, err);
    if (status == MR_OK) return runner->backend->end_capture(out, runner->device, err);

    mr_graph *partial = NULL;
    mr_error consequence;
    if (runner->backend->end_capture(&partial, runner->device, &consequence) == MR_OK)
        runner->backend->free_graph(runner->device, partial);
    return status;
}

static mr_status find_graph(mr_graph **out, mr_runner *runner, const mr_step *step, mr_error *err)
{
    mr_keyed_graph *entry = runner->graphs, *end = entry + runner->n_graphs;
    while (entry < end && !mr_same_bytes(&entry->key, &step->key, sizeof step->key)) entry++;
    if (entry == end) {
        MR_TRY(mr_runner_capture(&entry->graph, runner, step, NULL, err));
        entry->key = step->key;
        runner->n_graphs++;
    }
    *out = entry->graph;
    return MR_OK;
}

mr_status mr_runner_warm(mr_runner *runner, mr_error *err)
{
    for (int32_t n = 1; runner->packer.pads && mr_batch_bucket(&runner->limits, n) >= n; n++) {
        mr_step step = mr_decode_step(runner->program, mr_batch_bucket(&runner->limits, n));
        mr_graph *graph;
        MR_TRY(find_graph(&graph, runner, &step, err));
    }
    return MR_OK;
}

/* ---- The forward pass ------------------------------------------------------------------------ */

mr_status mr_runner_send_step(mr_runner *runner, mr_error *err)
{
    const mr_step *step = runner->packer.step;
    return runner->backend->copy_in(runner->device, runner->step, step, mr_step_bytes(step), err);
}

static mr_status queue_step(mr_runner *runner, mr_error *err)
{
    const mr_step *step = runner->packer.step;
    MR_TRY(mr_runner_send_step(runner, err));
    if (!step->key.bucket) return mr_runner_run(runner, step, NULL, err);
    mr_graph *graph;
    MR_TRY(find_graph(&graph, runner, step, err));
    return runner->backend->replay(runner->device, graph, err);
}

static mr_status run_deferred(mr_runner *runner, mr_error *err)
{
    if (!runner->deferred) return MR_OK;
    runner->deferred = false;
    return queue_step(runner, err);
}

mr_status mr_runner_pack(mr_runner *runner, const mr_step_sequence *sequences, int32_t n_sequences,
                         mr_error *err)
{
    MR_TRY(run_deferred(runner, err));
    return mr_packer_pack(&runner->packer, sequences, n_sequences, runner->cache, err);
}

mr_status mr_runner_forward(mr_runner *runner, const mr_step_sequence *sequences,
                            int32_t n_sequences, mr_error *err)
{
    MR_TRY(mr_runner_pack(runner, sequences, n_sequences, err));
    runner->deferred = !runner->device->is_gpu;
    return runner->deferred ? MR_OK : queue_step(runner, err);
}

/* ---- Results --------------------------------------------------------------------------------- */

static const float *logits_on_device(const mr_runner *runner)
{
    return runner->values[runner->program->passes[MR_PASS_HEAD].output];
}

static mr_status check_index(int32_t index, int32_t least, int32_t end, const char *what,
                             mr_error *err)
{
    if (index >= least && index < end) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT, "%s is %d, which is outside %d to %d", what, index, least,
                   end - 1);
}

static mr_status check_sample(const mr_runner *runner, const mr_sample *sample, mr_error *err)
{
    int32_t vocabulary = runner->program->vocabulary;
    MR_TRY(check_index(sample->row, 0, runner->packer.n_logits, "a sample's row of logits", err));
    MR_TRY(check_index(sample->slot, -1, runner->limits.sequences, "a sample's slot", err));
    MR_TRY(check_index(sample->forced, -1, vocabulary, "a forced token", err));
    MR_TRY(check_index(sample->n_top, 0, MR_MAX_TOP_LOGPROBS + 1, "the number of logprobs", err));
    for (int32_t i = 0; i < sample->n_adjustments; i++)
        MR_TRY(check_index(sample->adjustments[i].token, 0, vocabulary, "a biased token", err));
    return MR_OK;
}

mr_status mr_runner_sample(mr_runner *runner, const mr_sample *samples, int32_t n_samples,
                           mr_error *err)
{
    if (runner->uncollected)
        return mr_fail(err, MR_ERR_ARGUMENT, "the last samples have not been collected");
    MR_TRY(check_index(n_samples, 0, runner->limits.logit_rows + 1, "the number of samples", err));
    for (int32_t i = 0; i < n_samples; i++) MR_TRY(check_sample(runner, &samples[i], err));
    MR_TRY(run_deferred(runner, err));
    MR_TRY(runner->backend->sample(runner->device, runner->sampler, logits_on_device(runner),
                                   runner->slots, samples, n_samples, NULL, err));
    runner->uncollected = true;
    return MR_OK;
}

mr_status mr_runner_collect(mr_sample_result *results, mr_runner *runner, mr_error *err)
{
    if (!runner->uncollected)
        return mr_fail(err, MR_ERR_ARGUMENT, "there are no samples to collect");
    runner->uncollected = false;
    return runner->backend->collect(results, runner->device, runner->sampler, err);
}

mr_status mr_runner_read_logits(float *logits, mr_runner *runner, int32_t first_row, int32_t n_rows,
                                mr_error *err)
{
    if (first_row < 0 || n_rows < 0 || n_rows > runner->packer.n_logits - first_row)
        return mr_fail(err, MR_ERR_ARGUMENT, "cannot read %d rows from row %d of %d rows of logits",
                       n_rows, first_row, runner->packer.n_logits);
    MR_TRY(run_deferred(runner, err));
    if (n_rows == 0) return runner->backend->wait(runner->device, err);
    size_t width = runner->program->vocabulary;
    return runner->backend->copy_out(runner->device, logits,
                                     logits_on_device(runner) + first_row * width,
                                     n_rows * width * sizeof *logits, err);
}
