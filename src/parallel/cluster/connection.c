/* OpenSSL works on buffers in memory here, since its own writes to a socket raise SIGPIPE. */
#include "parallel/cluster/connection.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"

/* Whoever records a handshake can try guesses at the secret, so each guess is made slow. */
enum { MIN_SECRET_BYTES = 16, KEY_BYTES = 32, KEY_ITERATIONS = 50000, CHUNK_BYTES = 1 << 16 };

static const char IDENTITY[] = "millrace cluster";

struct mr_cluster_key {
    SSL_CTX *context;
    unsigned char bytes[KEY_BYTES];
};

static unsigned give_key(SSL *tls, const char *identity, unsigned char *bytes, unsigned room)
{
    if (!identity || strcmp(identity, IDENTITY) != 0 || room < KEY_BYTES) return 0;
    const mr_cluster_key *key = SSL_get_app_data(tls);
    memcpy(bytes, key->bytes, KEY_BYTES);
    return KEY_BYTES;
}

static unsigned offer_key(SSL *tls, const char *hint, char *identity, unsigned identity_room,
                          unsigned char *bytes, unsigned room)
{
    (void)hint;
    if (identity_room < sizeof IDENTITY) return 0;
    memcpy(identity, IDENTITY, sizeof IDENTITY);
    return give_key(tls, identity, bytes, room);
}

static bool make_context(mr_cluster_key *key)
{
    SSL_CTX *context = key->context = SSL_CTX_new(TLS_method());
    if (!context) return false;
    SSL_CTX_set_psk_server_callback(context, give_key);
    SSL_CTX_set_psk_client_callback(context, offer_key);
    return SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
           SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") &&
           SSL_CTX_set_num_tickets(context, 0);
}

/* OpenSSL's errors are kept by thread, where the host program would find ours. */
static mr_status fail_tls(mr_error *err, mr_status status)
{
    const char *reason = ERR_reason_error_string(ERR_peek_error());
    ERR_clear_error();
    return mr_fail(err, status, "TLS failed (%s)", reason ? reason : "no reason given");
}

mr_status mr_cluster_key_create(mr_cluster_key **out, const char *secret, mr_error *err)
{
    static const char SPACES[] = " \t\r\n";
    *out = NULL;
    secret = secret ? secret + strspn(secret, SPACES) : "";
    size_t length = strlen(secret);
    while (length && strchr(SPACES, secret[length - 1])) length--;
    if (length < MIN_SECRET_BYTES)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "several machines need a secret of at least %d bytes, but it has %zu; give "
                       "them all the same MILLRACE_CLUSTER_SECRET (cluster_secret), such as one "
                       "from `openssl rand -hex 32`",
                       MIN_SECRET_BYTES, length);
    mr_cluster_key *key = mr_alloc(1, sizeof *key);
    if (!key) return mr_fail_memory(err);
    if (PKCS5_PBKDF2_HMAC(secret, (int)length, (const unsigned char *)IDENTITY, sizeof IDENTITY - 1,
                          KEY_ITERATIONS, EVP_sha256(), KEY_BYTES, key->bytes) &&
        make_context(key)) {
        *out = key;
        return MR_OK;
    }
    mr_cluster_key_free(key);
    return fail_tls(err, MR_ERR_IO);
}

void mr_cluster_key_free(mr_cluster_key *key)
{
    if (!key) return;
    SSL_CTX_free(key->context);
    OPENSSL_cleanse(key->bytes, sizeof key->bytes);
    mr_free(key);
}

mr_status mr_connection_open(mr_connection *connection, int socket, mr_cluster_key *key,
                             bool is_server, mr_error *err)
{
    *connection = (mr_connection){0};
    SSL *tls = SSL_new(key->context);
    BIO *in = BIO_new(BIO_s_mem()), *out = BIO_new(BIO_s_mem());
    if (!tls || !in || !out || !SSL_set_app_data(tls, key)) {
        SSL_free(tls);
        BIO_free(in);
        BIO_free(out);
        close(socket);
        return fail_tls(err, MR_ERR_MEMORY);
    }
    SSL_set_bio(tls, in, out);
    /* A server has no certificate and a client trusts none, so only the key ends a handshake. */
    if (!is_server) SSL_set_verify(tls, SSL_VERIFY_PEER, NULL);
    is_server ? SSL_set_accept_state(tls) : SSL_set_connect_state(tls);
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    *connection = (mr_connection){.tls = tls, .socket = socket};
    return MR_OK;
}

void mr_connection_close(mr_connection *connection)
{
    if (!connection->tls) return;
    shutdown(connection->socket, SHUT_RDWR); /* a fork() may hold it open */
    close(connection->socket);
    SSL_free(connection->tls);
    mr_buffer_release(&connection->received);
    mr_buffer_release(&connection->packets);
    mr_buffer_release(&connection->unsent);
    *connection = (mr_connection){0};
}

/* This also advances the handshake. */
static mr_status receive(mr_connection *connection, mr_error *err)
{
    char chunk[CHUNK_BYTES];
    ssize_t size = recv(connection->socket, chunk, sizeof chunk, 0);
    if (size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR))
        return mr_fail(err, MR_ERR_IO, "%s", size ? strerror(errno) : "it was closed");
    if (size > 0 && BIO_write(SSL_get_rbio(connection->tls), chunk, (int)size) != size)
        return fail_tls(err, MR_ERR_MEMORY);

    int length;
    while ((length = SSL_read(connection->tls, chunk, sizeof chunk)) > 0) {
        if (mr_connection_proof(connection) != MR_PROOF_WHOLE) return fail_tls(err, MR_ERR_FORMAT);
        mr_buffer_append(&connection->received, chunk, length);
    }
    if (SSL_get_error(connection->tls, length) != SSL_ERROR_WANT_READ)
        return fail_tls(err, MR_ERR_FORMAT);
    return connection->received.failed ? mr_fail_memory(err) : MR_OK;
}

static mr_status encrypt_packets(mr_connection *connection, mr_error *err)
{
    mr_buffer *packets = &connection->packets;
    if (packets->failed) return mr_fail_memory(err);
    if (!packets->length || mr_connection_proof(connection) != MR_PROOF_WHOLE) return MR_OK;
    if (!SSL_write_ex(connection->tls, packets->data, packets->length, &(size_t){0}))
        return fail_tls(err, MR_ERR_MEMORY);
    mr_buffer_truncate(packets, 0);
    return MR_OK;
}

/* A broken connection is left for receive() to find, after the peer's last packets. */
static void send_encrypted(mr_connection *connection)
{
    char chunk[CHUNK_BYTES];
    mr_buffer *unsent = &connection->unsent;
    for (int length; (length = BIO_read(SSL_get_wbio(connection->tls), chunk, sizeof chunk)) > 0;)
        mr_buffer_append(unsent, chunk, length);
    if (!unsent->length || unsent->failed) return;
    ssize_t sent = send(connection->socket, unsent->data, unsent->length, MSG_NOSIGNAL);
    if (sent > 0) mr_buffer_drop_front(unsent, sent);
}

mr_status mr_connection_exchange(mr_connection *connection, mr_error *err)
{
    ERR_clear_error();
    mr_status status = receive(connection, err);
    if (status == MR_OK) status = encrypt_packets(connection, err);
    send_encrypted(connection); /* after a failure, the alert that tells the peer why */
    return status == MR_OK && connection->unsent.failed ? mr_fail_memory(err) : status;
}

struct pollfd mr_connection_poll(const mr_connection *connection)
{
    bool sends = connection->unsent.length ||
                 (connection->packets.length && mr_connection_proof(connection) == MR_PROOF_WHOLE);
    return (struct pollfd){connection->socket, POLLIN | (sends ? POLLOUT : 0), 0};
}

mr_proof mr_connection_proof(const mr_connection *connection)
{
    if (!SSL_session_reused(connection->tls)) return MR_PROOF_NONE;
    return SSL_is_init_finished(connection->tls) ? MR_PROOF_WHOLE : MR_PROOF_FIRST_MESSAGE;
}
