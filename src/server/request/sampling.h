/* Reads the sampling parameters (vLLM's SamplingParams), which all endpoints share. */
#pragma once

#include "server/generation.h"

/* `options` points into this struct, the generation and the request's JSON. */
typedef struct api_sampling {
    mr_request_options options;
    size_t n;             /* choices for each prompt */
    mr_token_value *bias; /* for mr_free(), even after an error */
    char unique_salt[17]; /* for "cache_prompt": false, so that no other request shares a prefix */
} api_sampling;

/* A parameter that is left out has the model's default, and the request's stop strings and
 * logit_bias add to the model's. Also sets `gen->stream`. */
void api_sampling_read(api_sampling *out, api_generation *gen, api_fields fields);

/* "max_completion_tokens", or else "max_tokens". */
int32_t api_read_max_tokens(api_fields fields, int32_t fallback, int32_t least);
