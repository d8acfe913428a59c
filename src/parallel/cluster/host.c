/* Machine 0's side of the rendezvous. Anyone may connect, so no connection is waited for, all have
 * a deadline, and when there are too many, the one that has proved least gives way. */
#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "parallel/cluster/hello.h"
#include "parallel/cluster/rendezvous.h"

/* So that a flood of new connections cannot push one out before its first message is read. */
enum { MAX_CALLERS = 128, ACCEPTS_IN_A_ROUND = 8, ROUND_MILLISECONDS = 250 };

typedef struct caller {
    mr_connection connection;
    double deadline;
    bool is_refused; /* and has yet to hang up */
} caller;

typedef struct host {
    const mr_rendezvous *rendezvous;
    mr_tunnel **tunnels;
    int32_t n_missing;
    int listener;
    caller callers[MAX_CALLERS];
    mr_error last_refusal;
} host;

static int listen_at(const struct addrinfo *address)
{
    int listener = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (listener < 0) return -1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (address->ai_family == AF_INET6)
        setsockopt(listener, IPPROTO_IPV6, IPV6_V6ONLY, &(int){1}, sizeof(int));
    if (bind(listener, address->ai_addr, address->ai_addrlen) == 0 &&
        listen(listener, SOMAXCONN) == 0)
        return listener;
    int cause = errno;
    close(listener);
    errno = cause;
    return -1;
}

static mr_status start_listening(host *self, mr_error *err)
{
    for (const struct addrinfo *at = self->rendezvous->addresses; at; at = at->ai_next)
        if ((self->listener = listen_at(at)) >= 0) return MR_OK;
    return mr_fail(err, MR_ERR_IO, "cannot listen at %s: %s; %s", self->rendezvous->place,
                   strerror(errno),
                   errno == EADDRNOTAVAIL ? "--master-addr must be an address of machine 0"
                                          : "choose another --master-port");
}

/* The oldest of the callers that have proved least, or NULL if there are none. */
static caller *find_weakest(host *self)
{
    caller *weakest = NULL;
    mr_proof least = MR_PROOF_WHOLE;
    for (caller *at = self->callers; at < self->callers + MAX_CALLERS; at++) {
        if (!at->connection.tls) continue;
        mr_proof proof = mr_connection_proof(&at->connection);
        if (weakest && (proof > least || (proof == least && at->deadline >= weakest->deadline)))
            continue;
        weakest = at;
        least = proof;
    }
    return weakest;
}

static caller *make_room(host *self)
{
    for (caller *at = self->callers; at < self->callers + MAX_CALLERS; at++)
        if (!at->connection.tls) return at;
    caller *weakest = find_weakest(self);
    mr_connection_close(&weakest->connection);
    return weakest;
}

static mr_status accept_callers(host *self, mr_error *err)
{
    for (int i = 0; i < ACCEPTS_IN_A_ROUND; i++) {
        int socket = accept4(self->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (socket < 0 && (errno == EMFILE || errno == ENFILE)) {
            caller *weakest = find_weakest(self);
            if (!weakest) return mr_fail_system(err, "accept", "a machine's connection");
            /* Linux gives this error before it looks whether anyone is calling. */
            if (i == 0) mr_connection_close(&weakest->connection);
        }
        if (socket < 0) break;
        caller *place = make_room(self);
        *place = (caller){.deadline = mr_now() + MR_HANDSHAKE_SECONDS};
        MR_TRY(mr_connection_open(&place->connection, socket, self->rendezvous->key, true, err));
    }
    return MR_OK;
}

static mr_status check_hello(int32_t *node, const host *self, mr_packet hello, mr_error *err)
{
    if (hello.type != MR_PACKET_HELLO)
        return mr_fail(err, MR_ERR_FORMAT, "the first packet has type %u", hello.type);
    MR_TRY(mr_hello_check(node, self->rendezvous->hello, hello.bytes, hello.size, err));
    if (!self->tunnels[*node]) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "machine %d has already joined; give each machine its own --node-rank", *node);
}

/* Fails only for a reason of our own. */
static mr_status serve_caller(host *self, caller *from, mr_error *err)
{
    mr_connection *connection = &from->connection;
    if (mr_connection_exchange(connection, NULL) != MR_OK) {
        mr_connection_close(connection);
        return MR_OK;
    }
    if (from->is_refused) mr_buffer_truncate(&connection->received, 0);
    mr_packet hello;
    size_t used = 0;
    if (!mr_packet_next(&hello, &connection->received, &used)) return MR_OK;

    int32_t node;
    from->is_refused = check_hello(&node, self, hello, &self->last_refusal) != MR_OK;
    if (from->is_refused) {
        mr_packet_append(&connection->packets, mr_packet_of_end(&self->last_refusal));
        return MR_OK;
    }
    mr_buffer_drop_front(&connection->received, used);
    mr_packet_append(&connection->packets, (mr_packet){.type = MR_PACKET_WELCOME});
    self->n_missing--;
    return mr_tunnel_start(&self->tunnels[node], connection, self->rendezvous->streams, node, err);
}

static mr_status run_round(host *self, mr_error *err)
{
    struct pollfd polled[1 + MAX_CALLERS] = {{self->listener, POLLIN, 0}};
    caller *polled_callers[1 + MAX_CALLERS];
    int count = 1;
    for (caller *at = self->callers; at < self->callers + MAX_CALLERS; at++) {
        if (mr_now() > at->deadline) mr_connection_close(&at->connection);
        if (!at->connection.tls) continue;
        polled_callers[count] = at;
        polled[count++] = mr_connection_poll(&at->connection);
    }
    poll(polled, count, ROUND_MILLISECONDS);
    for (int i = 1; i < count; i++)
        if (polled[i].revents) MR_TRY(serve_caller(self, polled_callers[i], err));
    if (polled[0].revents) MR_TRY(accept_callers(self, err));
    return mr_check_machines(self->tunnels, self->rendezvous->n_nodes, err);
}

static mr_status give_up(const host *self, mr_error *err)
{
    int32_t node = 1;
    while (self->tunnels[node]) node++;
    return mr_fail(err, MR_ERR_IO, "machine %d has not joined at %s in %d s%s%s", node,
                   self->rendezvous->place, self->rendezvous->seconds,
                   self->last_refusal.status ? "; the last that was refused was told: " : "",
                   self->last_refusal.message);
}

mr_status mr_rendezvous_host(mr_tunnel **tunnels, const mr_rendezvous *rendezvous, mr_error *err)
{
    host self = {
        .rendezvous = rendezvous, .tunnels = tunnels, .n_missing = rendezvous->n_nodes - 1};
    MR_TRY(start_listening(&self, err));
    mr_status status = MR_OK;
    for (double deadline = mr_now() + rendezvous->seconds; status == MR_OK && self.n_missing;)
        status = mr_now() < deadline ? run_round(&self, err) : give_up(&self, err);

    shutdown(self.listener, SHUT_RDWR); /* a fork() may hold it open */
    close(self.listener);
    for (int i = 0; i < MAX_CALLERS; i++) mr_connection_close(&self.callers[i].connection);
    return status;
}
