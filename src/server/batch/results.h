/* The output of an offline batch, in OpenAI's format: JSON Lines of
 * {"id", "custom_id", "response": {"status_code", "request_id", "body"}, "error"}.
 *
 * The file is also the batch's checkpoint. Each success is appended as it comes, and the failures
 * follow them all. So a run resumes by keeping the successes and cutting off the rest: a line that
 * was torn, and the failures, which are tried again. */
#pragma once

#include <stdio.h>

#include "server/batch/requests.h"

/* A zeroed one can be released. */
typedef struct batch_results {
    FILE *stream;
    const char *name;   /* for messages */
    bool resumable;     /* it is a regular file */
    size_t n_kept;      /* from an earlier run */
    mr_buffer failures; /* their lines */
} batch_results;

/* Opens and locks the file, or takes standard output if `path` is NULL, and marks the requests that
 * are done. A file that holds anything but results of these requests is refused, unchanged. Release
 * `out` even after a failure. */
mr_status batch_results_open(batch_results *out, const char *path, batch_requests *requests,
                             mr_error *err);

/* Adds the response of a generation that has ended. */
mr_status batch_results_add(batch_results *results, const batch_request *request,
                            const api_generation *gen, mr_error *err);

/* Writes the failures, once every request has ended, and waits for the disk. */
mr_status batch_results_finish(batch_results *results, mr_error *err);

void batch_results_release(batch_results *results);
