/* A request's logit processors (logit_bias; the repetition, presence and frequency penalties; and
 * min_tokens), kept as the sparse list of logit adjustments that the sampler applies. The list is
 * updated in place, so a new token costs the same at any length. */
#pragma once

#include "backend/sampling.h"

typedef struct mr_token_list {
    const int32_t *tokens;
    int32_t count;
} mr_token_list;

typedef struct mr_adjustments {
    mr_logit_adjustment *entries; /* for the sampler: at most one for a token */
    int32_t count;

    float repetition, presence, frequency;
    int32_t n_suppressed; /* tokens still to generate while the end tokens are suppressed */
    mr_token_list end_tokens;
    struct mr_token_record *records; /* beside each entry, what it is computed from */
    int32_t capacity;                /* of `entries` and `records`: a power of two */
    int32_t *index; /* [2 * capacity] a hash table by token, of 1 + an entry's index, or 0 */
} mr_adjustments;

/* These two return false when memory runs out. `end_tokens` is not copied. */
bool mr_adjustments_init(mr_adjustments *adjustments, const mr_request_options *options,
                         mr_token_list end_tokens, mr_token_list prompt);
bool mr_adjustments_count_generated(mr_adjustments *adjustments, int32_t token);

/* Gives the mr_sample.revisions for the row after `n_drafts` drafts, of which each earlier row
 * takes one fewer. Returns false if drafts change no adjustment. */
bool mr_adjustments_revise(mr_logit_adjustment *revisions, const mr_adjustments *adjustments,
                           const int32_t *drafts, int32_t n_drafts);

void mr_adjustments_release(mr_adjustments *adjustments);
