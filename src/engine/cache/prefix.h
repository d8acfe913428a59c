/* The prefix cache, as a sequence uses it: what it can start from, and what it leaves for others.
 *
 * A page of a full group serves every prefix that contains it. A recurrent state serves only the
 * length that it was saved at, and a window's pages only the lengths just after them. Keeping those
 * for every length would cost too much, so each sequence marks a few that are likely to recur. */
#pragma once

#include "engine/cache/paging.h"

/* A chat template may rewrite so many of a prompt's last tokens in the next turn, as when it opened
 * the reply with a tag for thinking that the history leaves out. */
#define MR_REWRITTEN_TOKENS 8

/* The length of a sequence's longest cached prefix. */
int32_t mr_prefix_cached_tokens(const mr_kv_cache *cache, mr_sequence *sequence);

/* Starts a sequence that holds no pages from its longest cached prefix, and sets its marks. */
void mr_prefix_reuse(mr_kv_cache *cache, mr_sequence *sequence);

/* Whether `other` is about to add the first block of `sequence` that the cache lacks. */
bool mr_prefix_is_computing(const mr_kv_cache *cache, mr_sequence *other, mr_sequence *sequence);

/* How many of its next `n_tokens` a step may take: a state can be saved only where a run ends. */
int32_t mr_prefix_limit_run(const mr_kv_cache *cache, const mr_sequence *sequence,
                            int32_t n_tokens);

/* Makes its complete blocks findable, and its state if that ends with one. A sequence that is not
 * shared only saves its state, for itself. */
void mr_prefix_publish(mr_kv_cache *cache, mr_sequence *sequence);

/* Takes a state that has gone past `length` back to the sequence's own snapshot, and returns the
 * length of that. Without one that is early enough it returns 0. */
int32_t mr_prefix_restore(mr_kv_cache *cache, mr_sequence *sequence, int32_t length);
void mr_prefix_discard_saved(mr_kv_cache *cache, mr_sequence *sequence);

/* Whether a block that has left a window is likely to be of use again. */
bool mr_prefix_is_worth_keeping(const mr_kv_cache *cache, const mr_sequence *sequence,
                                int32_t group, int32_t block);
