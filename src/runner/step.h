/* Checks a step and packs it into one block of integers, which reaches the device in one copy.
 *
 * Where each array lies in the block depends only on the step's counts, and the page tables come
 * last. So the pointers in a recorded step hold for every later one of its size, at any context. */
#pragma once

#include "runner/cache.h"
#include "runner/runner.h"

typedef struct mr_step {
    const mr_program *program;
    mr_limits limits;
    bool pads; /* decode steps, to a size class; a few short runs become one, in a chain */

    int32_t *block;
    size_t n_words;    /* of the block in use */
    mr_batch counts;   /* padding included; the pointers are NULL */
    int32_t n_logits;  /* rows that the caller asked for */
    int32_t bucket;    /* the number of sequences in a padded step, and otherwise 0 */
    uint64_t *written; /* a hash set of cache slots or of states */
} mr_step;

/* What operators must be ready for: a chain has a sequence for each of its tokens. */
static inline mr_limits mr_limits_with_drafts(mr_limits limits)
{
    limits.sequences = MR_MAX(limits.sequences, MR_MIN(limits.tokens, MR_MAX_VERIFIED_TOKENS));
    return limits;
}

/* The size of the block for the largest step. */
size_t mr_step_bytes(const mr_program *program, const mr_limits *limits);

mr_status mr_step_init(mr_step *step, const mr_program *program, const mr_limits *limits, bool pads,
                       mr_error *err);
void mr_step_release(mr_step *step);

/* Allocates nothing. After a failure the step is empty. */
mr_status mr_step_pack(mr_step *step, const mr_step_sequence *sequences, int32_t n_sequences,
                       const mr_cache_memory *pools, mr_error *err);

/* A batch with these counts whose arrays lie in `block`, the step's own or a copy of it. */
mr_batch mr_step_batch(const mr_step *step, const mr_batch *counts, const int32_t *block);

/* The size to which a decode step is padded; less than n_sequences if the limits allow none. */
int32_t mr_batch_bucket(const mr_limits *limits, int32_t n_sequences);

static inline mr_batch mr_decode_counts(int32_t n)
{
    return (mr_batch){
        .n_tokens = n, .n_sequences = n, .n_logit_rows = n, .n_single = n, .longest_run = 1};
}
