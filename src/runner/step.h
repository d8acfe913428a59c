/* A step is one forward pass over a ragged batch, as a self-contained block of integers: a header,
 * and then the arrays of mr_batch. It reaches the device in one copy, and holds no pointers, so
 * another process could run the same bytes.
 *
 * Where each array lies depends only on the header's counts, and the page tables come last. So the
 * pointers in a CUDA graph hold for every later step of its bucket, at any context length.
 *
 * The step of a round (mr_round) also has the batches of the drafter's passes.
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
    /* If not 0, its one token follows a round whose results the host has not seen. The device moves
     * `start` on by the drafts that the round accepts, which are at most so many. */
    int32_t unsettled;
    /* In a round, where its one token is the anchor: the host's drafts, after which its rows get
     * token 0; or, unless `params` is NULL, how the program's drafter samples for it. */
    int32_t n_drafts;
    const int32_t *drafts;
    const mr_draft_params *params;
} mr_step_sequence;

/* Steps with the same key launch the same kernels, unless the bucket is 0. */
typedef struct mr_graph_key {
    int32_t passes; /* bit i runs the program's pass i */
    int32_t bucket; /* the batch size that a decode step or a round is padded to; 0 for any other */
    int32_t n_drafts; /* of each sequence in a round; 0 in any other step */
} mr_graph_key;

/* The header. The counts are those of mr_batch, and include any padding. */
typedef struct mr_step {
    int32_t n_groups, has_states, has_rounds;
    mr_graph_key key;
    int32_t n_tokens, n_sequences, n_logit_rows, n_single, longest_run;
    /* In a round: how often MR_PASS_DRAFT runs, and the tokens that a sequence has in each; or 0.
     */
    int32_t n_draft_passes, draft_run;
    int32_t first_draft_slot; /* where mr_round.drafts starts in mr_batch.slots */
    int32_t n_pages;          /* entries of all page tables; mr_step_pack() sets it */
    int32_t prefill_context;  /* as in mr_batch; it sets this too */
} mr_step;

/* The header of a step with no sequences yet. */
mr_step mr_empty_step(const mr_program *program);
void mr_step_count(mr_step *step, const mr_step_sequence *sequence);

/* The header of a decode step of `bucket` sequences. */
mr_step mr_decode_step(const mr_program *program, int32_t bucket);

/* The header of a round that is not padded. The sequences' own slots number `n_slots`. */
mr_step mr_round_step(const mr_program *program, int32_t n_sequences, int32_t n_drafts,
                      int32_t n_slots);

/* The positions, from its start on, that a sequence may write in a step. */
int32_t mr_step_reach(const mr_step *step, const mr_step_sequence *sequence);

/* The size of the whole block. */
size_t mr_step_bytes(const mr_step *step);

/* The entries of a sequence's page table that its step reads or writes: `*first` to `*end - 1`. */
void mr_step_page_range(int32_t *first, int32_t *end, const mr_step *step,
                        const mr_program *program, int32_t group, const mr_step_sequence *sequence);

/* Writes the arrays after a header. If that counts more than `n_sequences`, the rest are padding.
 */
void mr_step_pack(mr_step *step, const mr_program *program, const mr_step_sequence *sequences,
                  int32_t n_sequences);

/* The batch of a step whose block, or a copy of it on a device, lies at `block`. */
mr_batch mr_step_batch(const mr_step *step, const void *block);

/* Likewise, the batch of one of a round's draft passes. */
mr_batch mr_step_draft_batch(const mr_step *step, const void *block, int32_t pass);

/* Likewise, the arguments of the back end's advance_positions(). */
typedef struct mr_step_positions {
    int32_t *positions;
    const int32_t *slots;
    int32_t count;
} mr_step_positions;

mr_step_positions mr_step_unsettled(const mr_step *step, void *block);
