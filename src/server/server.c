#include "server/server.h"

#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "base/error.h"
#include "server/service.h"

enum { MAX_PREPARING_BYTES = 64 << 20 }; /* of the bodies that workers are parsing at once */

typedef struct server {
    api_service service; /* first, so that one pointer serves the routes and on_drained() */
    struct event_base *loop;
    struct event *signals[2];
    bool interrupted;
} server;

static void on_signal(evutil_socket_t number, short what, void *user)
{
    (void)number, (void)what;
    server *self = user;
    if (self->service.draining) {
        self->interrupted = true;
        event_base_loopbreak(self->loop);
        return;
    }
    if (isatty(STDERR_FILENO))
        fputs("Finishing the open requests; interrupt again to stop now.\n", stderr);
    self->service.draining = true;
    http_server_drain(self->service.http);
}

static void on_drained(void *user)
{
    event_base_loopbreak(((server *)user)->loop);
}

static mr_status learn_model(api_service *service, mr_error *err)
{
    mr_engine_stats stats = {.size = sizeof stats};
    MR_TRY(mr_engine_read_stats(&stats, service->engine, err));
    service->context = stats.longest_sequence;
    service->vocabulary = stats.vocabulary;
    bool has_template;
    return mr_model_check_text(&service->has_tokenizer, &has_template, service->model, err);
}

static mr_status create_loop(struct event_base **out, mr_error *err)
{
    struct event_config *config = event_config_new();
    if (!config) return mr_fail_memory(err);
    event_config_require_features(config, EV_FEATURE_ET);
    *out = event_base_new_with_config(config);
    event_config_free(config);
    return *out ? MR_OK
                : mr_fail(err, MR_ERR_MEMORY, "out of memory or descriptors for an event loop");
}

static mr_status prepare(server *self, mr_error *err)
{
    static const int SIGNALS[] = {SIGTERM, SIGINT};
    signal(SIGPIPE, SIG_IGN);
    MR_TRY(create_loop(&self->loop, err));
    for (int i = 0; i < 2; i++) {
        self->signals[i] = evsignal_new(self->loop, SIGNALS[i], on_signal, self);
        if (!self->signals[i] || event_add(self->signals[i], NULL) != 0) return mr_fail_memory(err);
    }
    MR_TRY(learn_model(&self->service, err));
    return api_alarms_create(&self->service.alarms, self->loop, err);
}

/* Neither a worker nor a step of the engine can be interrupted. */
static bool has_work_under_way(const api_service *service)
{
    mr_engine_stats stats = {.size = sizeof stats};
    return service->n_preparing ||
           (mr_engine_read_stats(&stats, service->engine, NULL) == MR_OK && stats.running);
}

static void release(server *self)
{
    api_service *service = &self->service;
    http_server_free(service->http);          /* which abandons every job */
    mr_work_queue_release(&service->workers); /* those still with a worker come back by an alarm */
    if (service->alarms) api_alarms_run(service->alarms);
    api_alarms_free(service->alarms);
    for (int i = 0; i < 2; i++)
        if (self->signals[i]) event_free(self->signals[i]);
    if (self->loop) event_base_free(self->loop);
}

mr_status api_serve(const http_listener *listener, mr_model *model, mr_engine *engine,
                    const api_options *options, mr_error *err)
{
    server self = {
        .service = {*options, model, engine, .started = time(NULL), .listener = *listener}};
    http_options http = {
        .max_body = options->max_body,
        .client_timeout = options->client_timeout,
        .on_head = api_route_head,
        .on_body = api_route_body,
        .on_drained = on_drained,
        .user = &self,
    };
    mr_work_queue_init(&self.service.workers, MR_MAX_WORKERS, MAX_PREPARING_BYTES);
    mr_status status = prepare(&self, err);
    if (status == MR_OK)
        status =
            http_server_create(&self.service.http, self.loop, listener->descriptor, &http, err);
    else
        close(listener->descriptor);

    if (status == MR_OK) {
        printf("Listening on %s\n", listener->url);
        fflush(stdout);
        if (event_base_dispatch(self.loop) < 0)
            status = mr_fail(err, MR_ERR_IO, "the event loop failed");
        if (self.interrupted)
            status =
                mr_fail(err, MR_ERR_IO, "stopped by a second signal, with requests unanswered");
        if (options->quit && has_work_under_way(&self.service)) options->quit(status, err);
    }
    release(&self);
    return status;
}
