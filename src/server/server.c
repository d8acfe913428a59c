#include "server/server.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "server/routes.h"
#include "server/state.h"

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
    http_server_free(server.http); /* which abandons every generation */
    api_server_release(&server);
    return status;
}
