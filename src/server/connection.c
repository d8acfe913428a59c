/* A connection's life outside its answers. evhttp by itself limits only the silence between two
 * bytes, answers bad requests in HTML, and closes so abruptly that a client still sending never
 * sees why. So each connection gets a timer, and an eye on both of its buffers. */
#include "server/connection.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "base/threads.h"
#include "server/problem.h"
#include "server/reserve.h"

static const double IDLE_SECONDS = 120;     /* longer than load balancers keep theirs */
static const double DRAINING_SECONDS = 0.5; /* for a request that was already on its way */
static const double LINGER_SECONDS = 2;

enum { MAX_RECEIVED = 1 << 30, MAX_READ_AHEAD = 64 << 10, STATUS_CLIENT_GONE = 499 };

static struct timeval to_timeval(double seconds)
{
    time_t whole = seconds;
    return (struct timeval){whole, (seconds - whole) * 1e6};
}

static void enter(http_client *client, http_phase phase, double seconds)
{
    struct timeval delay = to_timeval(seconds);
    client->phase = phase;
    client->refusal = 0;
    event_del(client->timer);
    if (phase != HTTP_ANSWERING) event_add(client->timer, &delay);
}

/* Refuses as soon as evhttp's present callback has returned, and before anything is sent. */
static void refuse_soon(http_client *client, int status)
{
    client->refusal = status;
    event_active(client->timer, EV_TIMEOUT, 0);
}

static void begin_receiving(http_client *client)
{
    client->started = mr_now();
    enter(client, HTTP_RECEIVING, client->server->options.client_timeout);
}

void http_connection_rest(http_client *client)
{
    if (evbuffer_get_length(bufferevent_get_input(client->stream)))
        begin_receiving(client);
    else
        enter(client, HTTP_IDLE, client->server->socket ? IDLE_SECONDS : DRAINING_SECONDS);
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *user)
{
    (void)input;
    http_client *client = user;
    http_server *server = client->server;
    if (!change->n_added) return;
    if (client->phase == HTTP_IDLE) begin_receiving(client);
    if (client->phase != HTTP_RECEIVING) return;
    client->received += change->n_added;
    server->received += change->n_added;
    if (server->received > MAX_RECEIVED + server->options.max_body || !http_reserve_refill())
        refuse_soon(client, 503);
}

/* What is written before a request reaches us is "100 Continue", or evhttp's own refusal. */
static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change, void *user)
{
    http_client *client = user;
    char line[sizeof "HTTP/1.1 400"] = "";
    if (client->phase != HTTP_RECEIVING || change->orig_size || change->n_added < sizeof line)
        return;
    memcpy(line, evbuffer_pullup(output, sizeof line), sizeof line - 1);
    int status = strtol(line + strlen("HTTP/1.1"), NULL, 10);
    if (status >= 400) refuse_soon(client, status);
}

static void forget_request(http_client *client)
{
    client->server->received -= client->received;
    client->received = 0;
    client->note[0] = '\0';
}

void http_connection_begin_answer(http_client *client)
{
    /* Keep reading, or a client's leaving would go unseen; but only so far, and not into evhttp,
     * which exits the process if it is given bytes now. */
    bufferevent_data_cb on_write;
    bufferevent_event_cb on_event;
    void *argument;
    bufferevent_getcb(client->stream, NULL, &on_write, &on_event, &argument);
    bufferevent_setcb(client->stream, NULL, on_write, on_event, argument);
    bufferevent_setwatermark(client->stream, EV_READ, 0, MAX_READ_AHEAD);
    bufferevent_enable(client->stream, EV_READ);
    enter(client, HTTP_ANSWERING, 0);
}

void http_connection_end_answer(struct evhttp_request *request, void *user)
{
    (void)request;
    http_client *client = user;
    bufferevent_setwatermark(client->stream, EV_READ, 0, 0);
    forget_request(client);
    http_connection_rest(client);
}

void http_connection_log(http_client *client, int status)
{
    char *peer;
    ev_uint16_t port;
    evhttp_connection_get_peer(client->connection, &peer, &port);
    http_log_write(&client->server->log, peer, client->request ? http_method(client) : "-",
                   client->request ? http_path(client) : "-", status, mr_now() - client->started,
                   client->note);
}

void http_connection_break(http_client *client)
{
    event_active(client->timer, EV_TIMEOUT, 0);
}

static void drop_input(struct bufferevent *stream, void *user)
{
    (void)user;
    evbuffer_drain(bufferevent_get_input(stream), SIZE_MAX);
}

static void end_output(struct bufferevent *stream, void *user)
{
    (void)user;
    shutdown(bufferevent_getfd(stream), SHUT_WR);
}

static void close_now(struct bufferevent *stream, short what, void *user)
{
    (void)stream, (void)what;
    evhttp_connection_free(((http_client *)user)->connection);
}

static api_problem explain(const http_options *options, int status)
{
    api_problem problem = {0};
    if (status == 408)
        api_fail(&problem, status, NULL, "the request did not arrive within %g seconds",
                 options->client_timeout);
    else if (status == 413)
        api_fail(&problem, status, NULL, "the request is larger than the limit of %llu bytes",
                 (unsigned long long)options->max_body);
    else if (status == 503)
        api_fail(&problem, status, NULL, "the server holds as many requests as it can; try again");
    else
        api_fail(&problem, status, NULL,
                 "the request is not valid HTTP/1.1, or its headers are too long");
    return problem;
}

/* Takes the connection from evhttp, answers in the API's form, and lingers. */
static void refuse(http_client *client, int status)
{
    http_connection_log(client, status);
    enter(client, HTTP_LINGERING, LINGER_SECONDS);
    bufferevent_setcb(client->stream, drop_input, end_output, close_now, client);
    drop_input(client->stream, NULL);

    api_problem problem = explain(&client->server->options, status);
    mr_buffer body = {0};
    api_problem_write(&body, &problem);
    const char *text = body.failed ? API_NO_MEMORY : body.data;
    struct evbuffer *output = bufferevent_get_output(client->stream);
    evbuffer_unfreeze(output, true);
    evbuffer_drain(output, SIZE_MAX);
    evbuffer_freeze(output, true);
    evbuffer_add_printf(output,
                        "HTTP/1.1 %d Refused\r\nContent-Type: application/json\r\n"
                        "Content-Length: %zu\r\nConnection: close\r\n\r\n%s",
                        body.failed ? 503 : status, strlen(text), text);
    mr_buffer_release(&body);
    bufferevent_enable(client->stream, EV_READ | EV_WRITE);
}

static void release(http_client *client)
{
    http_server *server = client->server;
    evbuffer_remove_cb(bufferevent_get_input(client->stream), on_input, client);
    evbuffer_remove_cb(bufferevent_get_output(client->stream), on_output, client);
    bufferevent_decref(client->stream);
    event_free(client->timer);
    forget_request(client);
    mr_free(client);
    server->n_clients--;
    if (server->socket)
        evconnlistener_enable(evhttp_bound_socket_get_listener(server->socket));
    else if (!server->n_clients)
        server->options.on_drained(server->options.user);
}

static void on_close(struct evhttp_connection *connection, void *user)
{
    (void)connection;
    http_client *client = user;
    if (client->request) {
        if (client->watcher.on_gone) client->watcher.on_gone(client->watcher.user);
        http_connection_log(client, STATUS_CLIENT_GONE);
        /* evhttp has let go of a request that was not answered, and left it to us. */
        if (!evhttp_request_get_connection(client->request)) evhttp_request_free(client->request);
    }
    client->server->by_descriptor[bufferevent_getfd(client->stream)] = NULL;
    release(client);
}

static bool make_room(http_server *server, size_t descriptor)
{
    if (!mr_reserve(&server->by_descriptor, &server->capacity, descriptor + 1)) return false;
    while (server->n_descriptors <= descriptor)
        server->by_descriptor[server->n_descriptors++] = NULL;
    return true;
}

/* evhttp gives it to its stream's callbacks. NULL if evhttp gave up. */
static struct evhttp_connection *connection_of(struct bufferevent *stream)
{
    void *connection;
    bufferevent_getcb(stream, NULL, NULL, NULL, &connection);
    return connection;
}

static void set_up(http_client *client)
{
    http_server *server = client->server;
    struct evhttp_connection *connection = connection_of(client->stream);
    int descriptor = bufferevent_getfd(client->stream);
    if (!connection || !make_room(server, descriptor)) {
        if (connection) evhttp_connection_free(connection);
        release(client);
        return;
    }
    evbuffer_add_cb(bufferevent_get_input(client->stream), on_input, client);
    evbuffer_add_cb(bufferevent_get_output(client->stream), on_output, client);
    client->connection = connection;
    client->started = mr_now();
    server->by_descriptor[descriptor] = client;
    evhttp_connection_set_closecb(connection, on_close, client);
    setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    struct timeval patience = to_timeval(server->options.client_timeout);
    bufferevent_set_timeouts(client->stream, NULL, &patience); /* a long prefill is no fault */

    if (server->n_clients > server->max_clients)
        refuse(client, 503);
    else
        enter(client, HTTP_IDLE,
              server->socket ? server->options.client_timeout : DRAINING_SECONDS);
}

static void on_timer(evutil_socket_t unused, short what, void *user)
{
    (void)unused, (void)what;
    http_client *client = user;
    if (client->phase == HTTP_ACCEPTED)
        set_up(client);
    else if (client->phase == HTTP_RECEIVING)
        refuse(client, client->refusal ? client->refusal : 408);
    else
        evhttp_connection_free(client->connection);
}

static void turn_away(evutil_socket_t unused, short what, void *stream)
{
    (void)unused, (void)what;
    if (connection_of(stream)) evhttp_connection_free(connection_of(stream));
    bufferevent_decref(stream);
}

struct bufferevent *http_connection_accept(struct event_base *loop, void *server)
{
    struct bufferevent *stream = bufferevent_socket_new(loop, -1, 0);
    bufferevent_incref(stream);
    http_client *client = http_reserve_refill() ? mr_alloc(1, sizeof *client) : NULL;
    if (!client) {
        event_base_once(loop, -1, EV_TIMEOUT, turn_away, stream, NULL);
        return stream;
    }
    *client = (http_client){
        .server = server, .stream = stream, .timer = evtimer_new(loop, on_timer, client)};
    client->server->n_clients++;
    event_active(client->timer, EV_TIMEOUT, 0);
    return stream;
}
