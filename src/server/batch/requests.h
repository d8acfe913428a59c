/* The input of an offline batch, in OpenAI's format: JSON Lines of
 * {"custom_id", "method", "url", "body"}. */
#pragma once

#include "server/generation.h"

typedef struct batch_request {
    const char *custom_id;
    /* Of its result. It is a hash of all that decides the answer, by which a run that resumes tells
     * its own results from those of other requests. */
    char id[32];
    size_t line;
    const api_adapter *adapter;
    char *body; /* JSON text; NULL once it has been submitted */
    bool done;  /* an earlier run left its result */
} batch_request;

/* A zeroed one can be released. */
typedef struct batch_requests {
    batch_request *items;
    size_t count, capacity;
    json_t *by_custom_id; /* maps to an index, and holds the strings */
} batch_requests;

/* `text` is terminated. Checks every line, so that a faulty one is reported before any work. The
 * bodies are left for the adapters to check. `name` is for messages. `settings` is a hash of what
 * else decides the answers, such as the model's name. Release `out` even after a failure. */
mr_status batch_requests_parse(batch_requests *out, const char *text, size_t length,
                               const char *name, uint64_t settings, mr_error *err);
void batch_requests_release(batch_requests *requests);

/* The request with this custom_id, which may be NULL; or NULL. */
batch_request *batch_requests_find(const batch_requests *requests, const char *custom_id);
