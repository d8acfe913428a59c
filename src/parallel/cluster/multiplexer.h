/* Carries the streams of ranks/streams.h as packets. Each stream has a window of credit, as in
 * HTTP/2, so one whose reader has stopped holds up no other, and takes bounded memory. */
#pragma once

#include <poll.h>

#include "parallel/cluster/packet.h"
#include "parallel/ranks/streams.h"

enum { MR_CREDIT_BYTES = 1 << 18, MR_WINDOW_BYTES = 4 * MR_CREDIT_BYTES };

typedef struct mr_carried_stream {
    int socket;        /* not ours to close; -1 if the stream does not pass here */
    bool has_closed;   /* its process has ended, which others report */
    size_t credit;     /* bytes that we may send */
    mr_buffer arrived; /* from the other machine, and not yet written to the socket */
    size_t written;    /* bytes for which the other machine has not had its credit back */
} mr_carried_stream;

typedef struct mr_multiplexer {
    mr_carried_stream streams[MR_MAX_STREAMS];
} mr_multiplexer;

void mr_multiplexer_init(mr_multiplexer *multiplexer, const int sockets[MR_MAX_STREAMS]);
void mr_multiplexer_release(mr_multiplexer *multiplexer);

/* Takes an MR_PACKET_DATA or MR_PACKET_CREDIT, and refuses any other or one that breaks the rules.
 */
mr_status mr_multiplexer_take(mr_multiplexer *multiplexer, mr_packet packet, mr_error *err);

/* Says what to wait for on each socket. Without `may_send`, that is only room to write. */
void mr_multiplexer_poll(struct pollfd polled[MR_MAX_STREAMS], const mr_multiplexer *multiplexer,
                         bool may_send);

/* Reads the sockets that `polled` found ready, and writes what has arrived. Never blocks. */
void mr_multiplexer_move(mr_buffer *packets, mr_multiplexer *multiplexer,
                         const struct pollfd polled[MR_MAX_STREAMS]);
