/* What http.c, which answers requests, shares with connection.c, which minds the time between. */
#pragma once

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <event2/listener.h>

#include "server/http.h"
#include "server/log.h"

typedef enum http_phase {
    HTTP_ACCEPTED, /* evhttp has yet to set the connection up */
    HTTP_IDLE,
    HTTP_RECEIVING,
    HTTP_ANSWERING, /* until the last byte of the answer has been sent */
    HTTP_LINGERING, /* refused; what still arrives is dropped, so that the refusal is not reset */
} http_phase;

struct http_client {
    http_server *server;
    struct bufferevent *stream;
    struct evhttp_connection *connection;
    struct event *timer; /* ends the phase */
    http_phase phase;
    int refusal;     /* the status to refuse with when the timer fires; or 0 */
    size_t received; /* bytes of this request */
    double started;  /* when its first came */

    struct evhttp_request *request; /* until the answer is complete */
    http_watcher watcher;
    char note[192];
};

struct http_server {
    http_options options;
    struct event_base *loop;
    struct evhttp *evhttp;
    struct evhttp_bound_socket *socket; /* NULL once draining */
    struct evbuffer *scratch;
    http_client **by_descriptor;
    size_t n_descriptors, capacity;
    size_t n_clients, max_clients;
    uint64_t received; /* by all clients whose requests are not yet answered */
    http_log log;
};

/* For evhttp_set_bevcb(), which is evhttp's only word of a new connection. */
struct bufferevent *http_connection_accept(struct event_base *loop, void *server);

/* evhttp has a whole request; and, as its completion callback, has sent a whole answer. */
void http_connection_begin_answer(http_client *client);
void http_connection_end_answer(struct evhttp_request *request, void *user);

/* Restarts the wait for a request, which is short once the server drains. */
void http_connection_rest(http_client *client);

/* Closes in the middle of an answer, as soon as the present callback has returned. */
void http_connection_break(http_client *client);

/* Writes the line for the request at hand. */
void http_connection_log(http_client *client, int status);
