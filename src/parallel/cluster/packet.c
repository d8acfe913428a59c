#include "parallel/cluster/packet.h"

#include <assert.h>
#include <string.h>

#include "parallel/ranks/frame.h"

enum { HEADER_BYTES = 4 };

void mr_packet_append(mr_buffer *out, mr_packet packet)
{
    assert(packet.size <= MR_MAX_PACKET_BYTES && packet.number <= UINT8_MAX);
    const uint8_t header[HEADER_BYTES] = {packet.type, packet.number, packet.size,
                                          packet.size >> 8};
    mr_buffer_append(out, header, sizeof header);
    mr_buffer_append(out, packet.bytes, packet.size);
}

bool mr_packet_next(mr_packet *packet, const mr_buffer *in, size_t *at)
{
    if (in->length - *at < HEADER_BYTES) return false;
    const uint8_t *header = (const uint8_t *)in->data + *at;
    *packet = (mr_packet){.type = header[0],
                          .number = header[1],
                          .bytes = in->data + *at + HEADER_BYTES,
                          .size = header[2] | header[3] << 8};
    if (in->length - *at - HEADER_BYTES < packet->size) return false;
    *at += HEADER_BYTES + packet->size;
    return true;
}

mr_packet mr_packet_of_end(const mr_error *cause)
{
    return (mr_packet){MR_PACKET_END, cause->status, cause->message, strlen(cause->message)};
}

mr_error mr_packet_read_end(mr_packet packet)
{
    return packet.number == MR_OK ? (mr_error){0}
                                  : mr_received_error(packet.number, packet.bytes, packet.size);
}
