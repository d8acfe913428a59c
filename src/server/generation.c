#include "server/generation.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/threads.h"
#include "server/request/chat_fields.h"

enum { MAX_PARSING = 4096, MAX_UNSENT_BYTES = 256 << 10 };

/* How long one generation may hold the event loop before it yields: well under a decode step. */
static const double TIME_SLICE_SECONDS = 200e-6;

/* Also cancels the engine request, if it has not ended. */
static void release_choice(api_choice *choice)
{
    mr_request_free(choice->request);
    mr_reply_parser_free(choice->parser);
    choice->request = NULL;
    choice->parser = NULL;
}

static void free_generation(api_generation *gen)
{
    gen->server->metrics.n_aborted += gen->n_choices - gen->n_finished;
    for (size_t i = 0; i < gen->n_choices; i++) release_choice(&gen->choices[i]);
    http_wakeup_cancel(&gen->resume);
    if (gen->adapter->release) gen->adapter->release(gen);
    mr_free(gen->choices);
    mr_free(gen->stop);
    json_decref(gen->stop_field);
    mr_buffer_release(&gen->output);
    mr_free(gen);
}

/* ---- Parsing and submission, on a worker thread ---------------------------------------------- */

bool api_should_continue(api_generation *gen)
{
    if (gen->disconnected) http_fail(&gen->error, 499, NULL, "the client has gone");
    return !gen->error.status;
}

bool api_reserve_choices(api_generation *gen, size_t count, const char *param)
{
    mr_engine_stats stats = {.size = sizeof stats};
    mr_error err;
    mr_status status = mr_engine_read_stats(&stats, gen->server->engine, &err);
    if (!http_check(&gen->error, status, NULL, &err)) return false;
    size_t most = MR_MIN(stats.max_requests, API_MAX_CHOICES);
    if (count > most)
        return http_fail(&gen->error, 400, param,
                         "the request has %zu choices (n for each prompt), but this server takes "
                         "at most %zu at once",
                         count, most);
    gen->choices = mr_alloc(count, sizeof *gen->choices);
    return gen->choices || http_fail_memory(&gen->error);
}

static bool submit_choices(api_generation *gen, const api_prompt *prompt,
                           mr_request_options options, size_t count)
{
    if (!api_should_continue(gen)) return false;
    options.on_ready = http_wakeup_post;
    options.user = &gen->resume;
    options.group = gen->random | 1;
    gen->logprobs = options.logprobs;
    gen->parse_seconds = mr_now() - gen->arrived_at;
    for (size_t i = 0; i < count; i++, options.seed++) {
        api_choice choice = {.n_prompt = prompt->n_ids, .counts_prompt = i == 0};
        mr_error err;
        mr_status status = mr_engine_submit(&choice.request, gen->server->engine, prompt->ids,
                                            prompt->n_ids, &options, &err);
        const char *param = status == MR_ERR_TOO_LONG ? prompt->param : NULL;
        if (!http_check(&gen->error, status, param, &err)) return false;
        gen->choices[gen->n_choices++] = choice;
    }
    gen->usage.prompt += prompt->n_ids;
    return true;
}

bool api_submit(api_generation *gen, const api_prompt *prompt, mr_request_options options,
                size_t count)
{
    if (!prompt->chat) return submit_choices(gen, prompt, options, count);

    /* The reply parser needs the special tokens. It also matches the stop strings, in place of the
     * engine, so that they end the content but not reasoning or a tool call. */
    options.keep_special = options.keep_end_tokens = true;
    gen->n_stop = options.n_stop;
    gen->min_tokens = options.min_tokens;
    options.n_stop = 0;

    mr_constraint *constraint;
    mr_error err;
    if (mr_chat_create_constraint(&constraint, prompt->chat, &err) != MR_OK)
        http_check(&gen->error, err.status, api_refused_field(&err, NULL), &err);
    options.constraint = constraint;
    submit_choices(gen, prompt, options, count);
    mr_constraint_free(constraint);
    for (size_t i = 0; i < gen->n_choices && api_should_continue(gen); i++)
        http_check(&gen->error, mr_chat_create_parser(&gen->choices[i].parser, prompt->chat, &err),
                   NULL, &err);
    return !gen->error.status;
}

/* Always succeeds, because a failure would make the work queue drop other clients' requests. */
static mr_status parse(void *payload, int worker, mr_error *err)
{
    (void)worker, (void)err;
    api_generation *gen = *(api_generation **)payload;
    json_t *object = api_should_continue(gen) ? api_parse_body(&gen->body, &gen->error) : NULL;
    mr_buffer_release(&gen->body);
    if (object) gen->adapter->parse(gen, (api_fields){object, .error = &gen->error});
    json_decref(object);
    http_wakeup_post(&gen->on_parsed);
    return MR_OK;
}

/* ---- From the engine's events to the adapter's, on the event loop ---------------------------- */

static void emit(api_generation *gen, const api_choice *choice, api_event event)
{
    event.index = choice - gen->choices;
    gen->adapter->on_event(gen, &event);
}

/* The generation's own copy of a stop string, which outlives the reply parser's. */
static const char *find_stop(const api_generation *gen, const char *text, size_t length)
{
    for (size_t i = 0; i < gen->n_stop; i++)
        if (strlen(gen->stop[i]) == length && !memcmp(gen->stop[i], text, length))
            return gen->stop[i];
    return NULL;
}

static mr_status parse_reply(api_generation *gen, api_choice *choice, const mr_event *event,
                             mr_error *err)
{
    static const api_event_kind KINDS[] = {[MR_PART_CONTENT] = API_EVENT_CONTENT,
                                           [MR_PART_REASONING] = API_EVENT_REASONING,
                                           [MR_PART_CALL] = API_EVENT_CALL,
                                           [MR_PART_ARGUMENTS] = API_EVENT_ARGUMENTS};
    mr_reply_parser *parser = choice->parser;
    if (event->kind == MR_EVENT_TOKEN && choice->n_generated == gen->min_tokens && gen->n_stop)
        MR_TRY(mr_reply_parser_set_stops(parser, gen->stop, gen->n_stop, err));
    bool last = event->kind == MR_EVENT_END;
    if (last) mr_reply_parser_set_finish(parser, event->finish);
    MR_TRY(mr_reply_parser_feed(parser, event->text, event->length, last, err));
    const char *text;
    size_t length;
    for (mr_part_kind part; (part = mr_reply_parser_next(&text, &length, parser));) {
        choice->stopped =
            part == MR_PART_STOP || (part == MR_PART_CALL && gen->single_call && choice->n_calls);
        if (part == MR_PART_STOP) choice->stop = find_stop(gen, text, length);
        if (choice->stopped) break;
        if (part == MR_PART_REASONING)
            choice->n_reasoning = choice->n_generated + (event->kind == MR_EVENT_TOKEN);
        choice->n_calls += part == MR_PART_CALL;
        emit(gen, choice, (api_event){KINDS[part], .text = text, .length = length});
    }
    return MR_OK;
}

static void count_token(api_generation *gen, api_choice *choice, const mr_event *event)
{
    api_metrics *metrics = &gen->server->metrics;
    gen->usage.generated++;
    if (choice->n_generated++) {
        api_metrics_observe(metrics, API_ITL, event->seconds - choice->last_token_at);
    } else {
        choice->first_token_at = event->seconds;
        api_metrics_observe(metrics, API_TTFT, gen->parse_seconds + event->seconds);
    }
    choice->last_token_at = event->seconds;
    emit(gen, choice, (api_event){API_EVENT_TOKEN, .token = event});
}

static void finish(api_generation *gen, api_choice *choice, const mr_event *event)
{
    choice->finish = choice->n_calls ? API_FINISH_TOOL_CALLS : API_FINISH_STOP;
    if (event->finish == MR_FINISH_LENGTH && !choice->stopped) choice->finish = API_FINISH_LENGTH;
    emit(gen, choice, (api_event){.kind = API_EVENT_FINISH});
    if (gen->error.status) return; /* so the choice counts as aborted */
    gen->n_finished++;

    api_metrics *metrics = &gen->server->metrics;
    ++*(choice->finish == API_FINISH_LENGTH ? &metrics->n_truncated : &metrics->n_stopped);
    api_metrics_observe(metrics, API_E2E_LATENCY, gen->parse_seconds + event->seconds);
    api_metrics_observe(metrics, API_QUEUE_TIME, event->queue_seconds);
    api_metrics_observe(metrics, API_PROMPT_TOKENS, choice->n_prompt);
    api_metrics_observe(metrics, API_GENERATED_TOKENS, choice->n_generated);
    if (!choice->n_generated) return;
    double decoding = choice->last_token_at - choice->first_token_at;
    api_metrics_observe(metrics, API_PREFILL_TIME, choice->first_token_at - event->queue_seconds);
    api_metrics_observe(metrics, API_DECODE_TIME, decoding);
    if (choice->n_generated > 1)
        api_metrics_observe(metrics, API_TPOT, decoding / (choice->n_generated - 1));
}

static void handle_event(api_generation *gen, api_choice *choice, const mr_event *event)
{
    if (choice->counts_prompt) gen->usage.cached += event->cached_tokens - choice->n_cached;
    choice->n_cached = event->cached_tokens;
    if (!choice->started) emit(gen, choice, (api_event){.kind = API_EVENT_CHOICE_START});
    choice->started = true;
    if (event->kind == MR_EVENT_PROMPT) {
        emit(gen, choice, (api_event){API_EVENT_PROMPT_LOGPROBS, .token = event});
        return;
    }
    if (event->kind == MR_EVENT_TOKEN && gen->logprobs)
        emit(gen, choice, (api_event){API_EVENT_LOGPROBS, .token = event});
    mr_error err;
    if (choice->parser)
        http_check(&gen->error, parse_reply(gen, choice, event, &err), NULL, &err);
    else if (event->length)
        emit(gen, choice,
             (api_event){API_EVENT_CONTENT, .text = event->text, .length = event->length});
    if (event->kind == MR_EVENT_TOKEN) count_token(gen, choice, event);
    if (!gen->error.status && (event->kind == MR_EVENT_END || choice->stopped))
        finish(gen, choice, event);
}

/* Handles the choice's next engine event, and returns whether it did.
 *
 * Back-pressure: while a stream has too much unsent output, events stay in the engine's queue,
 * where they are far smaller than as JSON. The transport resumes the generation. */
static bool poll_choice(api_generation *gen, api_choice *choice)
{
    if (choice->finish || gen->error.status) return false;
    if (gen->stream && gen->transport->unsent(gen) + gen->output.length > MAX_UNSENT_BYTES)
        return false;
    mr_event event = {.size = sizeof event};
    mr_error err;
    mr_status status = mr_request_next(&event, choice->request, false, &err);
    if (!http_check(&gen->error, status, NULL, &err) || event.kind == MR_EVENT_NONE) return false;
    handle_event(gen, choice, &event);
    if (choice->finish) release_choice(choice);
    return true;
}

/* Does all that can be done now, and returns false if the time slice ended first. */
static bool run_time_slice(api_generation *gen)
{
    double deadline = mr_now() + TIME_SLICE_SECONDS;
    for (size_t i = 0; i < gen->n_choices; i++) {
        api_choice *choice = &gen->choices[gen->next_choice++ % gen->n_choices];
        while (poll_choice(gen, choice))
            if (mr_now() > deadline) return false;
    }
    while (gen->n_ended < gen->n_choices && gen->choices[gen->n_ended].finish) {
        emit(gen, &gen->choices[gen->n_ended++], (api_event){.kind = API_EVENT_CHOICE_END});
        if (mr_now() > deadline) return false;
    }
    return true;
}

/* ---- The response, on the event loop --------------------------------------------------------- */

static void respond(api_generation *gen)
{
    gen->transport->respond(gen);
    free_generation(gen);
}

void api_generation_resume(void *user)
{
    api_generation *gen = user;
    if (!gen->started) return; /* the engine has tokens already; on_parsed() will come for them */
    if (!run_time_slice(gen)) http_wakeup_post(&gen->resume);
    if (gen->stream && gen->output.failed) {
        http_fail_memory(&gen->error);
        mr_buffer_release(&gen->output); /* so that the adapter can write the error */
    }
    if (gen->error.status || gen->n_ended == gen->n_choices) {
        gen->adapter->on_event(gen, &(api_event){.kind = API_EVENT_END});
        respond(gen);
    } else if (gen->stream) {
        gen->transport->write_stream(gen);
    }
}

void api_generation_idle(void *user)
{
    api_generation *gen = user;
    gen->adapter->on_event(gen, &(api_event){.kind = API_EVENT_IDLE});
    api_generation_resume(gen);
}

/* A generation that is still with a worker is freed later, by on_parsed(). */
void api_generation_abandon(api_generation *gen)
{
    gen->disconnected = true;
    if (gen->started) free_generation(gen);
}

static void on_parsed(void *user)
{
    api_generation *gen = user;
    gen->server->n_parsing--;
    if (gen->disconnected) {
        free_generation(gen);
    } else if (gen->error.status || !gen->n_choices) {
        respond(gen);
    } else {
        gen->started = true;
        if (gen->stream) gen->transport->begin_stream(gen);
        gen->adapter->on_event(gen, &(api_event){.kind = API_EVENT_START});
        api_generation_resume(gen);
    }
}

static api_generation *create(api_server *server, const api_adapter *adapter)
{
    api_generation *gen = mr_alloc(1, sizeof *gen + adapter->state_size);
    if (!gen) return NULL;
    *gen = (api_generation){
        .state = gen + 1,
        .server = server,
        .number = server->next_number++,
        .adapter = adapter,
        .on_parsed = {&server->wakeups, on_parsed, .user = gen},
        .resume = {&server->wakeups, api_generation_resume, .user = gen},
        .arrived_at = mr_now(),
    };
    if (getrandom(&gen->random, sizeof gen->random, 0) < 0)
        gen->random = mr_mix(gen->arrived_at * 1e9);
    if (adapter->id_prefix)
        snprintf(gen->id, sizeof gen->id, "%s%016" PRIx64, adapter->id_prefix, mr_mix(gen->random));
    return gen;
}

api_generation *api_generation_start(api_server *server, const api_adapter *adapter, mr_buffer body,
                                     const api_transport *transport, void *client)
{
    bool has_room = !body.failed && server->n_parsing < MAX_PARSING;
    api_generation *gen = has_room ? create(server, adapter) : NULL;
    if (gen) gen->body = body, gen->transport = transport, gen->client = client;
    if (gen && !mr_work_queue_add(&server->workers, parse, &gen, sizeof gen, body.length, NULL)) {
        server->n_parsing++;
        return gen;
    }
    mr_buffer_release(&body);
    mr_free(gen);
    return NULL;
}
