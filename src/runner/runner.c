/* Runs steps: operator by operator, or for decode steps and rounds by replaying CUDA graphs. */
#include "runner/state.h"

/* ---- Graphs ---------------------------------------------------------------------------------- */

static mr_status find_graph(mr_graph **out, mr_runner *runner, const mr_step *step, int32_t passes,
                            mr_error *err)
{
    mr_graph_key key = step->key;
    key.passes = passes;
    mr_keyed_graph *entry = runner->graphs, *end = entry + runner->n_graphs;
    while (entry < end && !mr_same_bytes(&entry->key, &key, sizeof key)) entry++;
    if (entry == end) {
        MR_TRY(
            mr_runner_capture(&entry->graph, runner, step, (mr_selection){.passes = passes}, err));
        entry->key = key;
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
        MR_TRY(find_graph(&graph, runner, &step, step.key.passes, err));
    }
    return MR_OK;
}

/* ---- The forward pass ------------------------------------------------------------------------ */

static mr_status queue_passes(mr_runner *runner, int32_t passes, mr_error *err)
{
    const mr_step *step = runner->packer.step;
    if (!step->key.bucket)
        return mr_runner_run(runner, step, (mr_selection){.passes = passes}, err);
    mr_graph *graph;
    MR_TRY(find_graph(&graph, runner, step, passes, err));
    return runner->backend->replay(runner->device, graph, err);
}

static mr_status send_step(mr_runner *runner, mr_error *err)
{
    const mr_step *step = runner->packer.step;
    MR_TRY(runner->backend->copy_in(runner->device, runner->step, step, mr_step_bytes(step), err));
    if (!runner->packer.unsettled) return MR_OK;
    mr_step_positions all = mr_step_unsettled(step, runner->step);
    return runner->backend->advance_positions(runner->device, runner->sampler, all.positions,
                                              all.slots, all.count, runner->slot_accepted, err);
}

/* Gives the other ranks of the stage some of what rank 0 has sampled. */
static mr_status share(mr_runner *runner, void *words, int32_t count, mr_error *err)
{
    if (runner->program->place.n_ranks <= 1) return MR_OK;
    return runner->backend->broadcast(runner->device, words, count * sizeof(int32_t), err);
}

/* Drafting is a graph of its own, so that the host can prepare to sample the drafts' rows while the
 * device verifies them. */
static mr_status queue_drafts(mr_runner *runner, mr_error *err)
{
    if (runner->stage != MR_STAGE_PACKED) return MR_OK;
    runner->stage = MR_STAGE_QUEUED; /* after a failure, nothing more may run */
    MR_TRY(send_step(runner, err));
    if (runner->packer.drafts) {
        mr_round round = mr_runner_batch(runner, runner->packer.step).round;
        int32_t count = runner->packer.n_logits / round.n_tokens * MR_MAX_DRAFTS;
        MR_TRY(queue_passes(runner, MR_DRAFT_PASSES, err));
        MR_TRY(share(runner, round.drafts, count, err));
        MR_TRY(runner->backend->post_drafts(runner->device, runner->sampler, round.drafts, count,
                                            err));
    }
    runner->stage = MR_STAGE_DRAFTED;
    return MR_OK;
}

/* Queues whatever of the packed step is not queued yet. */
static mr_status queue_step(mr_runner *runner, mr_error *err)
{
    MR_TRY(queue_drafts(runner, err));
    if (runner->stage == MR_STAGE_QUEUED) return MR_OK;
    runner->stage = MR_STAGE_QUEUED;
    return queue_passes(runner, runner->packer.step->key.passes, err);
}

static mr_status pack(mr_runner *runner, const mr_step_sequence *sequences, int32_t n_sequences,
                      int32_t n_drafts, mr_error *err)
{
    MR_TRY(queue_step(runner, err));
    return mr_packer_pack(&runner->packer, sequences, n_sequences, n_drafts, runner->cache, err);
}

mr_status mr_runner_send(mr_runner *runner, const mr_step_sequence *sequences, int32_t n_sequences,
                         mr_error *err)
{
    MR_TRY(pack(runner, sequences, n_sequences, 0, err));
    return send_step(runner, err);
}

mr_status mr_runner_forward_round(mr_runner *runner, const mr_step_sequence *sequences,
                                  int32_t n_sequences, int32_t n_drafts, mr_error *err)
{
    MR_TRY(pack(runner, sequences, n_sequences, n_drafts, err));
    runner->stage = MR_STAGE_PACKED;
    bool defers = !runner->device->is_gpu && mr_is_last_stage(&runner->program->place);
    return defers ? MR_OK : queue_step(runner, err);
}

mr_status mr_runner_forward(mr_runner *runner, const mr_step_sequence *sequences,
                            int32_t n_sequences, mr_error *err)
{
    return mr_runner_forward_round(runner, sequences, n_sequences, 0, err);
}

mr_status mr_runner_read_drafts(int32_t *drafts, mr_runner *runner, mr_error *err)
{
    if (!runner->packer.drafts || runner->packer.n_logits == 0)
        return mr_fail(err, MR_ERR_ARGUMENT, "the last step made no drafts");
    MR_TRY(queue_drafts(runner, err));
    return runner->backend->collect_drafts(drafts, runner->device, runner->sampler, err);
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
    MR_TRY(check_index(sample->n_revisions, 0, MR_MAX_DRAFTS + 1, "the number of revisions", err));
    for (int32_t i = 0; i < sample->n_revisions; i++)
        MR_TRY(check_index(sample->revisions[i].token, 0, vocabulary, "a revised token", err));
    return MR_OK;
}

mr_status mr_runner_sample(mr_runner *runner, const mr_sample *samples, int32_t n_samples,
                           mr_error *err)
{
    if (runner->uncollected)
        return mr_fail(err, MR_ERR_ARGUMENT, "the last samples have not been collected");
    MR_TRY(check_index(n_samples, 0, runner->limits.logit_rows + 1, "the number of samples", err));
    for (int32_t i = 0; i < n_samples; i++) MR_TRY(check_sample(runner, &samples[i], err));
    MR_TRY(queue_step(runner, err));
    const mr_step *step = runner->packer.step;
    bool is_round = step->key.n_drafts > 0 && runner->packer.n_logits > 0;
    mr_round round = mr_runner_batch(runner, step).round;
    if (mr_is_sampler(&runner->program->place)) {
        MR_TRY(runner->backend->sample(runner->device, runner->sampler, logits_on_device(runner),
                                       runner->slots, samples, n_samples, is_round ? &round : NULL,
                                       err));
        runner->uncollected = true;
    }
    MR_TRY(share(runner, runner->slots, runner->limits.sequences, err));
    if (!is_round) return MR_OK;
    MR_TRY(share(runner, round.slot_accepted, runner->limits.sequences, err));
    MR_TRY(share(runner, round.accepted, step->n_sequences, err));
    return mr_runner_run(runner, step, (mr_selection){.passes = 1 << MR_PASS_DRAFT_STORE}, err);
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
    MR_TRY(queue_step(runner, err));
    if (n_rows == 0) return runner->backend->wait(runner->device, err);
    size_t width = runner->program->vocabulary;
    return runner->backend->copy_out(runner->device, logits,
                                     logits_on_device(runner) + first_row * width,
                                     n_rows * width * sizeof *logits, err);
}
