/* The "serve" scenario: the whole server starts on loopback, answers one request from libcurl, and
 * is drained. */
#include <curl/curl.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "scenarios.h"
#include "server/server.h"

// NOLINTNEXTLINE(*-reserved-identifier): the linker's name for the one that does not fail
__typeof__(pthread_create) __real_pthread_create;

enum { PATIENCE_SECONDS = 30 };

typedef struct exchange {
    char url[256];
    const char *body; /* or NULL, for a GET */
    CURLcode result;
    long status;
    size_t length;
    char answer[1 << 16]; /* with its headers */
} exchange;

static size_t receive(char *data, size_t one, size_t size, void *user)
{
    exchange *e = user;
    if (e->length + one * size >= sizeof e->answer) abort();
    memcpy(e->answer + e->length, data, size);
    e->length += size;
    return size;
}

static void *ask(void *user)
{
    exchange *e = user;
    CURL *curl = curl_easy_init();
    curl_easy_setopt(curl, CURLOPT_URL, e->url);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, (long)PATIENCE_SECONDS);
    curl_easy_setopt(curl, CURLOPT_HEADER, 1L);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, e);
    if (e->body) curl_easy_setopt(curl, CURLOPT_POSTFIELDS, e->body);
    e->result = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &e->status);
    curl_easy_cleanup(curl);
    kill(getpid(), SIGTERM);
    return NULL;
}

static mr_status serve_one(exchange *e, trial *t, mr_error *err)
{
    http_listener listener;
    pthread_t client;
    MR_TRY(http_listener_bind(&listener, "127.0.0.1", 0, err));
    snprintf(e->url, sizeof e->url, "%s%s", listener.url, text_of(t, "path"));
    signal(SIGTERM, SIG_IGN); /* for a server that fails to start */
    if (listen(listener.descriptor, 1) || __real_pthread_create(&client, NULL, ask, e)) abort();

    api_options options = {.names = (const char *[]){"model"},
                           .n_names = 1,
                           .max_body = 1 << 12,
                           .client_timeout = 2 * PATIENCE_SECONDS};
    mr_status status = api_serve(&listener, t->model, t->engine, &options, err);
    pthread_join(client, NULL);
    return status;
}

/* The server is a part of the program, and so it prints. */
static mr_status serve_quietly(exchange *e, trial *t, mr_error *err)
{
    int output = dup(STDOUT_FILENO), errors = dup(STDERR_FILENO);
    int nowhere = open("/dev/null", O_WRONLY, 0);
    dup2(nowhere, STDOUT_FILENO), dup2(nowhere, STDERR_FILENO);
    mr_status status = serve_one(e, t, err);
    dup2(output, STDOUT_FILENO), dup2(errors, STDERR_FILENO);
    close(output), close(errors), close(nowhere);
    return status;
}

/* Blots out what differs from run to run. */
static void mask(char *text, const char *key, const char *ends)
{
    while ((text = strstr(text, key))) {
        text += strlen(key);
        memset(text, '#', strcspn(text, ends));
    }
}

mr_status serve(trial *t, mr_error *err)
{
    static exchange usual, e;
    e = (exchange){.body = text_of(t, "body")};
    MR_TRY(serve_quietly(&e, t, err));
    mask(e.answer, "Date:", "\r");
    mask(e.answer, "\"id\":\"", "\"");
    mask(e.answer, "_id\":\"", "\"");
    mask(e.answer, "\"created\":", ",");
    mask(e.answer, "\"created_at\":", ",");
    if (!usual.length) usual = e;
    if (usual.status != number_of(t, "status") || !strstr(usual.answer, text_of(t, "holds")))
        return mr_fail(err, MR_ERR_IO, "the usual answer is %s", usual.answer);
    if (e.result == CURLE_OPERATION_TIMEDOUT) return mr_fail(err, MR_ERR_IO, "the server hangs");

    /* Each way of failing is one that a client cannot miss, and all that comes before is right. */
    const char *chunk = strstr(e.answer, "data: {\"error\":");
    if (!chunk) chunk = strstr(e.answer, "event: response.failed");
    if (!chunk) chunk = strstr(e.answer, "event: error\n");
    bool refused = e.status == 503 && strstr(e.answer, "\"error\":{");
    if (refused ||
        ((chunk || e.result != CURLE_OK) &&
         mr_same_bytes(e.answer, usual.answer, chunk ? (size_t)(chunk - e.answer) : e.length)))
        return mr_fail_memory(err);
    if (e.result == CURLE_OK && !strcmp(e.answer, usual.answer)) return MR_OK;
    return mr_fail(err, MR_ERR_IO, "the answer is %s", e.answer);
}
