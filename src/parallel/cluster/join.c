/* The other machines' side of the rendezvous. Machine 0 may start later, or drop a connection when
 * it has too many, so only a refusal is final. */
#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "parallel/cluster/rendezvous.h"

enum { RETRY_MILLISECONDS = 200 };

/* A connection that fails to come about shows in the first exchange. */
static mr_status call(mr_connection *connection, const struct addrinfo *address,
                      mr_cluster_key *key, mr_error *err)
{
    int caller = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (caller >= 0 &&
        (connect(caller, address->ai_addr, address->ai_addrlen) == 0 || errno == EINPROGRESS))
        return mr_connection_open(connection, caller, key, false, err);
    mr_error_set(err, MR_ERR_IO, "%s", strerror(errno));
    if (caller >= 0) close(caller);
    return MR_ERR_IO;
}

/* Gives MR_ERR_IO if it is worth trying again. */
static mr_status await_answer(mr_connection *connection, const char *place, mr_error *err)
{
    struct pollfd polled = {connection->socket, POLLOUT, 0};
    for (double deadline = mr_now() + MR_HANDSHAKE_SECONDS; mr_now() < deadline;
         polled = polled.revents ? mr_connection_poll(connection) : polled) {
        polled.revents = 0;
        if (poll(&polled, 1, mr_milliseconds_until(deadline)) <= 0) continue;
        mr_status status = mr_connection_exchange(connection, err);
        mr_packet answer;
        size_t used = 0;
        if (mr_packet_next(&answer, &connection->received, &used)) {
            if (answer.type != MR_PACKET_WELCOME)
                return mr_fail(err, MR_ERR_ARGUMENT, "machine 0 refused: %s",
                               mr_packet_read_end(answer).message);
            mr_buffer_drop_front(&connection->received, used);
            return MR_OK;
        }
        if (status == MR_ERR_FORMAT)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "what listens at %s has another MILLRACE_CLUSTER_SECRET "
                           "(cluster_secret), or is not Millrace's machine 0: %s",
                           place, err->message);
        MR_TRY(status);
    }
    return mr_fail(err, MR_ERR_IO, "no answer");
}

static mr_status try_addresses(mr_connection *connection, const mr_rendezvous *rendezvous,
                               mr_packet hello, mr_error *err)
{
    mr_status status = MR_ERR_IO;
    for (const struct addrinfo *at = rendezvous->addresses; at && status == MR_ERR_IO;
         at = at->ai_next) {
        status = call(connection, at, rendezvous->key, err);
        if (status != MR_OK) continue;
        mr_packet_append(&connection->packets, hello);
        status = await_answer(connection, rendezvous->place, err);
        if (status != MR_OK) mr_connection_close(connection);
    }
    return status;
}

mr_status mr_rendezvous_join(mr_tunnel **out, const mr_rendezvous *rendezvous, mr_error *err)
{
    *out = NULL;
    char *text = mr_json_print(rendezvous->hello, JSON_COMPACT);
    if (!text) return mr_fail_memory(err);
    const mr_packet hello = {MR_PACKET_HELLO, 0, text, strlen(text)};
    const double deadline = mr_now() + rendezvous->seconds;
    mr_connection connection = {0};
    mr_error why = {0};
    mr_status status;
    while ((status = try_addresses(&connection, rendezvous, hello, &why)) == MR_ERR_IO &&
           mr_now() < deadline)
        poll(NULL, 0, RETRY_MILLISECONDS);
    mr_free(text);

    if (status == MR_OK) return mr_tunnel_start(out, &connection, rendezvous->streams, 0, err);
    if (status == MR_ERR_IO)
        mr_error_prefix(&why, "cannot reach machine 0 at %s in %d s", rendezvous->place,
                        rendezvous->seconds);
    return mr_fail(err, status, "%s", why.message);
}
