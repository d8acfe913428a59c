/* HTTP requests to the hub, with libcurl, over one connection. */
#pragma once

#include "base/buffer.h"
#include "checkpoint/hub/cache.h"

typedef struct mr_http mr_http;

/* Reads the endpoint, token and certificates from the environment, without connecting. With
 * `patient`, a request that meets a rate limit or a transient server error is retried, after any
 * delay that the hub asks for. */
mr_status mr_http_open(mr_http **out, bool patient, mr_error *err);
void mr_http_free(mr_http *http);
const char *mr_http_endpoint(const mr_http *http);
bool mr_http_has_token(const mr_http *http);

/* What the hub said, over all redirects. A header that it did not send is empty, or -1. */
typedef struct mr_http_reply {
    long status;
    char commit[MR_COMMIT_LENGTH + 2];
    char etag[MR_HUB_NAME_MAX + 2]; /* without its quotes; these have room to be too long */
    char error_code[32];            /* such as "GatedRepo" */
    int64_t size;
    long retry_seconds; /* how long it asks us to wait, or 0 */
} mr_http_reply;

/* Takes the part of a successful reply's body that begins at `offset` in the file. */
typedef mr_status mr_http_sink(void *context, uint64_t offset, const char *data, size_t size,
                               mr_error *err);

typedef struct mr_http_request {
    const char *path;   /* under the endpoint, escaped */
    mr_http_sink *sink; /* NULL asks for the headers alone */
    void *context;
    uint64_t from; /* the first byte wanted; a server may start earlier */
} mr_http_request;

/* Any HTTP status is a success here. The token goes to the endpoint's own origin only. */
mr_status mr_http_get(mr_http_reply *reply, mr_http *http, const mr_http_request *request,
                      mr_error *err);

/* Appends `text` to a path, escaping all that is not plain, and slashes too if asked. */
void mr_http_escape(mr_buffer *path, const char *text, bool slashes);
