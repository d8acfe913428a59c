/* Turns the engine's sequences into the step that runs: checks them, so that no kernel can stray,
 * and pads decode steps to a batch bucket, so that a few CUDA graphs serve all batch sizes. */
#pragma once

#include "runner/cache.h"
#include "runner/write_set.h"

typedef struct mr_packer {
    const mr_program *program;
    mr_limits limits;
    bool pads; /* the back end has graphs */

    mr_step *step;    /* the last one packed, in a block of mr_largest_step_bytes() */
    int32_t n_logits; /* its rows of logits without the padding */
    bool unsettled;   /* any of its sequences is */
    bool drafts;      /* any of its sequences takes drafts from the program */
    mr_write_set written;
} mr_packer;

size_t mr_largest_step_bytes(const mr_program *program, const mr_limits *limits);

/* The size to which a decode step is padded; less than n_sequences if the limits allow none. */
int32_t mr_batch_bucket(const mr_limits *limits, int32_t n_sequences);

mr_status mr_packer_init(mr_packer *packer, const mr_program *program, const mr_limits *limits,
                         bool pads, mr_error *err);
void mr_packer_release(mr_packer *packer);

/* Packs an ordinary step, or with `n_drafts` a round. Allocates nothing. After a failure there are
 * no logits, and the step must not run. */
mr_status mr_packer_pack(mr_packer *packer, const mr_step_sequence *sequences, int32_t n_sequences,
                         int32_t n_drafts, const mr_cache_memory *pools, mr_error *err);
