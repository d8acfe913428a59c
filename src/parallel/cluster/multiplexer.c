#include "parallel/cluster/multiplexer.h"

#include <assert.h>
#include <errno.h>
#include <sys/socket.h>

#include "base/error.h"

static_assert(MR_MAX_STREAMS <= UINT8_MAX + 1, "a packet's number names a stream");

void mr_multiplexer_init(mr_multiplexer *multiplexer, const int sockets[MR_MAX_STREAMS])
{
    for (int i = 0; i < MR_MAX_STREAMS; i++)
        multiplexer->streams[i] = (mr_carried_stream){sockets[i], .credit = MR_WINDOW_BYTES};
}

void mr_multiplexer_release(mr_multiplexer *multiplexer)
{
    for (int i = 0; i < MR_MAX_STREAMS; i++) mr_buffer_release(&multiplexer->streams[i].arrived);
}

mr_status mr_multiplexer_take(mr_multiplexer *multiplexer, mr_packet packet, mr_error *err)
{
    if (packet.number < MR_MAX_STREAMS && multiplexer->streams[packet.number].socket >= 0) {
        mr_carried_stream *stream = &multiplexer->streams[packet.number];
        if (packet.type == MR_PACKET_CREDIT &&
            stream->credit + MR_CREDIT_BYTES <= MR_WINDOW_BYTES) {
            stream->credit += MR_CREDIT_BYTES;
            return MR_OK;
        }
        if (packet.type == MR_PACKET_DATA &&
            stream->written + stream->arrived.length + packet.size <= MR_WINDOW_BYTES) {
            mr_buffer_append(&stream->arrived, packet.bytes, packet.size);
            return stream->arrived.failed ? mr_fail_memory(err) : MR_OK;
        }
    }
    return mr_fail(err, MR_ERR_FORMAT, "a wrong packet came (type %u, stream %d, %zu bytes)",
                   packet.type, packet.number, packet.size);
}

void mr_multiplexer_poll(struct pollfd polled[MR_MAX_STREAMS], const mr_multiplexer *multiplexer,
                         bool may_send)
{
    for (int i = 0; i < MR_MAX_STREAMS; i++) {
        const mr_carried_stream *stream = &multiplexer->streams[i];
        short events =
            (may_send && stream->credit ? POLLIN : 0) | (stream->arrived.length ? POLLOUT : 0);
        polled[i] = (struct pollfd){events && !stream->has_closed ? stream->socket : -1, events, 0};
    }
}

static bool must_wait(ssize_t result)
{
    return result < 0 && (errno == EAGAIN || errno == EINTR);
}

static void read_stream(mr_buffer *packets, mr_carried_stream *stream, int number)
{
    char bytes[MR_MAX_PACKET_BYTES];
    ssize_t size = recv(stream->socket, bytes, MR_MIN(sizeof bytes, stream->credit), MSG_DONTWAIT);
    if (size <= 0) {
        stream->has_closed = !must_wait(size);
        return;
    }
    stream->credit -= size;
    mr_packet_append(packets, (mr_packet){MR_PACKET_DATA, number, bytes, size});
}

static void write_stream(mr_buffer *packets, mr_carried_stream *stream, int number)
{
    mr_buffer *arrived = &stream->arrived;
    ssize_t size =
        send(stream->socket, arrived->data, arrived->length, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (must_wait(size)) return;
    if (size < 0) size = (ssize_t)arrived->length; /* nobody is left to read it */
    mr_buffer_drop_front(arrived, size);
    for (stream->written += size; stream->written >= MR_CREDIT_BYTES;
         stream->written -= MR_CREDIT_BYTES)
        mr_packet_append(packets, (mr_packet){.type = MR_PACKET_CREDIT, .number = number});
}

void mr_multiplexer_move(mr_buffer *packets, mr_multiplexer *multiplexer,
                         const struct pollfd polled[MR_MAX_STREAMS])
{
    for (int i = 0; i < MR_MAX_STREAMS; i++) {
        mr_carried_stream *stream = &multiplexer->streams[i];
        if (polled[i].events & POLLIN && polled[i].revents & ~POLLOUT)
            read_stream(packets, stream, i);
        if (stream->arrived.length) write_stream(packets, stream, i);
    }
}
