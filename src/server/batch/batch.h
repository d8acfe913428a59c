/* Runs an offline batch through the server's generation core and adapters, with no socket. */
#pragma once

#include "server/batch/results.h"

typedef struct batch_progress {
    size_t n_total;
    size_t n_kept, n_succeeded, n_failed; /* the first from an earlier run */
    int64_t generated_tokens;
} batch_progress;

typedef struct batch_watcher {
    /* After each request that has ended. `failure` is why it failed, or NULL. */
    void (*on_result)(void *user, const batch_progress *progress, const batch_request *request,
                      const char *failure);
    void *user;
} batch_watcher;

/* Answers the requests that are not done, keeping the engine's batch full. A request that fails
 * gets a result that says so. A signal, or a failure that is not one request's, ends the run.
 *
 * The engine's queue must have room for BATCH_MAX_QUEUE requests. */
enum { BATCH_MAX_IN_FLIGHT = 2048, BATCH_MAX_QUEUE = BATCH_MAX_IN_FLIGHT * API_MAX_CHOICES };
mr_status batch_run(batch_requests *requests, batch_results *results, mr_model *model,
                    mr_engine *engine, const api_options *options, batch_watcher watcher,
                    mr_error *err);
