/* The scheduler's internals. scheduler.c plans a step's decoding, prefill.c plans its
 * prompts within the time that time_limit.c allows, and both add their runs through planner.c.
 * rounds.c then adds drafts. */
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
    if (sequence->paused || sequence->in_pipeline) return 0;
    return MR_MIN(length, sequence->goal) - sequence->computed;
}

/* ---- planner.c ------------------------------------------------------------------------------- */

/* Adds a run of up to `limit` tokens for a running sequence, and returns its length, which may be
 * 0. Allocates the run's pages, and preempts other sequences if it can get none. */
int32_t mr_plan_run(mr_planner *planner, mr_sequence *sequence, int32_t limit);

/* Releases all of a sequence's pages, so that it is recomputed. A running sequence goes back to the
 * front of the waiting queue. */
void mr_preempt(mr_scheduler *scheduler, mr_sequence *victim);

/* ---- time_limit.c ---------------------------------------------------------------------------- */

/* The predicted times that a step must stay within; both are INFINITY if it has no limit. */
typedef struct mr_time_limit {
    double all;
    double out_of_turn; /* for adding a prompt out of turn: half of the time that prompts have */
} mr_time_limit;

/* Whether steps are limited while any sequence decodes: not on a device too slow for that. */
bool mr_has_time_limit(const mr_scheduler *scheduler);
void mr_time_limit_observe(mr_scheduler *scheduler, const mr_step_plan *plan, double seconds);

/* The limit of a step that has its decode runs, and no prompts yet. */
mr_time_limit mr_find_time_limit(const mr_planner *planner);

/* How many of `n_tokens` a sequence can add to the step, if that must end within `seconds`. */
int32_t mr_tokens_in_time(const mr_planner *planner, const mr_sequence *sequence, int32_t n_tokens,
                          double seconds);

/* ---- prefill.c ------------------------------------------------------------------------------- */

/* The waiting sequence that should get the next free slot, or NULL. */
mr_sequence *mr_next_waiting(const mr_scheduler *scheduler);

/* Whether the next prompt came in one *burst* with all the sequences that decode in the step: it
 * arrived before their prefill ended, is at most twice as long as theirs, and is its client's only
 * sequence. It has waited for them as they now wait for it, and small chunks would only make all of
 * them end later. So it is exempt from the throttle, provided that steps have a time limit. */
bool mr_prefill_is_burst(const mr_planner *planner);

/* Admits waiting sequences, and adds prefill runs of about `budget` tokens in all. */
void mr_plan_prefill(mr_planner *planner, int32_t budget);

/* ---- rounds.c -------------------------------------------------------------------------------- */

/* Whether the running sequences, which all decode, would best pass a pipeline together in a round.
 * A round starts in the last stage, with its drafts, and so overlaps with no other step. */
bool mr_pipeline_would_draft(const mr_scheduler *scheduler);

/* Makes a round of a finished plan, if it only decodes and drafts would pay. */
void mr_plan_round(mr_planner *planner);
