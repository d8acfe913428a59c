/* The packets that two machines exchange, inside TLS. */
#pragma once

#include "base/buffer.h"
#include "millrace.h"

typedef enum mr_packet_type {
    /* These three keep their meaning in every build, so that another build can be told so. */
    MR_PACKET_HELLO,     /* to machine 0, first: see hello.h */
    MR_PACKET_WELCOME,   /* the answer to a machine that is admitted */
    MR_PACKET_END,       /* the last; `number` is a status, and the bytes are its message */
    MR_PACKET_HEARTBEAT, /* each second */
    MR_PACKET_DATA,      /* the next bytes of stream `number` */
    MR_PACKET_CREDIT,    /* stream `number` has room for MR_CREDIT_BYTES more */
} mr_packet_type;

enum { MR_MAX_PACKET_BYTES = UINT16_MAX };

typedef struct mr_packet {
    mr_packet_type type;
    int number; /* 0 to 255 */
    const char *bytes;
    size_t size; /* at most MR_MAX_PACKET_BYTES */
} mr_packet;

/* The type and the number take a byte each, and the size two, the lower first. */
void mr_packet_append(mr_buffer *out, mr_packet packet);

/* Finds the packet at `*at` and steps over it, or gives false if it is not whole yet. The packet
 * points into `in`, and its type may be unknown. */
bool mr_packet_next(mr_packet *packet, const mr_buffer *in, size_t *at);

/* An MR_PACKET_END that points into `cause`, whose status is MR_OK for a clean end; and back. */
mr_packet mr_packet_of_end(const mr_error *cause);
mr_error mr_packet_read_end(mr_packet packet);
