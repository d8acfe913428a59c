/* A thread that carries the ranks' streams between this machine and one other, and watches that the
 * other is alive. Machine 0 has one for each other machine, and those have one to machine 0. */
#pragma once

#include "parallel/cluster/connection.h"
#include "parallel/ranks/streams.h"

typedef struct mr_tunnel mr_tunnel;

/* Takes the connection, even if it fails. `streams` must outlive the tunnel. */
mr_status mr_tunnel_start(mr_tunnel **out, mr_connection *connection, const mr_streams *streams,
                          int32_t node, mr_error *err);

/* Whether the other machine has ended the tunnel or is lost, and why. MR_OK is a clean end. */
bool mr_tunnel_has_ended(mr_error *cause, const mr_tunnel *tunnel);

/* Tells each machine the cause, or with NULL that all is well, and waits a little for them to hear
 * it. Then frees the tunnels and leaves NULL, which is also skipped. */
void mr_tunnels_end(mr_tunnel **tunnels, int32_t count, const mr_error *cause);
