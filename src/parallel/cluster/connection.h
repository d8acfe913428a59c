/* A TCP connection between two machines that never blocks. It runs TLS 1.3 with a pre-shared key
 * and ephemeral Diffie-Hellman: each side proves that it knows the cluster's secret, and nobody
 * else can read or change what they send. */
#pragma once

#include <openssl/types.h>
#include <poll.h>

#include "parallel/cluster/packet.h"

/* The key and the settings. It must outlive its connections' handshakes. */
typedef struct mr_cluster_key mr_cluster_key;

/* Refuses a secret that is missing or short. White space around it does not count. */
mr_status mr_cluster_key_create(mr_cluster_key **out, const char *secret, mr_error *err);
void mr_cluster_key_free(mr_cluster_key *key);

/* A zeroed one is closed. */
typedef struct mr_connection {
    SSL *tls;
    int socket;
    mr_buffer received; /* packets, decrypted; the owner drops those that it has read */
    mr_buffer packets;  /* those to send, for mr_packet_append(); they wait for the handshake */
    mr_buffer unsent;   /* encrypted */
} mr_connection;

/* Takes the socket, which must be non-blocking, even if it fails. */
mr_status mr_connection_open(mr_connection *connection, int socket, mr_cluster_key *key,
                             bool is_server, mr_error *err);
void mr_connection_close(mr_connection *connection);

/* Receives and sends what it can. Gives MR_ERR_IO if the connection has closed, and MR_ERR_FORMAT
 * if the peer has another key or does not speak TLS. Packets may have come before either. */
mr_status mr_connection_exchange(mr_connection *connection, mr_error *err);

/* What to wait for before the next exchange. */
struct pollfd mr_connection_poll(const mr_connection *connection);

/* How far a peer has shown that it knows the secret. */
typedef enum mr_proof {
    MR_PROOF_NONE,
    MR_PROOF_FIRST_MESSAGE, /* which an eavesdropper could have replayed */
    MR_PROOF_WHOLE,
} mr_proof;

mr_proof mr_connection_proof(const mr_connection *connection);
