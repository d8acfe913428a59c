/* A connection's state machine: it reads one request, waits for the handler, sends the response,
 * and with keep-alive begins again.
 *
 * All socket I/O happens in do_io(), a bounded amount at a time so that no client holds up the
 * rest. Pipelined requests wait in the kernel's receive buffer, which bounds them. */
#include "server/http/connection.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/threads.h"

static const double KEEP_ALIVE_SECONDS = 120; /* longer than load balancers keep idle connections */
static const double DRAINING_SECONDS = 0.5;   /* lets in a request that was already on its way */
static const double LINGER_SECONDS = 2;
static const double IDLE_STREAM_SECONDS = 2;

enum { MAX_HELD_BYTES = 1 << 30, MAX_READ_BYTES = 64 << 10 };
enum { STATUS_DISCONNECTED = 499 }; /* nginx's; it appears only in the log */

static void set_idle_timeout(http_connection *conn, double seconds)
{
    http_set_timer(conn, conn->deadline, conn->server->listener ? seconds : DRAINING_SECONDS);
}

static void await_request(http_connection *conn, double seconds)
{
    http_set_phase(conn, HTTP_IDLE);
    set_idle_timeout(conn, seconds);
}

void http_connection_drain(http_connection *conn)
{
    if (conn->phase == HTTP_IDLE) await_request(conn, DRAINING_SECONDS);
}

static void end_exchange(http_connection *conn)
{
    http_exchange *exchange = &conn->exchange;
    conn->server->held_bytes -= exchange->body_bytes;
    http_request_release(&exchange->request);
    mr_buffer_release(&exchange->headers);
    mr_buffer_release(&exchange->output);
    *exchange = (http_exchange){0};
}

/* ---- Receiving ------------------------------------------------------------------------------- */

static bool body_fits(http_connection *conn, http_error *error)
{
    http_server *server = conn->server;
    const http_request *request = &conn->exchange.request;
    server->held_bytes += request->body.length - conn->exchange.body_bytes;
    conn->exchange.body_bytes = request->body.length;
    uint64_t limit = server->options.max_body;
    if (request->body.length > limit || request->remaining > limit - request->body.length)
        http_fail(error, 413, NULL, "the request is larger than the limit of %llu bytes",
                  (unsigned long long)limit);
    if (server->held_bytes > MAX_HELD_BYTES + limit) http_fail(error, 503, NULL, HTTP_OVERLOADED);
    return !error->status;
}

/* Calls whichever handlers are due, after more has arrived of a request whose head is complete. */
static void dispatch(http_connection *conn, bool head_is_new, http_error *error)
{
    const http_options *options = &conn->server->options;
    const http_request *request = &conn->exchange.request;
    if (head_is_new) options->on_head(options->user, conn);
    if (conn->phase != HTTP_RECEIVING || !body_fits(conn, error)) return;
    if (request->stage == HTTP_COMPLETE) {
        http_set_phase(conn, HTTP_HANDLING);
        options->on_body(options->user, conn);
    } else if (head_is_new && request->expects_continue) {
        mr_buffer_append_string(&conn->exchange.output, "HTTP/1.1 100 Continue\r\n\r\n");
    }
}

/* This and the other steps of do_io() return whether the connection stays open. Input is peeked at
 * first, so that only the bytes of the current request leave the socket. */
static bool receive(http_connection *conn)
{
    http_request *request = &conn->exchange.request;
    char data[MAX_READ_BYTES];
    ssize_t length = recv(conn->descriptor, data, sizeof data, MSG_PEEK);
    if (length < 0) return errno == EAGAIN;
    if (!length && conn->phase == HTTP_IDLE) return false;

    http_error error = {0};
    bool had_head = request->stage >= HTTP_BODY;
    size_t taken = http_request_parse(request, data, length, &error);
    if (taken && recv(conn->descriptor, data, taken, 0) != (ssize_t)taken) return false;
    http_schedule_io(conn);
    if (request->stage == HTTP_FIRST_BYTE) return true;
    if (conn->phase == HTTP_IDLE) {
        conn->phase = HTTP_RECEIVING;
        conn->exchange.started = mr_now();
        http_set_timer(conn, conn->deadline, conn->server->options.client_timeout);
    }
    if (!length) http_fail(&error, 400, NULL, "the connection ended before the request did");
    if (!error.status && request->stage >= HTTP_BODY) dispatch(conn, !had_head, &error);
    if (error.status) {
        conn->exchange.must_close = true;
        http_respond_error(conn, &error);
    }
    return true;
}

/* ---- Sending --------------------------------------------------------------------------------- */

static bool send_output(http_connection *conn)
{
    http_exchange *exchange = &conn->exchange;
    if (conn->broken || exchange->output.failed) return false;
    if (!http_unsent(conn)) return true;
    ssize_t length = send(conn->descriptor, exchange->output.data + exchange->sent,
                          http_unsent(conn), MSG_NOSIGNAL);
    if (length < 0 && errno != EAGAIN) return false;
    if (length > 0) exchange->sent += length;
    if (exchange->sent >= http_unsent(conn)) { /* only then, so that copying stays linear */
        mr_buffer_drop_front(&exchange->output, exchange->sent);
        exchange->sent = 0;
    }
    if (conn->phase == HTTP_RECEIVING) return true;

    /* The timeout runs only while output is unsent: a long prefill is not the client's fault. */
    bool was_idle = exchange->idle;
    exchange->idle = !http_unsent(conn) && conn->phase == HTTP_HANDLING && exchange->streaming;
    if (exchange->idle) {
        http_set_timer(conn, conn->deadline, IDLE_STREAM_SECONDS);
        exchange->watcher.on_flushed(exchange->watcher.user);
    } else if (!http_unsent(conn)) {
        event_del(conn->deadline);
    } else if (length > 0 || was_idle || !evtimer_pending(conn->deadline, NULL)) {
        http_set_timer(conn, conn->deadline, conn->server->options.client_timeout);
    }
    return true;
}

/* Watches for a disconnect while the handler works. The end of input may mean that the client has
 * gone, or only that it has half-closed and still awaits the response. Sending a probe tells them
 * apart, because a closed socket replies with a TCP reset. Probes are repeated, as the client may
 * leave later or be behind a tunnel; after the last, TCP keepalive takes over. */
static bool detect_disconnect(http_connection *conn)
{
    http_exchange *exchange = &conn->exchange;
    if (conn->poll_events & (POLLERR | POLLHUP)) return false;
    if (!(conn->poll_events & POLLRDHUP) || http_unsent(conn) ||
        exchange->n_probes == HTTP_MAX_PROBES)
        return true;
    double wait = exchange->next_probe_at - mr_now();
    if (wait <= 0) http_write_probe(conn);
    http_set_timer(conn, conn->io_timer, wait > 0 ? wait : 0);
    return true;
}

static bool finish_response(http_connection *conn)
{
    if (conn->exchange.output.failed) return false;
    if (http_unsent(conn)) return true;
    bool must_close = conn->exchange.must_close;
    end_exchange(conn);
    if (!must_close) {
        await_request(conn, KEEP_ALIVE_SECONDS);
        return true;
    }
    http_set_phase(conn, HTTP_LINGERING);
    set_idle_timeout(conn, LINGER_SECONDS);
    conn->linger_until = mr_now() + conn->server->options.client_timeout;
    return shutdown(conn->descriptor, SHUT_WR) == 0;
}

/* Discards input in a lingering close. Many clients read nothing until they have sent the whole
 * body, however early the request was refused. */
static bool linger(http_connection *conn)
{
    char data[MAX_READ_BYTES];
    ssize_t length = recv(conn->descriptor, data, sizeof data, 0);
    if (length <= 0) return length < 0 && errno == EAGAIN;
    if (mr_now() < conn->linger_until) set_idle_timeout(conn, LINGER_SECONDS);
    http_schedule_io(conn);
    return true;
}

/* ---- libevent callbacks ---------------------------------------------------------------------- */

static bool advance(http_connection *conn)
{
    switch (conn->phase) {
    case HTTP_HANDLING: return detect_disconnect(conn);
    case HTTP_SENDING: return finish_response(conn);
    case HTTP_LINGERING: return linger(conn);
    default: return receive(conn);
    }
}

static void do_io(evutil_socket_t unused, short what, void *conn)
{
    (void)unused, (void)what;
    if (!send_output(conn) || !advance(conn)) http_connection_close(conn);
}

static void on_socket(evutil_socket_t descriptor, short what, void *user)
{
    struct pollfd socket = {descriptor, POLLRDHUP, 0};
    poll(&socket, 1, 0);
    ((http_connection *)user)->poll_events = socket.revents;
    do_io(descriptor, what, user);
}

static void on_deadline(evutil_socket_t unused, short what, void *user)
{
    (void)unused, (void)what;
    http_connection *conn = user;
    if (conn->phase == HTTP_HANDLING && conn->exchange.idle) {
        http_set_timer(conn, conn->deadline, IDLE_STREAM_SECONDS);
        conn->exchange.watcher.on_idle(conn->exchange.watcher.user);
        return;
    }
    if (conn->phase != HTTP_RECEIVING) {
        if (http_unsent(conn)) http_log_reason(conn, "the client stopped reading");
        http_connection_close(conn);
        return;
    }
    http_error error = {0};
    http_fail(&error, 408, NULL, "the request did not arrive within %g seconds",
              conn->server->options.client_timeout);
    http_respond_error(conn, &error);
}

void http_connection_open(http_server *server, int descriptor, const char *peer)
{
    http_connection *conn = mr_alloc(1, sizeof *conn);
    if (!conn) {
        close(descriptor);
        return;
    }
    *conn = (http_connection){
        .server = server,
        .descriptor = descriptor,
        .socket = event_new(server->loop, descriptor, EV_READ | EV_WRITE | EV_ET | EV_PERSIST,
                            on_socket, conn),
        .io_timer = evtimer_new(server->loop, do_io, conn),
        .deadline = evtimer_new(server->loop, on_deadline, conn),
        .exchange.started = mr_now(),
    };
    snprintf(conn->peer, sizeof conn->peer, "%s", peer);
    LIST_INSERT_HEAD(&server->connections, conn, link);
    server->n_connections++;
    if (!conn->socket || !conn->io_timer || !conn->deadline || event_add(conn->socket, NULL)) {
        http_connection_close(conn);
    } else if (server->n_connections > server->max_connections) {
        http_respond_error(conn, &(http_error){503, .message = HTTP_OVERLOADED});
    } else {
        await_request(conn, server->options.client_timeout);
    }
}

void http_connection_close(http_connection *conn)
{
    http_server *server = conn->server;
    if (conn->phase == HTTP_HANDLING) {
        http_watcher watcher = conn->exchange.watcher;
        if (watcher.on_disconnect) watcher.on_disconnect(watcher.user);
        http_log_exchange(conn, STATUS_DISCONNECTED);
    }
    end_exchange(conn);
    struct event *events[] = {conn->socket, conn->io_timer, conn->deadline};
    for (size_t i = 0; i < MR_COUNT(events); i++)
        if (events[i]) event_free(events[i]);
    close(conn->descriptor);
    LIST_REMOVE(conn, link);
    mr_free(conn);
    server->n_connections--;
    if (server->listener && server->out_of_descriptors) event_active(server->listener, EV_READ, 0);
    if (!server->listener && !server->n_connections)
        server->options.on_drained(server->options.user);
}
