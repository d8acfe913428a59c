/* Steps on several ranks. Every rank packs and runs each step for itself, from the same sequences.
 *
 * With one stage, the engine runs a step ahead as it does on one device. With several, tokens and
 * drafts return to the first stage through the host. A broadcast on the devices would make that
 * stage wait for one batch when it could be working on another. */
#include "parallel/executor/calls.h"

/* A group that has failed seems to have grown, so that the next step gives the true cause. */
int32_t mr_ranks_grow_cache(mr_executor *executor, int32_t pool, int32_t wanted)
{
    mr_group_executor *self = (mr_group_executor *)executor;
    int32_t call[] = {pool, wanted}, least = executor->sizes.n_pages[pool], n_pages;
    if (mr_call_ranks(self, self->all, MR_CALL_GROW, call, sizeof call, NULL)) return least;
    for (int32_t rank = 0; rank < self->all.end; rank++) {
        if (mr_await_reply(&n_pages, sizeof n_pages, self, rank, MR_CALL_GROW, NULL)) break;
        if (self->sizes[rank].page_bytes[pool]) least = MR_MIN(least, MR_MAX(n_pages, 0));
    }
    return least;
}

/* `least` is below 0 where a token may be a failure. */
static mr_status check_token(mr_group_executor *self, int32_t token, int32_t least, mr_error *err)
{
    if (token >= least && token < self->base.program->vocabulary) return MR_OK;
    mr_error why;
    mr_error_set(&why, MR_ERR_FORMAT, "it gave the token %d, which the model does not have", token);
    return mr_group_fail(self->group, self->last_stage.first, &why, err);
}

static mr_status fetch_drafts(mr_group_executor *self, mr_error *err)
{
    size_t count = (size_t)self->n_sequences * MR_MAX_DRAFTS;
    MR_TRY(mr_call_ranks(self, self->last_stage, MR_CALL_READ_DRAFTS, NULL, 0, err));
    MR_TRY(mr_await_reply(self->drafts, count * sizeof *self->drafts, self, self->last_stage.first,
                          MR_CALL_READ_DRAFTS, err));
    for (size_t i = 0; i < count; i++) MR_TRY(check_token(self, self->drafts[i], 0, err));
    return MR_OK;
}

/* The drafter is in the last stage, so a round begins there. */
static mr_status draft_then_forward(mr_group_executor *self, mr_wire_step step, mr_error *err)
{
    MR_TRY(mr_call_with_step(self, self->last_stage, MR_CALL_FORWARD, step, err));
    MR_TRY(fetch_drafts(self, err));
    for (int32_t i = 0; i < step.n_sequences; i++) {
        mr_step_sequence *s = &self->sequences[i];
        *s = step.sequences[i];
        if (!s->params) continue;
        s->params = NULL;
        s->drafts = self->drafts + (size_t)i * MR_MAX_DRAFTS, s->n_drafts = step.n_drafts;
    }
    step.sequences = self->sequences;
    return mr_call_with_step(self, (mr_ranks){0, self->last_stage.first}, MR_CALL_FORWARD, step,
                             err);
}

mr_status mr_ranks_forward(mr_executor *executor, const mr_step_sequence *sequences,
                           int32_t n_sequences, int32_t n_drafts, mr_error *err)
{
    mr_group_executor *self = (mr_group_executor *)executor;
    mr_wire_step step = {sequences, n_sequences, n_drafts};
    self->n_sequences = n_sequences;
    for (int32_t i = 0; i < n_sequences && n_drafts && executor->n_stages > 1; i++)
        if (sequences[i].params) return draft_then_forward(self, step, err);
    return mr_call_with_step(self, self->all, MR_CALL_FORWARD, step, err);
}

mr_status mr_ranks_read_drafts(int32_t *drafts, mr_executor *executor, mr_error *err)
{
    mr_group_executor *self = (mr_group_executor *)executor;
    if (executor->n_stages == 1) MR_TRY(fetch_drafts(self, err));
    memcpy(drafts, self->drafts, sizeof *drafts * MR_MAX_DRAFTS * self->n_sequences);
    return MR_OK;
}

static mr_status send_samples(mr_group_executor *self, mr_ranks ranks, const mr_sample *samples,
                              int32_t n_samples, mr_error *err)
{
    mr_buffer_truncate(&self->call, 0);
    mr_wire_write_samples(&self->call, samples, n_samples, self->base.program->vocabulary);
    if (self->call.failed) return mr_fail_memory(err);
    return mr_call_ranks(self, ranks, MR_CALL_SAMPLE, self->call.data, self->call.length, err);
}

static mr_ranks sampler(const mr_group_executor *self)
{
    return (mr_ranks){self->last_stage.first, self->last_stage.first + 1};
}

/* A runner samples only one step at a time, so in a pipeline it is asked for the results at once.
 * They wait in the group until they are collected. */
mr_status mr_ranks_sample(mr_executor *executor, const mr_sample *samples, int32_t n_samples,
                          mr_error *err)
{
    mr_group_executor *self = (mr_group_executor *)executor;
    MR_TRY(send_samples(self, sampler(self), samples, n_samples, err));
    MR_TRY(send_samples(self, (mr_ranks){sampler(self).end, self->all.end}, samples, 0, err));
    self->n_samples[self->n_uncollected++] = n_samples;
    if (executor->n_stages == 1) return MR_OK;
    return mr_call_ranks(self, sampler(self), MR_CALL_COLLECT, NULL, 0, err);
}

mr_status mr_ranks_collect(mr_sample_result *results, mr_executor *executor, mr_error *err)
{
    mr_group_executor *self = (mr_group_executor *)executor;
    int32_t count = self->n_samples[0];
    memmove(self->n_samples, self->n_samples + 1, --self->n_uncollected * sizeof count);
    if (executor->n_stages == 1)
        MR_TRY(mr_call_ranks(self, sampler(self), MR_CALL_COLLECT, NULL, 0, err));
    MR_TRY(mr_await_reply(results, count * sizeof *results, self, sampler(self).first,
                          MR_CALL_COLLECT, err));
    for (int32_t i = 0; i < count; i++)
        MR_TRY(check_token(self, results[i].token, MR_SAMPLE_NO_CANDIDATE, err));
    return MR_OK;
}

mr_status mr_ranks_read_logits(float *logits, mr_executor *executor, int32_t first_row,
                               int32_t n_rows, mr_error *err)
{
    mr_group_executor *self = (mr_group_executor *)executor;
    size_t width = executor->program->vocabulary, row_bytes = width * sizeof *logits;
    int32_t most = (int32_t)MR_MAX(MR_MAX_MESSAGE_BYTES / row_bytes, 1);
    for (int32_t row = 0; row < n_rows; row += most) {
        int32_t call[] = {first_row + row, MR_MIN(n_rows - row, most)};
        MR_TRY(mr_call_ranks(self, self->last_stage, MR_CALL_READ_LOGITS, call, sizeof call, err));
        MR_TRY(mr_await_reply(logits + row * width, call[1] * row_bytes, self, sampler(self).first,
                              MR_CALL_READ_LOGITS, err));
    }
    return MR_OK;
}
