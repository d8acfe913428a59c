/* The model's vocabulary as byte tries, for computing the token mask of an automaton's state. It is
 * immutable once built, and may be used from any number of threads. */
#pragma once

#include "text/constraint/automaton.h"
#include "text/tokenizer.h"

typedef struct mr_vocabulary mr_vocabulary;

/* The tokenizer must outlive it. `n_logits` may differ from the tokenizer's size. */
mr_status mr_vocabulary_create(mr_vocabulary **out, const mr_tokenizer *tokenizer, int32_t n_logits,
                               const int32_t *end_tokens, int32_t n_end_tokens, mr_error *err);
void mr_vocabulary_free(mr_vocabulary *vocabulary);

size_t mr_vocabulary_mask_words(const mr_vocabulary *vocabulary);

/* Writes the mask of the tokens that `state` allows. Returns false when memory
 * runs out. */
bool mr_vocabulary_fill_mask(uint32_t *mask, const mr_vocabulary *vocabulary,
                             mr_automaton *automaton, int32_t state);

/* The state after `token`, or MR_STATE_REJECT if the mask would not allow it. An end token leaves
 * the state as it is. */
int32_t mr_vocabulary_advance(const mr_vocabulary *vocabulary, mr_automaton *automaton,
                              int32_t state, int32_t token);
