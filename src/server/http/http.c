/* The HTTP server's life: listening, accepting connections, and draining. */
#include "server/http/http.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "server/http/connection.h"

enum {
    MAX_CONNECTIONS = 16384,
    SPARE_DESCRIPTORS = 128, /* for the engine, and for the 503s to surplus connections */
    BACKLOG = 4096,
    KEEPALIVE_SECONDS = 15,
};

/* Accepts until the backlog is empty, as the listener is edge-triggered. That also keeps the event
 * loop from spinning while accept() fails for lack of descriptors. */
static void accept_all(evutil_socket_t listener, short what, void *user)
{
    (void)what;
    http_server *server = user;
    for (;;) {
        struct sockaddr_storage address;
        socklen_t size = sizeof address;
        int descriptor =
            accept4(listener, (struct sockaddr *)&address, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (descriptor < 0 && errno == ECONNABORTED) continue;
        if (descriptor < 0) break;
        char peer[INET6_ADDRSTRLEN] = "-";
        getnameinfo((struct sockaddr *)&address, size, peer, sizeof peer, NULL, 0, NI_NUMERICHOST);
        http_connection_open(server, descriptor, peer);
    }
    server->out_of_descriptors = errno != EAGAIN;
}

/* Returns the number of connections that the raised limit allows. */
static size_t raise_descriptor_limit(void)
{
    struct rlimit limit = {1024, 1024};
    getrlimit(RLIMIT_NOFILE, &limit);
    struct rlimit raised = {limit.rlim_max, limit.rlim_max};
    if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
    return MR_MIN(MAX_CONNECTIONS,
                  MR_MAX(limit.rlim_cur, 2 * SPARE_DESCRIPTORS) - SPARE_DESCRIPTORS);
}

/* Accepted sockets inherit these. TCP keepalive detects a client that vanished without closing. */
static void set_socket_options(int descriptor)
{
    setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(descriptor, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, &(int){KEEPALIVE_SECONDS}, sizeof(int));
    setsockopt(descriptor, IPPROTO_TCP, TCP_KEEPINTVL, &(int){KEEPALIVE_SECONDS}, sizeof(int));
}

static mr_status start(http_server *server, int descriptor, mr_error *err)
{
    server->options.max_body = MR_MIN(server->options.max_body, (uint64_t)INT32_MAX);
    server->max_connections = raise_descriptor_limit();
    set_socket_options(descriptor);
    if (listen(descriptor, BACKLOG) != 0)
        return mr_fail(err, MR_ERR_IO, "cannot listen: %s", strerror(errno));
    server->listener =
        event_new(server->loop, descriptor, EV_READ | EV_ET | EV_PERSIST, accept_all, server);
    if (server->listener && event_add(server->listener, NULL) == 0) return MR_OK;
    if (server->listener) event_free(server->listener);
    return mr_fail_memory(err);
}

mr_status http_server_create(http_server **out, struct event_base *loop, int descriptor,
                             const http_options *options, mr_error *err)
{
    http_server *server = mr_alloc(1, sizeof *server);
    if (server) *server = (http_server){.options = *options, .loop = loop};
    mr_status status = server ? start(server, descriptor, err) : mr_fail_memory(err);
    *out = status == MR_OK ? server : NULL;
    if (status == MR_OK) return MR_OK;
    close(descriptor);
    mr_free(server);
    return status;
}

static void stop_listening(http_server *server)
{
    int descriptor = event_get_fd(server->listener);
    event_free(server->listener);
    server->listener = NULL;
    close(descriptor);
}

void http_server_free(http_server *server)
{
    if (!server) return;
    if (server->listener) stop_listening(server);
    while (server->n_connections) http_connection_close(LIST_FIRST(&server->connections));
    mr_free(server);
}

void http_server_drain(http_server *server)
{
    /* Closing the socket resets the connections that wait in its backlog, so accept those first. */
    accept_all(event_get_fd(server->listener), EV_READ, server);
    stop_listening(server);
    for (http_connection *at = LIST_FIRST(&server->connections); at; at = LIST_NEXT(at, link))
        http_connection_drain(at);
    if (!server->n_connections) server->options.on_drained(server->options.user);
}
