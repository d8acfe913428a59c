/* The state of a running server, shared by the routes, the generation core and the adapters. */
#pragma once

#include "base/memory.h"
#include "base/work_queue.h"
#include "server/http/http.h"
#include "server/http/wakeup.h"
#include "server/metrics.h"
#include "server/server.h"

typedef struct api_server {
    /* Constant after start-up, so worker threads may read them: */
    api_options options;
    mr_model *model;
    mr_engine *engine;
    bool has_tokenizer; /* without one, prompts and replies are token ids */
    int32_t context;    /* max_model_len: the longest sequence that the model and KV cache allow */
    int32_t vocabulary; /* its size */
    int64_t started;    /* Unix time */
    http_listener listener;

    http_wakeup_queue wakeups; /* has its own lock */

    /* For the event loop's thread only: */
    struct event_base *loop;
    struct event *signals[2];
    struct event *check_timer, *drain_timer; /* to look at the engine, and to close the port */
    http_server *http;
    mr_work_queue workers;
    api_metrics metrics;
    uint64_t next_number; /* of a generation */
    size_t n_parsing;     /* requests that are queued for a worker thread, or with one */
    bool draining;        /* by a signal, or because the engine has failed */
    bool interrupted;     /* by a signal while draining */
} api_server;

/* Sets up all but `listener`, `http` and the timers. `on_signal` gets SIGTERM and SIGINT on the
 * event loop. Release the server even after a failure, once every generation has ended or been
 * abandoned. */
mr_status api_server_init(api_server *server, mr_model *model, mr_engine *engine,
                          const api_options *options, event_callback_fn on_signal, void *user,
                          mr_error *err);
void api_server_release(api_server *server);

/* The served model name that a request for the model `name` reaches, or NULL if there is none. */
static inline const char *api_find_model(const api_options *options, const char *name)
{
    for (size_t i = 0; i < options->n_names; i++)
        if (!strcmp(name, options->names[i])) return options->names[i];
    return options->only_these_names ? NULL : options->names[0];
}
