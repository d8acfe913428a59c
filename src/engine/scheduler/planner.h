/* The scheduler's internals. scheduler.c plans a step's decoding and drafts, prefill.c plans its
 * prompts, and both add their runs through planner.c. */
#pragma once

#include "engine/scheduler/scheduler.h"

/* The step that is being planned. */
typedef struct mr_planner {
    mr_scheduler *scheduler;
    mr_step_plan *plan;
    bool may_admit; /* false once a running sequence has been short of pages in this step */
} mr_planner;

/* The tokens that a sequence could run now: 1 if it decodes, more during prefill. If the logits of
 * its last known token are already scheduled, the token sampled from them counts too, though the
 * host has not seen it yet. */
static inline int32_t mr_pending_tokens(const mr_sequence *sequence)
{
    int32_t length = MR_MAX(sequence->n_tokens, sequence->next_logit + 1);
    return sequence->paused ? 0 : MR_MIN(length, sequence->goal) - sequence->computed;
}

/* ---- planner.c ------------------------------------------------------------------------------- */

/* Adds a run of up to `limit` tokens for a running sequence, and returns its length, which may be
 * 0. Allocates the run's pages, and preempts other sequences if it can get none. */
int32_t mr_plan_run(mr_planner *planner, mr_sequence *sequence, int32_t limit);

/* Releases all of a sequence's pages, so that it is recomputed. A running sequence goes back to the
 * front of the waiting queue. */
void mr_preempt(mr_scheduler *scheduler, mr_sequence *victim);

/* ---- prefill.c ------------------------------------------------------------------------------- */

/* The waiting sequence that should get the next free slot, or NULL. */
mr_sequence *mr_next_waiting(const mr_scheduler *scheduler);

/* Admits waiting sequences, and adds prefill runs of about `budget` tokens in all. */
void mr_plan_prefill(mr_planner *planner, int32_t budget);
