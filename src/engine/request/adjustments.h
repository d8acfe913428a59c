/* A request's penalties and biases, as the edits that the sampler applies to its logits. Each new
 * token changes one of them, so keeping them costs the same at any length. */
#pragma once

#include "backend/sampling.h"

typedef struct mr_adjustments {
    mr_logit_adjustment *entries;
    int32_t count;

    float repetition, presence, frequency;
    struct mr_token_record *records; /* beside each edit, what it is made from */
    int32_t capacity;                /* of both: a power of two */
    int32_t *index;                  /* [2 * capacity] a hash table of 1 + the place of an edit */
} mr_adjustments;

/* These return false when memory runs out. */
bool mr_adjustments_init(mr_adjustments *adjustments, const mr_request_options *options,
                         const int32_t *prompt, int32_t n_prompt);
bool mr_adjustments_count_generated(mr_adjustments *adjustments, int32_t token);

/* A token that is held off is chosen only if a mask allows no other. */
bool mr_adjustments_suppress(mr_adjustments *adjustments, const int32_t *tokens, int32_t n_tokens,
                             bool suppressed);

void mr_adjustments_release(mr_adjustments *adjustments);
