/* Private to http/: the state of the server and of each connection. Calls go one way, from http.c
 * (accepts connections) to connection.c (socket I/O and timeouts) to response.c (buffers the
 * response) to log.c. */
#pragma once

#include <netinet/in.h>
#include <sys/queue.h>

#include "server/http/http.h"

/* These keep a log line below PIPE_BUF even with every byte escaped, so writing cannot block. */
enum { HTTP_LOG_PATH_BYTES = 200, HTTP_LOG_REASON_BYTES = 400 };

typedef enum http_phase {
    HTTP_IDLE,      /* waiting for a request's first byte */
    HTTP_RECEIVING, /* the request has partly arrived */
    HTTP_HANDLING,  /* the request is complete, and the handler has not completed the response */
    HTTP_SENDING,   /* the response is complete, but not all of it has been sent */
    /* Lingering close: input is read and dropped for a while, because closing a socket that has
     * unread input sends a TCP reset, which could destroy the response. */
    HTTP_LINGERING,
} http_phase;

/* One request and its response. It is zeroed before the connection's next request. */
typedef struct http_exchange {
    http_request request;
    double started;    /* when the request's first byte arrived */
    size_t body_bytes; /* its share of the server's `held_bytes` */
    http_watcher watcher;
    mr_buffer headers; /* of the response; they go into `output` when it begins */
    mr_buffer output;
    size_t sent; /* bytes at the start of `output` */
    bool streaming;
    bool idle;       /* the stream has no unsent output, so the deadline is that of on_idle() */
    bool must_close; /* no keep-alive: the connection closes after this response */
    int n_probes;    /* see http_write_probe(); a stream's next output resets it */
    double next_probe_at;
    char note[192], reason[HTTP_LOG_REASON_BYTES]; /* for the access log */
} http_exchange;

struct http_connection {
    http_server *server;
    LIST_ENTRY(http_connection) link;
    int descriptor;
    char peer[INET6_ADDRSTRLEN];
    struct event *socket;   /* edge-triggered */
    struct event *io_timer; /* schedules I/O that no socket event will trigger */
    struct event *deadline; /* the current phase's timeout */
    http_phase phase;
    short poll_events;   /* what poll() reported at the last socket event */
    bool broken;         /* a timer could not be set, for lack of memory; the next I/O closes it */
    double linger_until; /* from then on, more input does not prolong a lingering close */
    http_exchange exchange;
};

struct http_server {
    http_options options;
    struct event_base *loop;
    struct event *listener; /* NULL once draining */
    LIST_HEAD(, http_connection) connections;
    size_t n_connections, max_connections;
    bool out_of_descriptors;  /* so new connections wait in the backlog until one closes */
    uint64_t held_bytes;      /* in the bodies of requests whose responses are not yet sent */
    size_t dropped_log_lines; /* since the last that standard error had room for */
};

static inline void http_set_timer(http_connection *conn, struct event *timer, double seconds)
{
    const struct timeval delay = http_timeval(seconds);
    if (event_add(timer, &delay) == 0) return;
    conn->broken = true;
    event_active(conn->io_timer, EV_TIMEOUT, 0);
}

/* Has the connection do I/O in the event loop's next iteration. A timer, unlike event_active(),
 * lets the loop poll the other sockets first. */
static inline void http_schedule_io(http_connection *conn)
{
    http_set_timer(conn, conn->io_timer, 0);
}

static inline void http_set_phase(http_connection *conn, http_phase phase)
{
    conn->phase = phase;
    event_del(conn->deadline);
    http_schedule_io(conn);
}

/* ---- connection.c ---------------------------------------------------------------------------- */

/* Takes ownership of an accepted socket. */
void http_connection_open(http_server *server, int descriptor, const char *peer);
void http_connection_close(http_connection *conn);

/* Shortens an idle connection's timeout, because the server has begun to drain. */
void http_connection_drain(http_connection *conn);

/* ---- log.c ----------------------------------------------------------------------------------- */

/* Writes the current request's line in the access log. */
void http_log_exchange(http_connection *conn, int status);

/* ---- response.c ------------------------------------------------------------------------------ */

enum { HTTP_MAX_PROBES = sizeof "HTTP/1.1 " - 1 };

/* Queues a probe, and sets `next_probe_at`. A probe is one byte, sent to learn whether the client
 * has disconnected, that changes nothing in the response, whatever that turns out to be. */
void http_write_probe(http_connection *conn);
