#include "server/server.h"

#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "base/error.h"
#include "server/routes.h"
#include "server/state.h"

enum { MAX_PARSING_BYTES = 64 << 20 }; /* of the bodies that worker threads parse at once */

static void on_signal(evutil_socket_t number, short what, void *user)
{
    (void)number, (void)what;
    api_server *server = user;
    if (server->draining) {
        server->interrupted = true;
        event_base_loopbreak(server->loop);
        return;
    }
    if (isatty(STDERR_FILENO))
        fputs("Finishing the open requests; interrupt again to stop now.\n", stderr);
    server->draining = true;
    http_server_drain(server->http);
}

static void on_drained(void *user)
{
    event_base_loopbreak(((api_server *)user)->loop);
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

static mr_status start(api_server *server, mr_error *err)
{
    static const int SIGNALS[] = {SIGTERM, SIGINT};
    signal(SIGPIPE, SIG_IGN);
    MR_TRY(create_loop(&server->loop, err));
    for (int i = 0; i < 2; i++) {
        server->signals[i] = evsignal_new(server->loop, SIGNALS[i], on_signal, server);
        if (!server->signals[i] || event_add(server->signals[i], NULL) != 0)
            return mr_fail_memory(err);
    }

    mr_engine_stats stats = {.size = sizeof stats};
    bool has_template;
    MR_TRY(mr_engine_read_stats(&stats, server->engine, err));
    MR_TRY(mr_model_check_text(&server->has_tokenizer, &has_template, server->model, err));
    server->context = stats.longest_sequence;
    server->vocabulary = stats.vocabulary;
    return http_wakeup_queue_init(&server->wakeups, server->loop, err);
}

/* Whether release() or freeing the engine would wait: neither a worker thread nor an engine step
 * can be interrupted. */
static bool is_busy(const api_server *server)
{
    mr_engine_stats stats = {.size = sizeof stats};
    return server->n_parsing ||
           (mr_engine_read_stats(&stats, server->engine, NULL) == MR_OK && stats.running);
}

static void release(api_server *server)
{
    http_server_free(server->http);          /* which disconnects every generation */
    mr_work_queue_release(&server->workers); /* workers hand theirs back by a wakeup */
    http_wakeup_queue_release(&server->wakeups);
    for (int i = 0; i < 2; i++)
        if (server->signals[i]) event_free(server->signals[i]);
    if (server->loop) event_base_free(server->loop);
}

mr_status api_serve(const http_listener *listener, mr_model *model, mr_engine *engine,
                    const api_options *options, mr_error *err)
{
    api_server server = {*options, model, engine, .started = time(NULL), .listener = *listener};
    http_options http = {
        .max_body = options->max_body,
        .client_timeout = options->client_timeout,
        .on_head = api_route_head,
        .on_body = api_route_body,
        .on_drained = on_drained,
        .write_error = api_route_error,
        .user = &server,
    };
    mr_work_queue_init(&server.workers, MR_MAX_WORKERS, MAX_PARSING_BYTES);
    mr_status status = start(&server, err);
    if (status == MR_OK)
        status = http_server_create(&server.http, server.loop, listener->descriptor, &http, err);
    else
        close(listener->descriptor);

    if (status == MR_OK) {
        printf("Listening on %s\n", listener->url);
        fflush(stdout);
        if (event_base_dispatch(server.loop) < 0)
            status = mr_fail(err, MR_ERR_IO, "the event loop failed");
        if (server.interrupted)
            status =
                mr_fail(err, MR_ERR_IO, "stopped by a second signal, with requests unanswered");
        if (options->quit && is_busy(&server)) options->quit(status, err);
    }
    release(&server);
    return status;
}
