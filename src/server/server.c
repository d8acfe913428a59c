#include "server/server.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "server/routes.h"
#include "server/state.h"

static const double CHECK_SECONDS = 1; /* between two looks at the engine */
/* After the engine has failed, the port stays open this long, so that a router sees the 503 of
 * /health. Slow clients then have until LAST_SECONDS after the failure to read their errors. */
static const double FAILED_SECONDS = 2, LAST_SECONDS = 5;

static void on_drain_due(evutil_socket_t unused, short what, void *user)
{
    (void)unused, (void)what;
    http_server_drain(((api_server *)user)->http);
}

/* /health gives 503 from now on, and the port closes after `seconds`. */
static void begin_draining(api_server *server, double seconds)
{
    if (server->draining) return;
    server->draining = true;
    const struct timeval delay = http_timeval(seconds);
    if (seconds == 0 || event_add(server->drain_timer, &delay) != 0)
        http_server_drain(server->http);
}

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
    begin_draining(server, server->options.drain_delay);
}

static mr_status check_engine(const api_server *server, mr_error *err)
{
    return mr_engine_read_stats(&(mr_engine_stats){.size = sizeof(mr_engine_stats)}, server->engine,
                                err);
}

/* An engine never recovers, and its ranks may fail while no request runs. */
static void on_check_due(evutil_socket_t unused, short what, void *user)
{
    (void)unused, (void)what;
    api_server *server = user;
    if (check_engine(server, NULL) == MR_OK) return;
    event_del(server->check_timer);
    begin_draining(server, FAILED_SECONDS);
    const struct timeval last = http_timeval(LAST_SECONDS);
    if (event_base_loopexit(server->loop, &last) != 0) event_base_loopbreak(server->loop);
}

static mr_status start_timers(api_server *server, mr_error *err)
{
    const struct timeval period = http_timeval(CHECK_SECONDS);
    server->drain_timer = evtimer_new(server->loop, on_drain_due, server);
    server->check_timer = event_new(server->loop, -1, EV_PERSIST, on_check_due, server);
    if (server->drain_timer && server->check_timer && event_add(server->check_timer, &period) == 0)
        return MR_OK;
    return mr_fail_memory(err);
}

static void on_drained(void *user)
{
    event_base_loopbreak(((api_server *)user)->loop);
}

/* Whether releasing the server or freeing the engine would wait: neither a worker thread nor an
 * engine step can be interrupted. */
static bool is_busy(const api_server *server)
{
    mr_engine_stats stats = {.size = sizeof stats};
    return server->n_parsing ||
           (mr_engine_read_stats(&stats, server->engine, NULL) == MR_OK && stats.running);
}

mr_status api_serve(const http_listener *listener, mr_model *model, mr_engine *engine,
                    const api_options *options, mr_error *err)
{
    api_server server;
    http_options http = {
        .max_body = options->max_body,
        .client_timeout = options->client_timeout,
        .on_head = api_route_head,
        .on_body = api_route_body,
        .on_drained = on_drained,
        .write_error = api_route_error,
        .user = &server,
    };
    signal(SIGPIPE, SIG_IGN);
    mr_status status = api_server_init(&server, model, engine, options, on_signal, &server, err);
    server.listener = *listener;
    if (status == MR_OK) status = start_timers(&server, err);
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
        mr_error fault;
        if (check_engine(&server, &fault) != MR_OK) status = mr_fail_again(err, &fault);
        if (options->quit && is_busy(&server)) options->quit(status, err);
    }
    http_server_free(server.http); /* which abandons every generation */
    api_server_release(&server);
    return status;
}
