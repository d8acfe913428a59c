/* The fields that chat and plain completions share. */
#pragma once

#include "server/job.h"

enum { API_MAX_STOPS = 64 };

/* `options` points into this, and into the request's JSON. */
typedef struct api_sampling {
    mr_request_options options;
    size_t n; /* choices for each prompt */
    const char *stop[API_MAX_STOPS];
    mr_token_value *bias;
} api_sampling;

/* Also sets how the job is to be answered. What is left out has the model's default. */
void api_sampling_read(api_sampling *out, api_job *job, api_fields fields);
void api_sampling_release(api_sampling *sampling);

/* "max_completion_tokens" or "max_tokens". */
int32_t api_read_max_tokens(api_fields fields, int32_t fallback, int32_t least);
