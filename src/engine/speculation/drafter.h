/* Drafters, for speculative decoding: a drafter proposes tokens to follow a sequence, and a round
 * verifies them. Drafts change the speed, never the reply. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A drafter serves one sequence, on one thread at a time. It is one allocation, which begins with
 * this struct: release it with mr_free(). */
typedef struct mr_drafter {
    /* Returns how many drafts, up to `limit`, it has for the next round, and writes them from
     * tokens[n_tokens] on. Between calls, the first n_tokens only ever grow. */
    int32_t (*propose)(struct mr_drafter *drafter, int32_t *tokens, int32_t n_tokens,
                       int32_t limit);
    /* It writes nothing, since the round makes the drafts. So they need not wait for the host to
     * see the tokens before them. */
    bool on_device;
} mr_drafter;

/* These return NULL when memory runs out. */

/* The program's own drafter, of any kind that model/drafters/ builds. */
mr_drafter *mr_learned_drafter_create(void);

/* Prompt lookup (n-gram) speculation, for a sequence that may grow to `length` tokens. */
mr_drafter *mr_ngram_drafter_create(const int32_t *prompt, int32_t n_prompt, int32_t length);

/* Always proposes `count` tokens, picked at random from the sequence. It serves `random_drafts`,
 * which times the verification of drafts. */
mr_drafter *mr_random_drafter_create(int32_t count);
