/* The engine's side of a request: what to sample from each run, and how the results become the
 * reply and its events. */
#include "base/error.h"
#include "base/threads.h"
#include "engine/request/request.h"

static mr_status begin(mr_engine_job *job, mr_error *err)
{
    (void)err;
    if (mr_job_is_constrained(job)) mr_masks_post(&job->engine->masks, job, false);
    return MR_OK;
}

/* ---- Sampling -------------------------------------------------------------------------------- */

/* Whether the token at `position` is reported with its logprob. Prompt tokens are reported only
 * when the prompt is scored. */
static bool wants_logprobs(const mr_request *request, int32_t position)
{
    const mr_request_options *options = &request->options;
    return position < request->n_prompt || options->logprobs || options->top_logprobs > 0;
}

static mr_sample blank_sample(const mr_request *request, int32_t row, int32_t position)
{
    return (mr_sample){
        .row = row,
        .slot = -1,
        .forced = -1,
        .draft = -1,
        .top_p = 1,
        .logprobs = wants_logprobs(request, position),
        .n_top = MR_MIN(request->options.top_logprobs, request->job.engine->facts.vocabulary),
    };
}

/* The drafts whose rows can be sampled. They stop at the reply's end, where min_tokens stops
 * suppressing the end tokens, and where the token masks do. */
static int32_t count_usable_drafts(const mr_request *request, const mr_run *run)
{
    const mr_sequence *sequence = run->sequence;
    int32_t n_drafts = MR_MIN(run->n_drafts, sequence->goal - 1 - run->start);
    int32_t n_suppressed = request->adjustments.n_suppressed;
    if (n_suppressed > 0) n_drafts = MR_MIN(n_drafts, n_suppressed - 1);
    if (!mr_job_is_constrained(&request->job)) return n_drafts;
    return mr_row_masks_cover(&request->job.mask_task.rows, sequence->tokens + sequence->n_tokens,
                              n_drafts);
}

/* Samples the reply's next token from `row`, and one more after each draft. Verification needs no
 * rejection sampling: each row is sampled just as plain decoding would sample it, provided that the
 * drafts before it were right. */
static void sample_reply(mr_outputs *out, mr_request *request, const mr_run *run, int32_t row)
{
    const mr_engine_job *job = &request->job;
    const int32_t *drafts = job->sequence.tokens + job->sequence.n_tokens;
    int32_t n_drafts = count_usable_drafts(request, run);
    bool revises =
        mr_adjustments_revise(request->revisions, &request->adjustments, drafts, n_drafts);
    for (int32_t i = 0; i <= n_drafts; i++) {
        int32_t position = run->start + run->n_tokens + i;
        mr_sample *sample = &out->samples[out->n_samples++];
        *sample = blank_sample(request, row + i, position);
        sample->slot = job->sequence.slot;
        sample->temperature = job->sampling.temperature;
        sample->top_k = job->sampling.top_k;
        sample->top_p = job->sampling.top_p;
        sample->min_p = job->sampling.min_p;
        sample->noise = mr_sample_noise(job->sampling.seed, position);
        sample->adjustments = request->adjustments.entries;
        sample->n_adjustments = request->adjustments.count;
        sample->revisions = request->revisions;
        sample->n_revisions = revises ? i : 0;
        sample->mask = job->mask_task.rows.masks[i];
        if (i < n_drafts) sample->draft = drafts[i];
    }
}

/* Each row of logits predicts the token at the next position. Within the prompt that token is
 * known, so the sampler is forced to it and only reports its logprob. */
static void request_outputs(mr_outputs *out, mr_engine_job *job, const mr_run *run)
{
    mr_request *request = (mr_request *)job;
    for (int32_t i = 0; i < run->n_logits; i++) {
        int32_t position = mr_run_first_logit(run) + 1 + i, row = out->first_row + i;
        if (position < request->n_prompt) {
            out->samples[out->n_samples] = blank_sample(request, row, position);
            out->samples[out->n_samples++].forced = job->sequence.tokens[position];
        } else if (job->sequence.generates) {
            sample_reply(out, request, run, row);
        }
    }
}

/* ---- Accepting results ----------------------------------------------------------------------- */

static bool contains(mr_token_list list, int32_t token)
{
    for (int32_t i = 0; i < list.count; i++)
        if (list.tokens[i] == token) return true;
    return false;
}

/* A stop string counts only once the reply is longer than min_tokens. */
static bool may_stop(const mr_request *request)
{
    return request->job.n_generated > request->options.min_tokens;
}

/* Appends a token to the sequence, and leaves its text in request->reply. Sets job.finish if it is
 * an end token or completes a stop string. */
static mr_status append_token(mr_request *request, int32_t token, mr_error *err)
{
    const mr_request_options *options = &request->options;
    mr_engine_job *job = &request->job;
    mr_sequence *sequence = &job->sequence;
    int32_t length = sequence->n_tokens + 1 + MR_LOOKAHEAD;
    if (!mr_sequence_reserve(sequence, &job->engine->cache, length) ||
        !mr_adjustments_count_generated(&request->adjustments, token))
        return mr_fail_memory(err);
    sequence->tokens[sequence->n_tokens++] = token;
    job->n_generated++;

    mr_row_masks *rows = &job->mask_task.rows;
    const mr_matcher *matcher = rows->matchers[rows->n_tokens]; /* of the row that gave the token */
    const mr_model_facts *facts = &job->engine->facts;
    bool ends = contains((mr_token_list){facts->end_tokens, facts->n_end_tokens}, token);
    bool in_value = matcher && !mr_matcher_is_free(matcher);
    /* Nothing can follow the end of a constrained value, even with ignore_eos. */
    if ((ends && (!options->ignore_eos || in_value)) ||
        (!in_value && contains(request->stop_tokens, token))) {
        job->finish = MR_FINISH_STOP;
        return MR_OK;
    }
    if (matcher) rows->tokens[rows->n_tokens++] = token;
    if (options->ids_only) return MR_OK;
    request->reply.in_value = in_value;
    bool silent = ends && !options->keep_end_tokens;
    if (mr_reply_text_push(&request->reply, token, silent, may_stop(request)))
        job->finish = MR_FINISH_STOP;
    return request->reply.text.failed ? mr_fail_memory(err) : MR_OK;
}

static mr_event make_event(const mr_request *request, mr_event_kind kind, double now)
{
    double started_at = request->job.started_at > 0 ? request->job.started_at : now;
    return (mr_event){
        .size = sizeof(mr_event),
        .kind = kind,
        .text = request->reply.text.data ? request->reply.text.data : "",
        .length = request->reply.text.length,
        .cached_tokens = request->job.cached_tokens,
        .queue_seconds = started_at - request->submitted_at,
        .seconds = now - request->submitted_at,
    };
}

/* Takes the sampler's result for the token at `position`, and posts its event. */
static mr_status accept_result(mr_request *request, const mr_sample_result *result,
                               int32_t position, double now, mr_error *err)
{
    if (result->token == MR_SAMPLE_NOT_FINITE)
        return mr_fail(err, MR_ERR_NUMERIC, MR_NOT_FINITE_MESSAGE, position - 1);
    if (result->token < 0)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "logit_bias and the constraint allow no token at position %d", position);
    bool in_prompt = position < request->n_prompt;
    if (!in_prompt) MR_TRY(append_token(request, result->token, err));

    mr_event event = make_event(request, in_prompt ? MR_EVENT_PROMPT : MR_EVENT_TOKEN, now);
    event.token = result->token;
    if (wants_logprobs(request, position)) {
        event.logprob = result->logprob;
        event.rank = result->rank;
        event.top = result->top;
        event.n_top = MR_MIN(request->options.top_logprobs, request->job.engine->facts.vocabulary);
    }
    if (!mr_event_queue_post(&request->event_queue, &event)) return mr_fail_memory(err);
    mr_buffer_truncate(&request->reply.text, 0);
    return MR_OK;
}

static void settle(mr_engine_job *job, mr_run *run, int32_t n_accepted)
{
    mr_engine_stats *stats = &job->engine->steps.stats;
    int32_t n_drafted = MR_MIN(run->n_drafts, job->sequence.goal - 1 - run->start);
    stats->drafts += n_drafted > 0;
    stats->drafted_tokens += n_drafted;
    stats->accepted_tokens += n_accepted;
    bool ends = mr_job_has_ended(job) || run->start + 1 + n_accepted == job->sequence.goal;
    mr_scheduler_settle_run(&job->engine->scheduler, run, n_accepted, ends);
}

/* In a round, results are accepted up to and including the first that differs from its draft, as
 * the device has done already. */
static void accept_run(mr_engine_job *job, mr_run *run, const mr_sample_result *results, double now)
{
    mr_request *request = (mr_request *)job;
    mr_sequence *sequence = &job->sequence;
    int32_t n_before = job->n_generated;
    bool drafts_match = true;
    for (int32_t i = 0; i < run->n_samples && drafts_match && !mr_job_has_ended(job); i++) {
        int32_t position = mr_run_first_logit(run) + 1 + i;
        if (i < run->n_drafts) drafts_match = results[i].token == sequence->tokens[position];
        accept_result(request, &results[i], position, now, &job->error);
    }

    int32_t n_new = job->n_generated - n_before;
    job->engine->steps.stats.generated_tokens += n_new;
    if (run->n_drafts > 0) settle(job, run, MR_MAX(n_new - 1, 0));
    if (job->finish == MR_FINISH_NONE && mr_run_is_last(run)) job->finish = MR_FINISH_LENGTH;
    if (run->n_samples == 0 || mr_job_has_ended(job)) return; /* end() will wake the reader */
    if (request->drafter && n_new > 0)
        sequence->n_drafts =
            request->drafter->propose(request->drafter, sequence->tokens, sequence->n_tokens,
                                      job->engine->program->max_drafts);
    mr_event_queue_wake(&request->event_queue);
}

/* ---- Ending ---------------------------------------------------------------------------------- */

static void unschedule(mr_engine_job *job)
{
    mr_scheduler_remove(&job->engine->scheduler, &job->sequence);
}

/* Closes the event queue, with the error or with a last event that has any text held back. */
static void end(mr_engine_job *job)
{
    mr_request *request = (mr_request *)job;
    if (!request->options.ids_only && job->error.status == MR_OK) {
        bool stopped = mr_reply_text_finish(&request->reply, may_stop(request));
        if (stopped && job->finish == MR_FINISH_LENGTH) job->finish = MR_FINISH_STOP;
        if (request->reply.text.failed) (void)mr_fail_memory(&job->error);
    }
    mr_event event = make_event(request, MR_EVENT_END, mr_now());
    event.finish = job->finish;
    mr_event_queue_close(&request->event_queue, &event, &job->error);
}

/* Frees what mr_engine_submit() set up, even if that failed part of the way. */
static void destroy(mr_engine_job *job)
{
    mr_request *request = (mr_request *)job;
    mr_row_masks_release(&job->mask_task.rows);
    mr_sequence_release(&job->sequence);
    mr_free(request->drafter);
    mr_adjustments_release(&request->adjustments);
    mr_reply_text_release(&request->reply);
    mr_event_queue_release(&request->event_queue);
    mr_free(request);
}

const mr_job_type MR_REQUEST_JOB = {
    .counted = true, begin, request_outputs, accept_run, unschedule, end, destroy};
