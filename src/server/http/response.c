/* The handler's side of a connection: its request, its line in the access log, and its response.
 * Output is only buffered here; connection.c sends it. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/threads.h"
#include "server/http/connection.h"

static const char STATUS_LINE_START[] = "HTTP/1.1 ";
static const double FIRST_PROBE_SECONDS = 0.25; /* the interval doubles with each probe */

const http_request *http_request_of(const http_connection *conn)
{
    return &conn->exchange.request;
}

mr_buffer http_take_body(http_connection *conn)
{
    mr_buffer body = conn->exchange.request.body;
    conn->exchange.request.body = (mr_buffer){0};
    mr_buffer_append(&body, "", 0); /* so that an empty body has `data` too */
    return body;
}

void http_watch(http_connection *conn, http_watcher watcher)
{
    conn->exchange.watcher = watcher;
}

void http_log_append(http_connection *conn, const char *format, ...)
{
    char *note = conn->exchange.note;
    size_t used = strlen(note);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(note + used, sizeof conn->exchange.note - used, format, arguments);
    va_end(arguments);
}

void http_log_reason(http_connection *conn, const char *reason)
{
    char *kept = conn->exchange.reason;
    if (!*kept) snprintf(kept, HTTP_LOG_REASON_BYTES, "%.*s", HTTP_LOG_REASON_BYTES - 1, reason);
}

static void complete(http_connection *conn, int status)
{
    http_log_exchange(conn, status);
    http_set_phase(conn, HTTP_SENDING);
}

size_t http_unsent(const http_connection *conn)
{
    return conn->exchange.output.length - conn->exchange.sent;
}

/* Before the response begins, a probe is the next byte of "HTTP/1.1 ", with which every response
 * starts. In a stream it is a leading zero of the next chunk's size; or, as HTTP/1.0 has no chunked
 * encoding, an empty line between SSE events. */
void http_write_probe(http_connection *conn)
{
    http_exchange *exchange = &conn->exchange;
    char in_stream = exchange->request.is_1_0 ? '\n' : '0';
    mr_buffer_append_byte(&exchange->output,
                          exchange->streaming ? in_stream : STATUS_LINE_START[exchange->n_probes]);
    exchange->next_probe_at = mr_now() + FIRST_PROBE_SECONDS * (1 << exchange->n_probes++);
}

/* ---- Status line and headers ----------------------------------------------------------------- */

void http_set_header(http_connection *conn, const char *name, const char *value)
{
    mr_buffer_printf(&conn->exchange.headers, "%s: %s\r\n", name, value);
}

static const char *reason_phrase(int status)
{
    switch (status) {
    case 200: return "OK";
    case 204: return "No Content";
    case 400: return "Bad Request";
    case 401: return "Unauthorized";
    case 403: return "Forbidden";
    case 404: return "Not Found";
    case 405: return "Method Not Allowed";
    case 408: return "Request Timeout";
    case 413: return "Content Too Large";
    case 415: return "Unsupported Media Type";
    case 417: return "Expectation Failed";
    case 503: return "Service Unavailable";
    case 505: return "HTTP Version Not Supported";
    default: return "Internal Server Error";
    }
}

static void write_head(http_connection *conn, int status, const char *type)
{
    http_exchange *exchange = &conn->exchange;
    const http_request *request = &exchange->request;
    /* A body that has not been read must never be taken for the next request. */
    exchange->must_close |=
        request->stage != HTTP_COMPLETE || !request->keep_alive || !conn->server->listener;
    if (exchange->must_close || request->is_1_0)
        http_set_header(conn, "Connection", exchange->must_close ? "close" : "keep-alive");
    char date[32];
    evutil_date_rfc1123(date, sizeof date, NULL);
    http_set_header(conn, "Date", date);
    http_set_header(conn, "Content-Type", type);
    http_set_header(conn, "X-Content-Type-Options", "nosniff");

    exchange->output.failed |= exchange->headers.failed;
    if (exchange->output.failed) return;
    mr_buffer_printf(&exchange->output, "%s%d %s\r\n%s\r\n", STATUS_LINE_START + exchange->n_probes,
                     status, reason_phrase(status), exchange->headers.data);
}

/* ---- Responses that are not streamed --------------------------------------------------------- */

void http_respond(http_connection *conn, int status, const char *type, mr_buffer *body)
{
    http_exchange *exchange = &conn->exchange;
    mr_buffer_release(&exchange->request.body);
    if (body->failed) {
        mr_buffer_release(body);
        http_log_reason(conn, HTTP_NO_MEMORY);
        http_error error = {503, .message = HTTP_NO_MEMORY "; try again"};
        conn->server->options.write_error(body, &exchange->request, &error);
        exchange->output.failed |= body->failed; /* which closes the connection */
        status = 503, type = NULL;
    }
    if (status == 503) http_set_header(conn, "Retry-After", "1");
    if (status != 204)
        mr_buffer_printf(&exchange->headers, "Content-Length: %zu\r\n", body->length);
    write_head(conn, status, type ? type : "application/json");
    if (strcmp(exchange->request.method, "HEAD") != 0)
        mr_buffer_append(&exchange->output, body->data, body->length);
    mr_buffer_release(body);
    complete(conn, status);
}

void http_respond_error(http_connection *conn, const http_error *error)
{
    mr_buffer body = {0};
    conn->server->options.write_error(&body, &conn->exchange.request, error);
    http_log_reason(conn, error->message);
    http_respond(conn, error->status, NULL, &body);
}

/* ---- SSE streams ----------------------------------------------------------------------------- */

static void flush(http_connection *conn)
{
    conn->exchange.n_probes = 0;
    conn->exchange.next_probe_at = mr_now() + FIRST_PROBE_SECONDS;
    http_schedule_io(conn);
}

void http_stream_begin(http_connection *conn)
{
    http_exchange *exchange = &conn->exchange;
    exchange->streaming = true;
    if (exchange->request.is_1_0)
        exchange->must_close = true; /* the stream ends with its connection */
    else
        http_set_header(conn, "Transfer-Encoding", "chunked");
    http_set_header(conn, "Cache-Control", "no-cache");
    http_set_header(conn, "X-Accel-Buffering", "no"); /* for nginx */
    write_head(conn, 200, "text/event-stream; charset=utf-8");
    flush(conn);
}

/* One chunk of the chunked transfer encoding. An empty chunk ends the stream. */
static void write_chunk(http_exchange *exchange, const char *data, size_t length)
{
    bool chunked = !exchange->request.is_1_0;
    if (chunked) mr_buffer_printf(&exchange->output, "%zx\r\n", length);
    mr_buffer_append(&exchange->output, data, length);
    if (chunked) mr_buffer_append_string(&exchange->output, "\r\n");
}

void http_stream_write(http_connection *conn, mr_buffer *piece)
{
    if (!piece->length) return;
    write_chunk(&conn->exchange, piece->data, piece->length);
    mr_buffer_truncate(piece, 0);
    flush(conn);
}

void http_stream_end(http_connection *conn, mr_buffer *last)
{
    conn->exchange.output.failed |= last->failed;
    http_stream_write(conn, last);
    write_chunk(&conn->exchange, "", 0);
    complete(conn, 200);
}
