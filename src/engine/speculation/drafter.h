/* Guesses how a reply goes on, by finding an earlier place in the same sequence that it is copying.
 *
 * A guess is scored against every new token, whether or not a step checked it. So backing off needs
 * no trial steps, and a token costs the same at any length. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A zeroed one never drafts. */
typedef struct mr_drafter {
    int32_t *latest; /* by the hash of an n-gram, the position after it; a later one overwrites */
    uint64_t size;   /* of that: a power of two */

    int32_t source;   /* the position whose token is expected to come again next */
    int32_t matched;  /* tokens before it that equal the sequence's last ones */
    int32_t required; /* how many must, for the source to be trusted */
    int32_t streak;   /* tokens that it has got right in a row, trusted or not */
} mr_drafter;

/* `length` is the most that the sequence may grow to. Returns false when memory runs out. */
bool mr_drafter_init(mr_drafter *drafter, const int32_t *prompt, int32_t n_prompt, int32_t length);
void mr_drafter_release(mr_drafter *drafter);

/* Takes in the last of `tokens`, which is new. */
void mr_drafter_observe(mr_drafter *drafter, const int32_t *tokens, int32_t n_tokens);

/* Writes up to `most` drafts after the tokens, and returns how many. */
int32_t mr_drafter_propose(const mr_drafter *drafter, int32_t *tokens, int32_t n_tokens,
                           int32_t limit);
