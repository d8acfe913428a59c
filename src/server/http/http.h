/* An HTTP/1.1 server on a libevent event loop, with keep-alive and server-sent events (SSE). It
 * knows nothing of the API that it serves.
 *
 * Every function here must be called on the event loop's thread. Those that take a connection never
 * run a handler or a watcher before they return, so callers need not be reentrant. */
#pragma once

#include <event2/event.h>

#include "server/http/request.h"

typedef struct http_server http_server;

/* A client's connection. A handler may use it until the response to the current request is
 * complete, or until its watcher's on_disconnect() is called. */
typedef struct http_connection http_connection;

typedef struct http_options {
    uint64_t max_body;     /* bytes */
    double client_timeout; /* seconds to send a whole request, or to read more of a response */
    /* The request line and headers have arrived. If this responds, the body is discarded. */
    void (*on_head)(void *user, http_connection *conn);
    /* Otherwise this is called once the body has arrived. It responds now or later. */
    void (*on_body)(void *user, http_connection *conn);
    void (*on_drained)(void *user); /* after http_server_drain(), when no connection is left */
    /* Appends an error's JSON body to `out`. The request may be incomplete, or not have begun. */
    void (*write_error)(mr_buffer *out, const http_request *request, const http_error *error);
    void *user;
} http_options;

/* Listens on a bound socket, which the server owns from now on, even on failure. */
mr_status http_server_create(http_server **out, struct event_base *loop, int descriptor,
                             const http_options *options, mr_error *err);
void http_server_free(http_server *server);

/* Begins a graceful shutdown: stops listening, and closes each connection after its response. */
void http_server_drain(http_server *server);

static inline struct timeval http_timeval(double seconds)
{
    time_t whole = seconds;
    return (struct timeval){whole, (seconds - whole) * 1e6};
}

/* ---- The current request --------------------------------------------------------------------- */

const http_request *http_request_of(const http_connection *conn);
mr_buffer http_take_body(http_connection *conn); /* the caller releases it */

/* Callbacks for a handler that responds later. They end when the response is complete. */
typedef struct http_watcher {
    void (*on_disconnect)(void *user);
    void (*on_flushed)(void *user); /* a stream has no unsent output left */
    void (*on_idle)(void *user);    /* and has had none for some seconds; this repeats */
    void *user;
} http_watcher;

void http_watch(http_connection *conn, http_watcher watcher);

/* Appends to the request's line in the access log. The text is not escaped, so it must not come
 * from the client. */
void http_log_append(http_connection *conn, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Logs why the request failed; the first reason stays. It may quote the client. */
void http_log_reason(http_connection *conn, const char *reason);

/* ---- The response ---------------------------------------------------------------------------- */

void http_set_header(http_connection *conn, const char *name, const char *value);

/* Sends a complete response, and releases `body`. A NULL `type` means JSON. If `body` ran out of
 * memory, a 503 is sent instead. */
void http_respond(http_connection *conn, int status, const char *type, mr_buffer *body);

/* Sends an error as the complete response, and logs its message. */
void http_respond_error(http_connection *conn, const http_error *error);

/* A 200 response as an SSE stream. The caller formats the events, and writing empties its buffer.
 * If `last` ran out of memory, the connection is closed without the stream's proper end. */
void http_stream_begin(http_connection *conn);
void http_stream_write(http_connection *conn, mr_buffer *piece);
void http_stream_end(http_connection *conn, mr_buffer *last);

/* Bytes of output that the socket has not accepted yet. Nothing here limits them: whoever writes a
 * stream must apply back-pressure. */
size_t http_unsent(const http_connection *conn);
