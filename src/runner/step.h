/* A step is one forward pass over a ragged batch, as a self-contained block of integers: a header,
 * and then the arrays of mr_batch. It reaches the device in one copy, and holds no pointers, so
 * another process could run the same bytes.
 *
 * Where each array lies depends only on the header's counts, and the page tables come last. So the
 * pointers in a CUDA graph hold for every later step of its bucket, at any context length.
 *
 * Nothing here checks its input. The runner's packer and the public mr_plan each do that first. */
#pragma once

#include "backend/backend.h"

/* Page 0 of each group takes the writes of padding, and belongs to no sequence. */
#define MR_SPARE_PAGE 0

/* One sequence's part of a step. */
typedef struct mr_step_sequence {
    const int32_t *tokens; /* NULL: one token, the last that was sampled into `slot` */
    int32_t n_tokens;
    int32_t start;    /* the first token's position */
    int32_t n_logits; /* its last so many tokens need logits */
    int32_t slot;     /* below limits.sequences */
    /* Page tables from position 0, long enough for the new tokens. An entry that lies wholly
     * before the first new token's window may be MR_SPARE_PAGE. */
    const int32_t *pages[MR_MAX_CACHE_GROUPS];
    /* If the program has recurrent state: the one at `start`, which is not read if that is 0, and
     * the one to leave after the new tokens. They may be the same. */
    int32_t old_state, new_state;
} mr_step_sequence;

/* Steps with the same key launch the same kernels, unless the bucket is 0. */
typedef struct mr_graph_key {
    int32_t passes;          /* bit i runs the program's pass i */
    int32_t bucket;          /* the batch size that a decode step is padded to; 0 for any other */
    int32_t verifies_drafts; /* as in mr_batch */
} mr_graph_key;

/* The header. The counts are those of mr_batch, and include any padding. */
typedef struct mr_step {
    int32_t n_groups, has_states;
    mr_graph_key key;
    int32_t n_tokens, n_sequences, n_logit_rows, n_single, longest_run;
    int32_t n_pages; /* entries of all page tables; mr_step_pack() sets it */
} mr_step;

/* The header of a step with no sequences yet. */
mr_step mr_empty_step(const mr_program *program);
void mr_step_count(mr_step *step, const mr_step_sequence *sequence);

/* The header of a decode step of `bucket` sequences. */
mr_step mr_decode_step(const mr_program *program, int32_t bucket);

/* The size of the whole block. */
size_t mr_step_bytes(const mr_step *step);

/* The entries of a sequence's page table that its step reads or writes: `*first` to `*end - 1`. */
void mr_step_page_range(int32_t *first, int32_t *end, const mr_program *program, int32_t group,
                        const mr_step_sequence *sequence);

/* Writes the arrays after a header. If that counts more than `n_sequences`, the rest are padding.
 */
void mr_step_pack(mr_step *step, const mr_program *program, const mr_step_sequence *sequences,
                  int32_t n_sequences);

/* The batch of a step whose block, or a copy of it on a device, lies at `block`. */
mr_batch mr_step_batch(const mr_step *step, const void *block);

/* A hash set of numbers that are not negative, for finding two writes to one place. */
typedef struct mr_write_set {
    uint64_t *entries; /* [mr_write_set_size()] */
    size_t size;
} mr_write_set;

size_t mr_write_set_size(int32_t n_members);
void mr_write_set_clear(mr_write_set *set, int32_t n_members);
/* Says whether the set has the member already, and adds it if asked. */
bool mr_write_set_has(mr_write_set *set, uint64_t member, bool add);

/* A cache slot, page * block_size + row, that two of a packed step's first `n_tokens` tokens would
 * write; or -1. They would race, and quietly spoil both their sequences. */
int64_t mr_step_find_conflict(const mr_step *step, int32_t n_tokens, int32_t group,
                              int32_t block_size, mr_write_set *set);
