#include "server/job.h"

#include <sys/random.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "base/threads.h"
#include "server/answer.h"
#include "server/unsupported.h"

enum { MAX_PREPARING = 4096, MAX_UNSENT_BYTES = 256 << 10 };

/* How long one job keeps the event loop while others may be waiting: well under a decode step. */
static const double TURN_SECONDS = 200e-6;

/* Also cancels the request, if it has not ended. */
static void release_request(api_choice *choice)
{
    mr_request_free(choice->request);
    mr_reply_parser_free(choice->parser);
    choice->request = NULL;
    choice->parser = NULL;
}

static void release_choice(api_choice *choice)
{
    release_request(choice);
    api_logprobs_release(&choice->logprobs);
    mr_buffer *buffers[] = {&choice->text, &choice->token_ids, &choice->reasoning, &choice->calls,
                            &choice->arguments};
    for (size_t i = 0; i < MR_COUNT(buffers); i++) mr_buffer_release(buffers[i]);
}

static void free_job(api_job *job)
{
    job->service->metrics.aborted += job->n_choices - job->n_finished;
    for (size_t i = job->n_released; i < job->n_choices; i++) release_choice(&job->choices[i]);
    api_alarm_cancel(&job->ready);
    mr_free(job->choices);
    mr_free(job->stops.strings);
    json_decref(job->stops.field);
    mr_buffer_release(&job->body);
    mr_buffer_release(&job->head);
    mr_buffer_release(&job->output);
    mr_free(job);
}

/* ---- On a worker ----------------------------------------------------------------------------- */

bool api_job_goes_on(api_job *job)
{
    if (job->abandoned) api_fail(&job->problem, 499, NULL, "the client has gone");
    return !job->problem.status;
}

void api_job_check_choices(api_job *job, size_t count, const char *param)
{
    mr_engine_stats stats = {.size = sizeof stats};
    mr_error err;
    mr_status status = mr_engine_read_stats(&stats, job->service->engine, &err);
    size_t most = MR_MIN(stats.max_requests, API_MAX_CHOICES);
    if (api_check(&job->problem, status, NULL, &err) && count > most)
        api_fail(&job->problem, 400, param,
                 "the request has %zu choices (n for each prompt), but this server takes at most "
                 "%zu at once",
                 count, most);
}

bool api_job_submit(api_job *job, const int32_t *prompt, size_t n_prompt,
                    mr_request_options options, size_t count, const char *param)
{
    if (!api_job_goes_on(job)) return false;
    if (!mr_reserve(&job->choices, &job->capacity, job->n_choices + count))
        return api_fail_memory(&job->problem);
    options.on_ready = api_alarm_ring;
    options.user = &job->ready;
    options.group = job->entropy | 1;
    job->submitted_at = mr_now();
    for (size_t i = 0; i < count; i++, options.seed++) {
        mr_request *request;
        mr_error err;
        mr_status status =
            mr_engine_submit(&request, job->service->engine, prompt, n_prompt, &options, &err);
        if (!api_check(&job->problem, status, status == MR_ERR_TOO_LONG ? param : NULL, &err))
            return false;
        job->choices[job->n_choices++] =
            (api_choice){.request = request, .n_prompt = n_prompt, .repeats_prompt = i > 0};
    }
    return true;
}

static void check_model(api_job *job, api_fields fields)
{
    const char *name = api_text(fields, "model");
    if (!name || !*name || mr_service_has_model(job->service, name)) return;
    job->problem.code = "model_not_found";
    api_fail(&job->problem, 404, "model", "the model \"%.200s\" is not served here; see /v1/models",
             name);
}

static mr_status prepare(void *payload, int worker, mr_error *err)
{
    (void)worker, (void)err;
    api_job *job = *(api_job **)payload;
    api_fields fields = {.problem = &job->problem};
    if (api_job_goes_on(job)) fields.object = api_parse_body(&job->body, &job->problem);
    mr_buffer_release(&job->body);
    check_model(job, fields);
    api_refuse_unsupported(fields);
    if (api_job_goes_on(job)) job->endpoint->prepare(job, fields);
    json_decref(fields.object);
    api_alarm_ring(&job->prepared);
    return MR_OK;
}

/* ---- On the event loop ----------------------------------------------------------------------- */

/* A slow client's events wait in the engine's compact form, until on_flushed brings us back. */
static bool must_wait(const api_job *job)
{
    return job->stream && http_unsent(job->client) + job->output.length > MAX_UNSENT_BYTES;
}

/* Takes one event, and returns whether there was one to take. */
static bool take_event(api_job *job, api_choice *choice)
{
    if (choice->finish_reason || job->problem.status || must_wait(job)) return false;
    mr_event event = {.size = sizeof event};
    mr_error err;
    mr_status status = mr_request_next(&event, choice->request, false, &err);
    if (!api_check(&job->problem, status, NULL, &err) || event.kind == MR_EVENT_NONE) return false;
    api_answer_absorb(job, choice, &event);
    if (choice->finish_reason) release_request(choice);
    return true;
}

/* Does what can be done now, and returns false if the turn ended first. */
static bool take_turn(api_job *job)
{
    double deadline = mr_now() + TURN_SECONDS;
    for (size_t i = 0; i < job->n_choices; i++) {
        api_choice *choice = &job->choices[job->next_choice++ % job->n_choices];
        while (take_event(job, choice))
            if (mr_now() > deadline) return false;
    }
    while (job->n_released < job->n_choices && job->choices[job->n_released].finish_reason) {
        api_choice *choice = &job->choices[job->n_released++];
        api_answer_gather(job, choice);
        release_choice(choice);
        if (mr_now() > deadline) return false;
    }
    return true;
}

static void advance(void *user)
{
    api_job *job = user;
    if (!job->running) return;
    if (!take_turn(job)) api_alarm_ring(&job->ready);
    if (job->output.failed) api_fail_memory(&job->problem);
    if (job->problem.status || job->n_released == job->n_choices) {
        api_answer_end(job);
        free_job(job);
    } else if (job->stream) {
        http_stream_write(job->client, &job->output);
    }
}

static void on_gone(void *user)
{
    api_job *job = user;
    job->abandoned = true;
    if (job->running) {
        api_answer_note(job);
        free_job(job);
    }
}

static void on_prepared(void *user)
{
    api_job *job = user;
    job->service->n_preparing--;
    job->running = true;
    if (job->abandoned) {
        free_job(job);
    } else if (job->problem.status) {
        http_refuse(job->client, &job->problem);
        free_job(job);
    } else if (!job->n_choices) {
        http_respond(job->client, 200, NULL, &job->output);
        free_job(job);
    } else {
        api_answer_begin(job);
        advance(job);
    }
}

static bool enqueue(api_service *service, http_client *client, const api_endpoint *endpoint,
                    mr_buffer body)
{
    api_job *job = mr_alloc(1, sizeof *job);
    if (!job) return false;
    *job = (api_job){
        .service = service,
        .endpoint = endpoint,
        .client = client,
        .prepared = {service->alarms, on_prepared, .user = job},
        .ready = {service->alarms, advance, .user = job},
        .arrived_at = mr_now(),
        .body = body,
    };
    if (getrandom(&job->entropy, sizeof job->entropy, 0) < 0)
        job->entropy = mr_mix(job->arrived_at * 1e9);
    if (mr_work_queue_add(&service->workers, prepare, &job, sizeof(api_job *), body.length, NULL)) {
        mr_free(job);
        return false;
    }
    http_watch(client, (http_watcher){on_gone, advance, job});
    service->n_preparing++;
    return true;
}

void api_job_start(api_service *service, http_client *client, const api_endpoint *endpoint)
{
    mr_buffer body = http_take_body(client);
    if (!body.failed && service->n_preparing < MAX_PREPARING &&
        enqueue(service, client, endpoint, body))
        return;
    api_problem problem = {0};
    api_fail(&problem, 503, NULL, "the server holds as many requests as it can; try again");
    http_refuse(client, &problem);
    mr_buffer_release(&body);
}
