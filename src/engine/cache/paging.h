/* A sequence's page tables and recurrent state: allocating them as it grows, in all cache groups
 * together, and releasing them when a sliding window moves on or the sequence is cut back.
 *
 * The device runs steps in order. So a page may be given to another sequence as soon as the last
 * step that reads it is queued, and shared as soon as the step that fills it is queued. */
#pragma once

#include "engine/cache/sequence.h"

/* Allocate and free a sequence's host arrays, with room for `length` tokens; they touch no page.
 * Any thread that has the sequence to itself may call them. False means out of memory. */
bool mr_sequence_reserve(mr_sequence *sequence, const mr_kv_cache *cache, int32_t length);
void mr_sequence_release(mr_sequence *sequence);

/* Whether the sequence's known tokens would fit, in steps of `step_tokens`, and leave `spare` pages
 * in each group from which they need any. */
bool mr_paging_has_room(const mr_kv_cache *cache, const mr_sequence *sequence, int32_t step_tokens,
                        int32_t spare);

/* Allocates pages for up to `n_tokens` positions after `computed`, and returns how many positions
 * have pages. Unless it returns 0, a recurrent model's sequence now also has a state to write, so
 * the caller must schedule a run. */
int32_t mr_paging_extend(mr_kv_cache *cache, mr_sequence *sequence, int32_t n_tokens);

/* Allocates pages for drafts, up to position `length` - 1, and returns how many positions from 0 on
 * have pages. */
int32_t mr_paging_reserve(mr_kv_cache *cache, mr_sequence *sequence, int32_t length);

/* Undoes the last run, which began at `start`. Returns false if there is no recurrent state to go
 * back to, as when the run updated it in place; the caller must then truncate to 0. */
bool mr_paging_undo_run(mr_kv_cache *cache, mr_sequence *sequence, int32_t start);

/* Must be called between any two runs of a sequence. Publishes its full blocks to the prefix cache,
 * and releases the pages that have left a window and any old state that the last run read. Returns
 * whether it released anything. */
bool mr_paging_advance(mr_kv_cache *cache, mr_sequence *sequence);

/* Releases the pages from position `length` on. With prefix caching, `length` must be 0.
 *
 * `computed` may end up below `length`, and the difference is then recomputed. A recurrent state
 * can go back only to its snapshot at save_at, or else to 0; and if a window has already released
 * pages that the new end attends to, the sequence goes back to 0. */
void mr_paging_truncate(mr_kv_cache *cache, mr_sequence *sequence, int32_t length);
