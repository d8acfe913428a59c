/* How the machines find each other: machine 0 listens until all the others have joined it. */
#pragma once

#include <netdb.h>

#include "model/model.h"
#include "parallel/cluster/tunnel.h"
#include "parallel/ranks/machine.h"

enum {
    MR_JOIN_SECONDS = 600,     /* how long a machine waits for the others */
    MR_HANDSHAKE_SECONDS = 10, /* from connecting to being admitted */
};

/* What both sides need. A zeroed one is closed. */
typedef struct mr_rendezvous {
    const mr_streams *streams;
    int32_t n_nodes;
    mr_cluster_key *key;
    json_t *hello;
    struct addrinfo *addresses; /* of machine 0 */
    char place[300];            /* "10.0.0.1 port 29501" */
    int seconds;                /* MR_JOIN_SECONDS */
} mr_rendezvous;

/* Closing is due even after a failure. */
mr_status mr_rendezvous_open(mr_rendezvous *rendezvous, const mr_machine *machine,
                             const mr_model *model, const mr_engine_options *options,
                             mr_error *err);
void mr_rendezvous_close(mr_rendezvous *rendezvous);

/* On machine 0. Fills `tunnels`, by node_rank; the caller ends them, even after a failure. */
mr_status mr_rendezvous_host(mr_tunnel **tunnels, const mr_rendezvous *rendezvous, mr_error *err);

/* On any other machine. */
mr_status mr_rendezvous_join(mr_tunnel **out, const mr_rendezvous *rendezvous, mr_error *err);

/* On machine 0: fails if one of `count` machines has ended its tunnel, or is lost. */
mr_status mr_check_machines(mr_tunnel *const *tunnels, int32_t count, mr_error *err);
