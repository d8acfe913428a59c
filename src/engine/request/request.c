/* The caller's side of a request: checking it, submitting it, reading its events and freeing it. */
#include "engine/request/request.h"

#include "base/error.h"
#include "base/sized.h"
#include "base/threads.h"

/* Below this, sampling is greedy in effect, and dividing by the temperature could overflow. */
#define MIN_TEMPERATURE 1e-7f

/* ---- Checking -------------------------------------------------------------------------------- */

static mr_status check_numbers(const mr_request_options *options, mr_error *err)
{
    const struct {
        const char *name;
        double value, low, high;
    } numbers[] = {
        {"max_tokens", options->max_tokens, 0, INT32_MAX},
        {"min_tokens", options->min_tokens, 0,
         options->max_tokens ? options->max_tokens : INT32_MAX},
        {"temperature", options->temperature, 0, 1e9},
        {"top_k", options->top_k, 0, INT32_MAX},
        {"top_p", options->top_p, 0, 1},
        {"min_p", options->min_p, 0, 1},
        {"repetition_penalty", options->repetition_penalty,
         options->repetition_penalty == 0 ? 0 : 1e-9, 1e9},
        {"presence_penalty", options->presence_penalty, -1e9, 1e9},
        {"frequency_penalty", options->frequency_penalty, -1e9, 1e9},
        {"top_logprobs", options->top_logprobs, 0, MR_MAX_TOP_LOGPROBS},
        {"random_drafts", options->random_drafts, 0, MR_MAX_DRAFTS},
    };
    for (size_t i = 0; i < MR_COUNT(numbers); i++)
        if (!(numbers[i].value >= numbers[i].low && numbers[i].value <= numbers[i].high))
            return mr_fail(err, MR_ERR_ARGUMENT, "%s is %.7g, but must be from %.10g to %.10g",
                           numbers[i].name, numbers[i].value, numbers[i].low, numbers[i].high);
    return MR_OK;
}

static mr_status check_bias(const mr_request_options *options, int32_t vocabulary, mr_error *err)
{
    if (options->n_logit_bias > 0 && !options->logit_bias)
        return mr_fail(err, MR_ERR_ARGUMENT, "logit_bias is NULL, but n_logit_bias is not 0");
    for (size_t i = 0; i < options->n_logit_bias; i++) {
        mr_token_value bias = options->logit_bias[i];
        if (bias.token < 0 || bias.token >= vocabulary)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "logit_bias names token %d, but the model's ids are 0 to %d", bias.token,
                           vocabulary - 1);
        if (!(bias.value <= 1e9f))
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "logit_bias of token %d is %g, but must be at most 1e9", bias.token,
                           bias.value);
    }
    return MR_OK;
}

static mr_status check_stop_tokens(const mr_request_options *options, int32_t vocabulary,
                                   mr_error *err)
{
    if (options->n_stop_tokens > 0 && !options->stop_tokens)
        return mr_fail(err, MR_ERR_ARGUMENT, "stop_tokens is NULL, but n_stop_tokens is not 0");
    if (options->n_stop_tokens > MR_MAX_STOP_TOKENS)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "there are %zu stop tokens, but at most %d may be given",
                       options->n_stop_tokens, MR_MAX_STOP_TOKENS);
    for (size_t i = 0; i < options->n_stop_tokens; i++)
        if (options->stop_tokens[i] < 0 || options->stop_tokens[i] >= vocabulary)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "a stop token is %d, but the model's ids are 0 to %d",
                           options->stop_tokens[i], vocabulary - 1);
    return MR_OK;
}

static bool can_speculate(const mr_engine *engine, const mr_request_options *options)
{
    return engine->program->max_drafts > 0 && !options->no_speculation;
}

static mr_status check_request(const mr_engine *engine, const int32_t *prompt, size_t n_prompt,
                               const mr_request_options *options, mr_error *err)
{
    if (n_prompt == 0) return mr_fail(err, MR_ERR_ARGUMENT, "the prompt has no tokens");
    MR_TRY(mr_engine_check_tokens(engine, prompt, n_prompt, 0, "the prompt", err));
    if (n_prompt == (size_t)engine->limits.context && !options->prompt_only)
        return mr_fail(err, MR_ERR_TOO_LONG,
                       "the prompt fills the context of %zu tokens and leaves none for a reply; "
                       "shorten it",
                       n_prompt);
    MR_TRY(check_numbers(options, err));
    if (options->random_drafts > 0 && !can_speculate(engine, options))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "random_drafts needs an engine and a request that can speculate");
    MR_TRY(check_bias(options, engine->facts.vocabulary, err));
    MR_TRY(check_stop_tokens(options, engine->facts.vocabulary, err));
    if (options->n_stop > 0 && options->ids_only)
        return mr_fail(err, MR_ERR_ARGUMENT, "stop strings need text, which ids_only turns off");
    return mr_stops_check(options->stop, options->n_stop, err);
}

/* ---- Submitting ------------------------------------------------------------------------------ */

static bool set_up_sequence(mr_request *request, const int32_t *prompt)
{
    const mr_engine *engine = request->job.engine;
    const mr_request_options *options = &request->options;
    mr_sequence *sequence = &request->job.sequence;
    int32_t n_prompt = request->n_prompt;
    if (!mr_sequence_reserve(sequence, &engine->cache, n_prompt + MR_LOOKAHEAD)) return false;
    memcpy(sequence->tokens, prompt, n_prompt * sizeof *prompt);
    sequence->n_tokens = n_prompt;
    sequence->prefix_caching = engine->prefix_cache;
    if (options->cache_salt)
        sequence->salt =
            mr_hash(engine->cache.salt, options->cache_salt, strlen(options->cache_salt));
    sequence->group = options->group;
    sequence->generates = !options->prompt_only;
    sequence->may_undo = options->constraint != NULL;

    /* The reply's last token is sampled but never run, so it needs a place in the context but no
     * KV page. */
    int32_t room = MR_MIN(engine->limits.context - 1, engine->longest) - (n_prompt - 1);
    int32_t n_reply = options->max_tokens ? MR_MIN(options->max_tokens, room) : room;
    sequence->goal = options->prompt_only ? n_prompt : n_prompt - 1 + n_reply;
    sequence->next_logit = options->score_prompt ? 0 : n_prompt - !options->prompt_only;
    return true;
}

/* Fills request->end_tokens, and returns those that min_tokens must suppress. */
static mr_token_list copy_end_tokens(mr_request *request)
{
    const mr_model_facts *facts = &request->job.engine->facts;
    const mr_request_options *options = &request->options;
    int32_t *own = request->end_tokens + facts->n_end_tokens,
            n_own = (int32_t)options->n_stop_tokens;
    for (int32_t i = 0; i < facts->n_end_tokens; i++) request->end_tokens[i] = facts->end_tokens[i];
    for (int32_t i = 0; i < n_own; i++) own[i] = options->stop_tokens[i];
    request->stop_tokens = (mr_token_list){own, n_own};
    return options->ignore_eos ? request->stop_tokens
                               : (mr_token_list){request->end_tokens, facts->n_end_tokens + n_own};
}

static mr_draft_params read_sampling(const mr_request_options *options, int32_t vocabulary)
{
    return (mr_draft_params){
        .seed = options->seed,
        .temperature = options->temperature < MIN_TEMPERATURE ? 0 : options->temperature,
        .top_k = options->top_k < vocabulary ? options->top_k : 0,
        .top_p = options->top_p > 0 ? options->top_p : 1,
        .min_p = options->min_p,
    };
}

static bool set_up_drafter(mr_request *request, const int32_t *prompt)
{
    const mr_engine *engine = request->job.engine;
    mr_sequence *sequence = &request->job.sequence;
    int32_t n_random = request->options.random_drafts;
    if (n_random > 0)
        request->drafter = mr_random_drafter_create(n_random);
    else if (engine->program->drafter.name)
        request->drafter = mr_learned_drafter_create();
    else
        request->drafter = mr_ngram_drafter_create(prompt, request->n_prompt, sequence->goal);
    if (!request->drafter) return false;
    sequence->fixed_drafts = n_random > 0 || engine->fixed_drafts;
    sequence->drafts_on_device = request->drafter->on_device;
    if (sequence->drafts_on_device) sequence->n_drafts = engine->program->max_drafts;
    return true;
}

static mr_status set_up(mr_request *request, const int32_t *prompt, mr_error *err)
{
    const mr_engine *engine = request->job.engine;
    const mr_request_options *options = &request->options;
    int32_t n_prompt = request->n_prompt;
    if (!set_up_sequence(request, prompt) ||
        !mr_adjustments_init(&request->adjustments, options, copy_end_tokens(request),
                             (mr_token_list){prompt, n_prompt}))
        return mr_fail_memory(err);
    request->job.sampling = read_sampling(options, engine->facts.vocabulary);
    if (can_speculate(engine, options) && !set_up_drafter(request, prompt))
        return mr_fail_memory(err);
    if (!options->ids_only)
        MR_TRY(mr_reply_text_init(&request->reply, engine->model, options, prompt, n_prompt, err));
    if (!options->constraint) return MR_OK;
    return mr_matcher_create(&request->job.mask_task.rows.matchers[0], options->constraint, err);
}

mr_status mr_engine_submit(mr_request **out, mr_engine *engine, const int32_t *prompt,
                           size_t n_prompt, const mr_request_options *options, mr_error *err)
{
    *out = NULL;
    MR_TRY(mr_engine_check_process(engine->process, err));
    double now = mr_now();
    mr_request_options ours;
    MR_TRY(mr_read_options(&ours, sizeof ours, options, err));
    MR_TRY(check_request(engine, prompt, n_prompt, &ours, err));

    size_t n_end_tokens = engine->facts.n_end_tokens + ours.n_stop_tokens;
    mr_request *request = mr_alloc(1, sizeof *request + n_end_tokens * sizeof *request->end_tokens);
    if (!request) return mr_fail_memory(err);
    request->job = (mr_engine_job){.type = &MR_REQUEST_JOB, .engine = engine, .ref_count = 1};
    request->process = engine->process;
    request->options = ours;
    request->n_prompt = (int32_t)n_prompt;
    request->submitted_at = now;
    mr_event_queue_init(&request->event_queue, ours.on_ready, ours.user);

    mr_status status = set_up(request, prompt, err);
    if (status == MR_OK) status = mr_loop_submit(engine, &request->job, err);
    if (status == MR_OK)
        *out = request;
    else
        mr_job_unref(&request->job);
    return status;
}

/* ---- Reading and freeing --------------------------------------------------------------------- */

mr_status mr_request_next(mr_event *event, mr_request *request, bool wait, mr_error *err)
{
    /* Writing a blank event checks the size of the caller's struct first, so that a wrong size
     * cannot lose a real event. */
    mr_event ours = {.text = ""};
    MR_TRY(mr_write_sized(event, &ours, sizeof ours, err));
    MR_TRY(mr_engine_check_process(request->process, err));
    MR_TRY(mr_event_queue_take(&ours, &request->event_queue, wait, err));
    return mr_write_sized(event, &ours, sizeof ours, err);
}

void mr_request_cancel(mr_request *request)
{
    if (request && request->process == mr_fork_depth() &&
        !mr_event_queue_is_closed(&request->event_queue))
        mr_loop_cancel(request->job.engine, &request->job);
}

void mr_request_free(mr_request *request)
{
    if (!request || request->process != mr_fork_depth()) return;
    mr_event_queue_clear_callback(&request->event_queue);
    mr_request_cancel(request);
    mr_job_unref(&request->job);
}
