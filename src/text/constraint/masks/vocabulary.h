/* The model's vocabulary as byte tries, for computing the token mask of an automaton's state. It is
 * immutable once built, and may be used from any number of threads. */
#pragma once

#include "text/constraint/masks/automaton.h"
#include "text/slice.h"
#include "text/tokenizer.h"

typedef struct mr_vocabulary mr_vocabulary;

/* The tokenizer must outlive it. `n_logits` may differ from the tokenizer's size. */
mr_status mr_vocabulary_create(mr_vocabulary **out, const mr_tokenizer *tokenizer, int32_t n_logits,
                               const int32_t *end_tokens, int32_t n_end_tokens, mr_error *err);
void mr_vocabulary_free(mr_vocabulary *vocabulary);

static inline bool mr_mask_allows(const uint32_t *mask, int32_t token)
{
    return mask[token / 32] >> token % 32 & 1;
}

static inline void mr_mask_allow(uint32_t *mask, int32_t token)
{
    mask[token / 32] |= 1u << token % 32;
}

int32_t mr_vocabulary_size(const mr_vocabulary *vocabulary);
int32_t mr_vocabulary_most_bytes(const mr_vocabulary *vocabulary); /* in one token */
size_t mr_vocabulary_mask_words(const mr_vocabulary *vocabulary);

/* The mask that allows every logit. */
const uint32_t *mr_vocabulary_full_mask(const mr_vocabulary *vocabulary);

/* Empty for an end token, and for a logit that has no token. */
mr_slice mr_vocabulary_text(const mr_vocabulary *vocabulary, int32_t token);

/* The longest token that `text` begins with, special or not; or -1. */
int32_t mr_vocabulary_longest_token(const mr_vocabulary *vocabulary, mr_slice text);

/* Writes the mask of the tokens that `state` allows. */
mr_status mr_vocabulary_fill_mask(uint32_t *mask, const mr_vocabulary *vocabulary,
                                  mr_automaton *automaton, int32_t state, mr_error *err);

/* The state after `token`, or MR_STATE_REJECT if the mask would not allow it. An end token leaves
 * the state as it is. */
int32_t mr_vocabulary_advance(const mr_vocabulary *vocabulary, mr_automaton *automaton,
                              int32_t state, int32_t token);
