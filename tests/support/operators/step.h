/* Ragged batches for the cases, with their pages shuffled. */
#pragma once

#include "trial.h"

enum { MAX_RUNS = 40 };

/* A sequence's tokens in a step. */
typedef struct run {
    int32_t start, n_tokens;
} run;

typedef struct step_spec {
    const char *name;
    run runs[MAX_RUNS]; /* ends at the first that has no tokens */
} step_spec;

typedef struct step {
    mr_batch batch; /* with its arrays on the host */
    int32_t group;
    int32_t n_entries; /* of batch.pages */
    int32_t n_pages;   /* in the pool, some of them unused */
} step;

/* Every token's id is 0, and no row needs logits. Page 0 belongs to no sequence, and stands for
 * those that lie wholly before the window. */
step make_step(trial *t, const step_spec *spec, int32_t block_size, int32_t window, int32_t group);

/* A decode step if there are few tokens, and otherwise one sequence's prompt. */
step make_plain_step(trial *t, int32_t n_tokens);

/* Copies the arrays to the device, adding `page_shift` to each page number. */
mr_batch put_batch(side *s, const step *st, int32_t page_shift);
