/* The engine's side of a request: what to sample from each run, and how the results become the
 * reply and its events. Draft verification is here too. */
#include "base/error.h"
#include "base/threads.h"
#include "engine/request/request.h"

/* Below this, sampling is greedy in effect, and dividing by the temperature could overflow. */
#define MIN_TEMPERATURE 1e-7f

static mr_status begin(mr_engine_job *job, mr_error *err)
{
    (void)err;
    job->mask_task.token = -1;
    if (job->mask_task.matcher) mr_masks_post(&job->engine->masks, job, false);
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

static void set_sampling_params(mr_sample *sample, const mr_request *request, int32_t position)
{
    const mr_request_options *options = &request->options;
    sample->temperature = options->temperature < MIN_TEMPERATURE ? 0 : options->temperature;
    sample->top_k = options->top_k < request->job.engine->facts.vocabulary ? options->top_k : 0;
    sample->top_p = options->top_p > 0 ? options->top_p : 1;
    sample->min_p = options->min_p;
    /* The Gumbel noise depends only on the seed and the position, so batching, preemption and
     * speculation cannot change it. */
    sample->noise = mr_mix(mr_mix(options->seed) + (uint64_t)position);
    sample->adjustments = request->adjustments.entries;
    sample->n_adjustments = request->adjustments.count;
    sample->mask = request->job.mask_task.mask;
}

/* Each row of logits predicts the token at the next position. Within the prompt that token is
 * known, so the sampler is forced to it and only reports its logprob. */
static void request_outputs(mr_outputs *out, mr_engine_job *job, const mr_run *run)
{
    const mr_request *request = (mr_request *)job;
    for (int32_t i = 0; i < run->n_logits; i++) {
        int32_t position = mr_run_first_logit(run) + 1 + i;
        bool in_prompt = position < request->n_prompt;
        if (!in_prompt && request->options.prompt_only) break;
        out->samples[out->n_samples++] = (mr_sample){
            .row = out->first_row + i,
            /* With drafts, the host decides which result comes next, so the device keeps none. */
            .slot = in_prompt || run->n_drafts > 0 ? -1 : job->sequence.slot,
            .forced = in_prompt ? job->sequence.tokens[position] : -1,
            .top_p = 1,
            .logprobs = wants_logprobs(request, position),
            .n_top = MR_MIN(request->options.top_logprobs, job->engine->facts.vocabulary),
        };
        if (!in_prompt) set_sampling_params(&out->samples[i], request, position);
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
    /* Leave room for drafts, or for the next token, which gets a page before the host sees it. */
    int32_t length = sequence->n_tokens + 1 + MR_MAX_DRAFTS;
    if (!mr_sequence_reserve(sequence, &job->engine->cache, length) ||
        !mr_adjustments_count_generated(&request->adjustments, token))
        return mr_fail_memory(err);
    sequence->tokens[sequence->n_tokens++] = token;
    job->n_generated++;

    const mr_matcher *matcher = job->mask_task.matcher;
    const mr_model_facts *facts = &job->engine->facts;
    bool ends = contains((mr_token_list){facts->end_tokens, facts->n_end_tokens}, token);
    bool in_value = matcher && !mr_matcher_is_free(matcher);
    /* Nothing can follow the end of a constrained value, even with ignore_eos. */
    if ((ends && (!options->ignore_eos || in_value)) ||
        (!in_value && contains(request->stop_tokens, token))) {
        job->finish = MR_FINISH_STOP;
        return MR_OK;
    }
    job->mask_task.token = token;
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

/* All rows of a run are sampled with the same logit adjustments, so drafts must stop short of the
 * point where min_tokens stops suppressing the end tokens. */
static void propose_drafts(mr_request *request)
{
    mr_sequence *sequence = &request->job.sequence;
    int32_t n_suppressed = request->options.min_tokens - request->job.n_generated;
    int32_t limit = n_suppressed > 0 ? MR_MIN(n_suppressed - 1, MR_MAX_DRAFTS) : MR_MAX_DRAFTS;
    sequence->n_drafts =
        request->drafter->propose(request->drafter, sequence->tokens, sequence->n_tokens, limit);
}

/* Draft verification needs no rejection sampling. Each row is sampled just as plain decoding would
 * sample it, provided that the drafts before it were right. So results are accepted up to and
 * including the first that differs from its draft. */
static void accept_run(mr_engine_job *job, mr_run *run, const mr_sample_result *results, double now)
{
    mr_request *request = (mr_request *)job;
    int32_t n_before = job->n_generated;
    bool drafts_match = true;
    for (int32_t i = 0; i < run->n_samples && drafts_match && !mr_job_has_ended(job); i++) {
        int32_t position = mr_run_first_logit(run) + 1 + i;
        if (i < run->n_drafts) drafts_match = results[i].token == job->sequence.tokens[position];
        accept_result(request, &results[i], position, now, &job->error);
    }

    mr_engine_stats *stats = &job->engine->steps.stats;
    int32_t n_new = job->n_generated - n_before;
    stats->generated_tokens += n_new;
    if (run->n_drafts > 0) {
        stats->drafts++;
        stats->drafted_tokens += run->n_drafts;
        mr_run_set_drafts(run, MR_MAX(n_new - 1, 0));
        stats->accepted_tokens += run->n_drafts;
    }
    if (job->finish == MR_FINISH_NONE && mr_run_is_last(run)) job->finish = MR_FINISH_LENGTH;
    if (run->n_samples == 0 || mr_job_has_ended(job)) return; /* end() will wake the reader */
    if (request->drafter && n_new > 0) propose_drafts(request);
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
    mr_matcher_free(job->mask_task.matcher);
    mr_sequence_release(&job->sequence);
    mr_free(request->drafter);
    mr_adjustments_release(&request->adjustments);
    mr_reply_text_release(&request->reply);
    mr_event_queue_release(&request->event_queue);
    mr_free(request);
}

const mr_job_type MR_REQUEST_JOB = {
    .counted = true, begin, request_outputs, accept_run, unschedule, end, destroy};
