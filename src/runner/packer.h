/* Turns the engine's sequences into the step that runs: checks them, so that no kernel can stray,
 * and pads decode steps to a batch bucket, so that a few CUDA graphs serve all batch sizes. */
#pragma once

#include "runner/cache.h"
#include "runner/step.h"

#define MR_MAX_VERIFIED_TOKENS 8

typedef struct mr_packer {
    const mr_program *program;
    mr_limits limits;
    bool pads; /* the back end has graphs */

    mr_step *step;    /* the last one packed, in a block of mr_largest_step_bytes() */
    int32_t n_logits; /* its rows of logits without the padding */
    mr_write_set written;
} mr_packer;

/* What operators must be prepared for: draft verification has a sequence for each token. */
static inline mr_limits mr_limits_with_drafts(mr_limits limits)
{
    limits.sequences = MR_MAX(limits.sequences, MR_MIN(limits.tokens, MR_MAX_VERIFIED_TOKENS));
    return limits;
}

size_t mr_largest_step_bytes(const mr_program *program, const mr_limits *limits);

/* The size to which a decode step is padded; less than n_sequences if the limits allow none. */
int32_t mr_batch_bucket(const mr_limits *limits, int32_t n_sequences);

mr_status mr_packer_init(mr_packer *packer, const mr_program *program, const mr_limits *limits,
                         bool pads, mr_error *err);
void mr_packer_release(mr_packer *packer);

/* Allocates nothing. After a failure there are no logits, and the step must not run. */
mr_status mr_packer_pack(mr_packer *packer, const mr_step_sequence *sequences, int32_t n_sequences,
                         const mr_cache_memory *pools, mr_error *err);
