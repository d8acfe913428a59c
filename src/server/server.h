/* The API server of `millrace serve`.
 *
 * One thread runs the event loop and owns every connection (http/). It routes each request
 * (routes.c), and hands a POST to the generation core (generation.c). There a worker thread runs
 * the endpoint's adapter (openai/), which parses the body and submits engine requests. The engine's
 * thread wakes the event loop when they have tokens, and the adapter formats the response. */
#pragma once

#include "base/json.h"
#include "server/http/listener.h"

/* What holds for every request, beside the model's generation settings. Zero is none. */
typedef struct api_defaults {
    json_t *template_kwargs; /* beneath each request's "chat_template_kwargs" */
    int32_t max_tokens;      /* caps a request's own */
    bool seeded;             /* requests without a seed draw theirs from `seed`, not at random */
    uint64_t seed;
} api_defaults;

typedef struct api_options {
    const char *const *names; /* served model names; responses carry the first */
    size_t n_names;
    bool only_these_names; /* otherwise any name reaches the model */
    api_defaults defaults;
    const char *key;            /* the API key, or NULL */
    const char *const *origins; /* allowed by CORS; "*" is any */
    size_t n_origins;
    uint64_t max_body; /* this and the next are as in http_options */
    double client_timeout;
    double drain_delay; /* seconds after a signal in which /health gives 503, but all else works */
    /* Exits the process with this outcome. It is called if, when serving ends, a worker thread or
     * the engine is still busy with abandoned requests. If it is NULL, api_serve() waits. */
    void (*quit)(mr_status status, const mr_error *err);
} api_options;

/* Prints the address and serves until SIGTERM or SIGINT. It then drains: it finishes the requests
 * in flight, unless a second signal comes, which is a failure. If the engine fails, it gives
 * errors for a few seconds, and then returns the engine's. Takes over the listener's socket. */
mr_status api_serve(const http_listener *listener, mr_model *model, mr_engine *engine,
                    const api_options *options, mr_error *err);
