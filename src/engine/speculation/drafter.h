/* Drafters, for speculative decoding: a drafter proposes tokens to follow a sequence, and the next
 * step verifies them (request/generation.c). Drafts change the speed, never the reply. */
#pragma once

#include <stdint.h>

/* A drafter serves one sequence, on one thread at a time. It is one allocation, which begins with
 * this struct: release it with mr_free(). */
typedef struct mr_drafter {
    /* Writes up to `limit` drafts from tokens[n_tokens] on, and returns how many. Between calls,
     * the first n_tokens only ever grow.
     *
     * Each draft must be a token that is already in the sequence. All rows of a run are sampled
     * with the same logit adjustments, and a new token would change the repetition penalty. */
    int32_t (*propose)(struct mr_drafter *drafter, int32_t *tokens, int32_t n_tokens,
                       int32_t limit);
} mr_drafter;

/* These return NULL when memory runs out. */

/* Prompt lookup (n-gram) speculation, for a sequence that may grow to `length` tokens. */
mr_drafter *mr_ngram_drafter_create(const int32_t *prompt, int32_t n_prompt, int32_t length);

/* Always proposes `count` tokens, picked at random from the sequence. It serves `random_drafts`,
 * which times the verification of drafts. */
mr_drafter *mr_random_drafter_create(int32_t count);
