/* The input is what a rank sends to the engine's process, and also what one machine sends to
 * another. Each byte is XORed with '0', so that a seed can spell small numbers as digits. */
#include "fuzz.h"
#include "parallel/cluster/multiplexer.h"
#include "parallel/ranks/frame.h"

/* Gives the messages, by kind, and the error that the rank reported; or else "damaged". */
static void read_frames(mr_buffer *all, const mr_buffer *in, size_t piece)
{
    mr_inbox inbox = {0};
    mr_buffer message = {0};
    mr_error err;
    bool whole = true;
    for (size_t at = 0; whole && at < in->length; at += piece)
        whole = succeeded(mr_inbox_add(&inbox, in->data + at, MR_MIN(piece, in->length - at), &err),
                          &err);
    for (int kind = 0; whole && inbox.n_whole; kind++) {
        require(kind <= UINT8_MAX);
        while (mr_inbox_take(&message, &inbox, kind)) {
            mr_buffer_printf(all, "%d %zu ", kind, message.length);
            mr_buffer_append(all, message.data, message.length);
        }
    }
    mr_buffer_append_string(all, whole ? inbox.reported.message : "damaged");
    mr_buffer_release(&message);
    mr_inbox_release(&inbox);
}

static void read_packets(const mr_buffer *in)
{
    static mr_multiplexer multiplexer;
    int sockets[MR_MAX_STREAMS];
    for (int i = 0; i < MR_MAX_STREAMS; i++) sockets[i] = i % 2 ? -1 : 0; /* none is used */
    mr_multiplexer_init(&multiplexer, sockets);
    multiplexer.streams[2].credit = 0;
    multiplexer.streams[2].written = MR_WINDOW_BYTES - 8;

    mr_buffer again = {0};
    mr_error err;
    size_t at = 0;
    for (mr_packet packet; mr_packet_next(&packet, in, &at);) {
        mr_packet_append(&again, packet);
        require((mr_packet_read_end(packet).status == MR_OK) == (packet.number == 0));
        if (!succeeded(mr_multiplexer_take(&multiplexer, packet, &err), &err)) continue;
        const mr_carried_stream *stream = &multiplexer.streams[packet.number];
        require(stream->socket >= 0 && stream->credit <= MR_WINDOW_BYTES &&
                stream->written + stream->arrived.length <= MR_WINDOW_BYTES);
    }
    require(again.length == at && (!at || mr_same_bytes(again.data, in->data, at)));
    mr_buffer_release(&again);
    mr_multiplexer_release(&multiplexer);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    mr_buffer in = {0}, at_once = {0}, in_pieces = {0};
    for (size_t i = 0; i < size; i++) mr_buffer_append_byte(&in, (char)(data[i] ^ '0'));
    read_frames(&at_once, &in, size);
    read_frames(&in_pieces, &in, 3);
    require(at_once.length == in_pieces.length &&
            mr_same_bytes(at_once.data, in_pieces.data, at_once.length));
    read_packets(&in);
    mr_buffer_release(&in);
    mr_buffer_release(&at_once);
    mr_buffer_release(&in_pieces);
    return 0;
}
