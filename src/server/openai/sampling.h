/* Reads the request fields that chat completions and text completions share: the sampling
 * parameters (vLLM's SamplingParams) and the options of the response. */
#pragma once

#include "server/openai/response.h"

/* `options` points into this struct, the generation's openai_response and the request's JSON. */
typedef struct openai_sampling {
    mr_request_options options;
    size_t n;             /* choices for each prompt */
    mr_token_value *bias; /* for mr_free(), even after an error */
    char unique_salt[17]; /* for "cache_prompt": false, so that no other request shares a prefix */
} openai_sampling;

/* A parameter that is left out has the model's default, and the request's stop strings and
 * logit_bias add to the model's. Also sets `gen->stream` and the options in openai_response. */
void openai_sampling_read(openai_sampling *out, api_generation *gen, api_fields fields);

/* "max_completion_tokens", or else "max_tokens". */
int32_t openai_read_max_tokens(api_fields fields, int32_t fallback, int32_t least);
