/* A plan in the making, as scheduler.c and prompts.c share it. */
#pragma once

#include "base/numbers.h"
#include "engine/scheduler/scheduler.h"

typedef struct mr_planner {
    mr_scheduler *scheduler;
    mr_step_plan *plan;
    bool may_admit; /* no running sequence has been short of pages */
} mr_planner;

/* The tokens that a sequence could run now. Logits that are queued already stand for a token that
 * the host has not seen yet. */
static inline int32_t mr_pending_tokens(const mr_sequence *sequence)
{
    int32_t length = MR_MAX(sequence->n_tokens, sequence->next_logit + 1);
    return sequence->paused ? 0 : MR_MIN(length, sequence->goal) - sequence->computed;
}

/* Gives a running sequence a run of up to `most` tokens, and returns its length. */
int32_t mr_plan_run(mr_planner *planner, mr_sequence *sequence, int32_t limit);

/* The sequence that has the best claim to a free slot, or NULL. */
mr_sequence *mr_next_waiting(const mr_scheduler *scheduler);

/* Admits sequences, and gives prompts about `allowance` tokens. */
void mr_plan_prompts(mr_planner *planner, int32_t budget);
