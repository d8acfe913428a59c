#include "parallel/cluster/tunnel.h"

#include <stdatomic.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "checkpoint/tensor.h"
#include "parallel/cluster/multiplexer.h"
#include "parallel/ranks/frame.h"

enum {
    FAREWELL_SECONDS = 2,
    MAX_UNSENT_BYTES = 1 << 18, /* beyond this no stream is read, so that heartbeats get through */
};

struct mr_tunnel {
    mr_connection connection;
    mr_multiplexer multiplexer;
    mr_name peer; /* "machine 1 (ranks 4 to 7)" */
    int wake;     /* an eventfd, for `is_ending` */
    pthread_t thread;
    int silent_ticks; /* of a second; none passes while this process is stopped */
    atomic_bool is_ending, has_ended;
    mr_error farewell, cause; /* each is set before its flag */
};

/* These give false, having set `cause`, when the tunnel has ended. */

static bool take_packets(mr_tunnel *tunnel)
{
    mr_buffer *received = &tunnel->connection.received;
    size_t at = 0;
    for (mr_packet packet; mr_packet_next(&packet, received, &at);) {
        tunnel->silent_ticks = 0;
        if (packet.type == MR_PACKET_HEARTBEAT) continue;
        if (packet.type == MR_PACKET_END) {
            tunnel->cause = mr_packet_read_end(packet);
            return false;
        }
        if (mr_multiplexer_take(&tunnel->multiplexer, packet, &tunnel->cause) == MR_OK) continue;
        mr_error_prefix(&tunnel->cause, "%s", tunnel->peer.text);
        return false;
    }
    mr_buffer_drop_front(received, at);
    return true;
}

static bool exchange(mr_tunnel *tunnel)
{
    mr_error why;
    mr_status status = mr_connection_exchange(&tunnel->connection, &why);
    if (!take_packets(tunnel)) return false;
    if (status != MR_OK)
        mr_error_set(&tunnel->cause, MR_ERR_IO, "the connection to %s is lost: %s",
                     tunnel->peer.text, why.message);
    return status == MR_OK;
}

static bool tick(mr_tunnel *tunnel)
{
    mr_packet_append(&tunnel->connection.packets, (mr_packet){.type = MR_PACKET_HEARTBEAT});
    if (++tunnel->silent_ticks <= MR_SILENCE_SECONDS) return true;
    mr_error_set(&tunnel->cause, MR_ERR_IO, "%s has not answered for %d s", tunnel->peer.text,
                 MR_SILENCE_SECONDS);
    return false;
}

/* Gives true if it is this side that ends the tunnel. */
static bool carry(mr_tunnel *tunnel)
{
    mr_connection *connection = &tunnel->connection;
    struct pollfd polled[2 + MR_MAX_STREAMS], *streams = polled + 2;
    for (double next_tick = 0; !tunnel->is_ending;) {
        polled[0] = (struct pollfd){tunnel->wake, POLLIN, 0};
        polled[1] = mr_connection_poll(connection);
        mr_multiplexer_poll(streams, &tunnel->multiplexer,
                            connection->unsent.length < MAX_UNSENT_BYTES);
        poll(polled, MR_COUNT(polled), mr_milliseconds_until(next_tick));
        mr_multiplexer_move(&connection->packets, &tunnel->multiplexer, streams);
        if (!exchange(tunnel)) return false;
        if (mr_now() < next_tick) continue;
        next_tick = mr_now() + 1;
        if (!tick(tunnel)) return false;
    }
    return true;
}

/* The other machine closes when it has read the end. Closing first could reset the connection, and
 * lose the end. */
static void say_farewell(mr_tunnel *tunnel)
{
    mr_connection *connection = &tunnel->connection;
    mr_packet_append(&connection->packets, mr_packet_of_end(&tunnel->farewell));
    for (double deadline = mr_now() + FAREWELL_SECONDS; exchange(tunnel) && mr_now() < deadline;) {
        struct pollfd polled = mr_connection_poll(connection);
        poll(&polled, 1, mr_milliseconds_until(deadline));
    }
}

static void *run(void *context)
{
    mr_tunnel *tunnel = context;
    if (carry(tunnel)) say_farewell(tunnel);
    mr_connection_close(&tunnel->connection);
    tunnel->has_ended = true;
    return NULL;
}

static void release(mr_tunnel *tunnel)
{
    mr_connection_close(&tunnel->connection);
    mr_multiplexer_release(&tunnel->multiplexer);
    if (tunnel->wake >= 0) close(tunnel->wake);
    mr_free(tunnel);
}

static mr_name name_machine(const mr_streams *streams, int32_t node)
{
    int32_t first = node * streams->machine_size, last = first + streams->machine_size - 1;
    return first == last ? mr_make_name("machine %d (rank %d)", node, first)
                         : mr_make_name("machine %d (ranks %d to %d)", node, first, last);
}

mr_status mr_tunnel_start(mr_tunnel **out, mr_connection *connection, const mr_streams *streams,
                          int32_t node, mr_error *err)
{
    *out = NULL;
    mr_tunnel *tunnel = mr_alloc(1, sizeof *tunnel);
    if (!tunnel) {
        mr_connection_close(connection);
        return mr_fail_memory(err);
    }
    tunnel->connection = *connection;
    *connection = (mr_connection){0};
    tunnel->peer = name_machine(streams, node);
    int sockets[MR_MAX_STREAMS];
    mr_streams_toward(sockets, streams, node);
    mr_multiplexer_init(&tunnel->multiplexer, sockets);

    mr_status status = MR_OK;
    tunnel->wake = eventfd(0, EFD_CLOEXEC);
    if (tunnel->wake < 0)
        status = mr_fail_system(err, "make", "an eventfd");
    else if (mr_thread_start(&tunnel->thread, run, tunnel) != 0)
        status = mr_fail(err, MR_ERR_MEMORY, "cannot start a thread");
    if (status == MR_OK)
        *out = tunnel;
    else
        release(tunnel);
    return status;
}

bool mr_tunnel_has_ended(mr_error *cause, const mr_tunnel *tunnel)
{
    if (!tunnel->has_ended) return false;
    *cause = tunnel->cause;
    return true;
}

void mr_tunnels_end(mr_tunnel **tunnels, int32_t count, const mr_error *cause)
{
    for (int32_t i = 0; i < count; i++) {
        if (!tunnels[i]) continue;
        if (cause) tunnels[i]->farewell = *cause;
        tunnels[i]->is_ending = true;
        eventfd_write(tunnels[i]->wake, 1);
    }
    for (int32_t i = 0; i < count; i++) {
        if (!tunnels[i]) continue;
        pthread_join(tunnels[i]->thread, NULL);
        release(tunnels[i]);
        tunnels[i] = NULL;
    }
}
