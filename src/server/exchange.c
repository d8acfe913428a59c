#include "server/exchange.h"

#include <inttypes.h>

static void log_generation(const api_generation *gen)
{
    if (!gen->started) return;
    http_log_append(gen->client, " id=%s prompt=%" PRId64 " cached=%" PRId64 " generated=%" PRId64,
                    gen->id, gen->usage.prompt, gen->usage.cached, gen->usage.generated);
    if (!gen->stream || !gen->error.status) return;
    http_log_append(gen->client, " failed=%d", gen->error.status); /* the status sent was 200 */
    http_log_reason(gen->client, gen->error.message);
}

static void respond(api_generation *gen)
{
    log_generation(gen);
    if (gen->started && gen->stream)
        http_stream_end(gen->client, &gen->output);
    else if (gen->error.status)
        http_respond_error(gen->client, &gen->error);
    else
        http_respond(gen->client, 200, NULL, &gen->output);
}

static void begin_stream(api_generation *gen)
{
    http_stream_begin(gen->client);
}

static void write_stream(api_generation *gen)
{
    http_stream_write(gen->client, &gen->output);
}

static size_t unsent(const api_generation *gen)
{
    return http_unsent(gen->client);
}

static const api_transport HTTP = {respond, begin_stream, write_stream, unsent};

static void on_disconnect(void *gen)
{
    log_generation(gen);
    api_generation_abandon(gen);
}

void api_exchange_start(api_server *server, http_connection *conn, const api_adapter *adapter)
{
    api_generation *gen = api_generation_start(server, adapter, http_take_body(conn), &HTTP, conn);
    if (gen)
        http_watch(conn,
                   (http_watcher){on_disconnect, api_generation_resume, api_generation_idle, gen});
    else
        http_respond_error(conn, &(http_error){503, .message = HTTP_OVERLOADED});
}
