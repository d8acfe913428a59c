/* The prefix cache (automatic prefix caching): finding a sequence's longest cached prefix, and
 * publishing its blocks for later sequences. As in vLLM, a block's key is a chained hash of all
 * tokens up to its end.
 *
 * With full attention, a page serves every prefix that contains it. But a snapshot of recurrent
 * state serves only the length at which it was taken, and a sliding window's page only the lengths
 * just after it. Keeping these for every length would cost too much, so each sequence keeps them at
 * a few *marks*: the lengths that later requests are likely to share (sequence.h). */
#pragma once

#include "engine/cache/sequence.h"

/* A chat template may rewrite this many of a prompt's last tokens in the next turn, as when it
 * opened the reply with a thinking tag that the history leaves out. */
#define MR_REWRITTEN_TOKENS 8

/* The length, in tokens, of the longest cached prefix that the sequence could start from. */
int32_t mr_prefix_cached_tokens(const mr_kv_cache *cache, mr_sequence *sequence);

/* Starts a sequence that has no pages from its longest cached prefix, and sets its marks. Does
 * nothing without prefix caching. */
void mr_prefix_reuse(mr_kv_cache *cache, mr_sequence *sequence);

/* Whether `other` is about to publish the next block that `sequence` needs from the cache. */
bool mr_prefix_is_computing(const mr_kv_cache *cache, mr_sequence *other, mr_sequence *sequence);

/* Shortens a run of `n_tokens` to end at the next mark or at save_at, if the model has recurrent
 * state: a snapshot can be taken only where a run ends. */
int32_t mr_prefix_limit_run(const mr_kv_cache *cache, const mr_sequence *sequence,
                            int32_t n_tokens);

/* Publishes the sequence's full blocks, and its recurrent state if that is at the end of a block.
 * Without prefix caching it only takes the private snapshot, if the sequence is at save_at. */
void mr_prefix_publish(mr_kv_cache *cache, mr_sequence *sequence);

/* A round may pass the end of a block, rather than stop at it. Its state then serves as the
 * snapshot there, since it serves every position of the round (mr_recurrence).
 *
 * The first function says whether the round in flight may do so, in which case the next run should
 * leave that state as it is. The second publishes `state`, of a round that began at `start` and
 * whose accepted tokens end at `end`. */
bool mr_prefix_awaits_state(const mr_kv_cache *cache, const mr_sequence *sequence);
void mr_prefix_publish_round(mr_kv_cache *cache, mr_sequence *sequence, int32_t state,
                             int32_t start, int32_t end);

/* Rolls the recurrent state back to the sequence's private snapshot, and returns the length there.
 * Returns 0, and changes nothing, if that snapshot is missing or lies beyond `length`. */
int32_t mr_prefix_restore(mr_kv_cache *cache, mr_sequence *sequence, int32_t length);
void mr_prefix_discard_saved(mr_kv_cache *cache, mr_sequence *sequence);

/* Whether a block that has left a sliding window is likely to be reused: it lies in the window at a
 * mark, or after the prompt's mark, where a chat's next turn may resume. */
bool mr_prefix_is_worth_keeping(const mr_kv_cache *cache, const mr_sequence *sequence,
                                int32_t group, int32_t block);
