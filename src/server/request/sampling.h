/* Reads the sampling parameters (vLLM's SamplingParams), which all endpoints share. */
#pragma once

#include "server/generation.h"

/* `options` points into this struct, the generation and the request's JSON. */
typedef struct api_sampling {
    mr_request_options options;
    size_t n; /* choices for each prompt */
    mr_token_value *bias;
    int32_t *stop_tokens;
    char unique_salt[17]; /* for "cache_prompt": false, so that no other request shares a prefix */
} api_sampling;

/* The reply to a raw prompt is short by default, and "max_tokens": 0 asks for none. */
typedef enum api_prompt_kind { API_CHAT_PROMPT, API_RAW_PROMPT } api_prompt_kind;

/* A parameter that is left out has the model's default, and the request's stop strings and
 * logit_bias add to the model's. Also sets `gen->stream`. Release `out` even after an error. */
void api_sampling_read(api_sampling *out, api_generation *gen, api_fields fields,
                       api_prompt_kind kind);
void api_sampling_release(api_sampling *sampling);
