/* The engine's side of a request: what to draw, and what each drawn token means for the reply. */
#include "base/error.h"
#include "engine/request/request.h"

/* Below this a draw is greedy in all but name, and dividing by it could overflow. */
#define MIN_TEMPERATURE 1e-7f

/* The position of the token that a run's first row of logits predicts. */
static int32_t first_predicted(const mr_run *run)
{
    return run->start + run->n_tokens - run->n_logits + 1;
}

/* ---- Drawing --------------------------------------------------------------------------------- */

static void set_sampling_params(mr_sample *sample, const mr_request *request, int32_t position)
{
    const mr_request_options *options = &request->options;
    sample->temperature = options->temperature < MIN_TEMPERATURE ? 0 : options->temperature;
    sample->top_k = options->top_k < request->engine->facts.vocabulary ? options->top_k : 0;
    sample->top_p = options->top_p > 0 ? options->top_p : 1;
    sample->min_p = options->min_p;
    /* Seed and position alone decide the noise, so batching and pre-emption cannot change it. */
    sample->noise = mr_mix(mr_mix(options->seed) + (uint64_t)position);
    sample->adjustments = request->adjustments.entries;
    sample->n_adjustments = request->adjustments.count;
    sample->mask = request->mask_task.mask;
}

int32_t mr_request_sample(mr_sample *samples, const mr_request *request, const mr_run *run,
                          int32_t first_row)
{
    const mr_request_options *options = &request->options;
    int32_t count = 0;
    for (int32_t position = first_predicted(run); count < run->n_logits; position++, count++) {
        bool in_prompt = position < request->n_prompt;
        if (!in_prompt && options->prompt_only) break;
        samples[count] = (mr_sample){
            .row = first_row + count,
            .slot = in_prompt || run->n_drafts > 0 ? -1 : request->job.sequence.slot,
            .forced = in_prompt ? request->job.sequence.tokens[position] : -1,
            .top_p = 1,
            .logprobs = in_prompt || options->logprobs || options->top_logprobs > 0,
            .n_top = MR_MIN(options->top_logprobs, request->engine->facts.vocabulary),
        };
        if (!in_prompt) set_sampling_params(&samples[count], request, position);
    }
    return count;
}

/* ---- Drafting -------------------------------------------------------------------------------- */

/* A run's rows are all drawn with the same edits, so it must stop short of where min_tokens changes
 * them. A repetition penalty does not, since a draft is a token that has been seen already. */
static int32_t max_drafts(const mr_request *request)
{
    int32_t n_generated = request->job.sequence.n_tokens - request->n_prompt;
    int32_t n_suppressed = request->options.min_tokens - n_generated;
    return n_suppressed > 0 ? MR_MIN(n_suppressed - 1, MR_MAX_DRAFTS) : MR_MAX_DRAFTS;
}

/* ---- Accepting ------------------------------------------------------------------------------- */

static bool is_end_token(const mr_model_facts *facts, int32_t token)
{
    for (int32_t i = 0; i < facts->n_end_tokens; i++)
        if (facts->end_tokens[i] == token) return true;
    return false;
}

static bool has_min_tokens(const mr_request *request)
{
    return request->job.sequence.n_tokens - request->n_prompt > request->options.min_tokens;
}

/* Adds a token to the reply, and leaves its text in request->reply. */
static mr_status append_token(mr_request *request, int32_t token, mr_error *err)
{
    const mr_model_facts *facts = &request->engine->facts;
    const mr_request_options *options = &request->options;
    mr_sequence *sequence = &request->job.sequence;
    /* Drafts follow it, or the next token, which is given a page before the host sees it. */
    int32_t length = sequence->n_tokens + 1 + MR_MAX_DRAFTS;
    if (!mr_sequence_reserve(sequence, &request->engine->cache, length) ||
        !mr_adjustments_count_generated(&request->adjustments, token))
        return mr_fail_memory(err);
    sequence->tokens[sequence->n_tokens++] = token;
    if (sequence->n_tokens - request->n_prompt == options->min_tokens && !options->ignore_eos &&
        !mr_adjustments_suppress(&request->adjustments, facts->end_tokens, facts->n_end_tokens,
                                 false))
        return mr_fail_memory(err);

    bool ends = is_end_token(facts, token);
    /* Nothing can follow the end of a constrained reply. */
    if (ends && (!options->ignore_eos || request->matcher)) {
        request->job.finish = MR_FINISH_STOP;
        return MR_OK;
    }
    request->mask_task.token = token;
    if (options->ids_only) return MR_OK;
    request->reply.in_value = request->matcher && !mr_matcher_is_free(request->matcher);
    bool silent = ends && !options->keep_end_tokens;
    if (mr_reply_text_push(&request->reply, token, silent, has_min_tokens(request)))
        request->job.finish = MR_FINISH_STOP;
    return request->reply.text.failed ? mr_fail_memory(err) : MR_OK;
}

static mr_event make_event(const mr_request *request, mr_event_kind kind, double now)
{
    return (mr_event){
        .size = sizeof(mr_event),
        .kind = kind,
        .text = request->reply.text.data ? request->reply.text.data : "",
        .length = request->reply.text.length,
        .cached_tokens = request->cached_tokens,
        .queue_seconds = request->started ? request->queue_seconds : now - request->submitted_at,
        .seconds = now - request->submitted_at,
    };
}

static mr_status check_result(const mr_sample_result *results, int32_t position, mr_error *err)
{
    if (results->token == MR_SAMPLE_NOT_FINITE)
        return mr_fail(err, MR_ERR_NUMERIC,
                       "the logits after token %d are not finite; the weights may be damaged",
                       position - 1);
    if (results->token < 0)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "logit_bias and the constraint allow no token at position %d", position);
    return MR_OK;
}

mr_status mr_request_accept(mr_request *request, const mr_run *run, const mr_sample_result *results,
                            int32_t n_samples, double now, mr_error *err)
{
    const mr_request_options *options = &request->options;
    bool drafts_match = true;
    for (int32_t i = 0; i < n_samples && drafts_match && request->job.finish == MR_FINISH_NONE;
         i++) {
        int32_t position = first_predicted(run) + i;
        bool in_prompt = position < request->n_prompt;
        /* Each row is drawn as plain decoding would draw it, if the drafts before it were right. */
        if (i < run->n_drafts)
            drafts_match = results[i].token == request->job.sequence.tokens[position];
        MR_TRY(check_result(&results[i], position, err));
        if (!in_prompt) MR_TRY(append_token(request, results[i].token, err));

        mr_event event = make_event(request, in_prompt ? MR_EVENT_PROMPT : MR_EVENT_TOKEN, now);
        event.token = results[i].token;
        if (in_prompt || options->logprobs || options->top_logprobs > 0) {
            event.logprob = results[i].logprob;
            event.top = results[i].top;
            event.n_top = MR_MIN(options->top_logprobs, request->engine->facts.vocabulary);
        }
        if (!mr_event_queue_post(&request->event_queue, &event)) return mr_fail_memory(err);
        mr_buffer_truncate(&request->reply.text, 0);
    }
    mr_sequence *sequence = &request->job.sequence;
    if (request->drafter && sequence->n_tokens > request->n_prompt)
        sequence->n_drafts = request->drafter->propose(request->drafter, sequence->tokens,
                                                       sequence->n_tokens, max_drafts(request));
    return MR_OK;
}

void mr_request_end(mr_request *request, double now)
{
    mr_engine_job *job = &request->job;
    if (!request->options.ids_only && job->error.status == MR_OK) {
        bool stopped = mr_reply_text_finish(&request->reply, has_min_tokens(request));
        if (stopped && job->finish == MR_FINISH_LENGTH) job->finish = MR_FINISH_STOP;
        if (request->reply.text.failed) (void)mr_fail_memory(&job->error);
    }
    mr_event event = make_event(request, MR_EVENT_END, now);
    event.finish = job->finish;
    mr_event_queue_close(&request->event_queue, &event, &job->error);
    mr_request_unref(request);
}
