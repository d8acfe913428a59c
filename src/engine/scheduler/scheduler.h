/* Decides what each step runs. It knows nothing of threads or devices.
 *
 * A *client* is the sequences of one group. Running sequences that decode are served first, and
 * what is left of the step goes to prompts, as chunked prefill; the throttle limits both where one
 * client would slow another. Free slots go to the client that has fewest. When slots, pages or
 * states run out, the youngest sequence of the client that has most is pre-empted: it gives up what
 * it holds and is computed again later.
 *
 * A small step that only decodes also checks drafts. They get what is left over, and never cost
 * another sequence its place or its pages. */
#pragma once

#include "backend/backend.h"
#include "engine/scheduler/queues.h"
#include "engine/scheduler/throttle.h"

/* A step with drafts has at most one token more than this, all told: up to eight tokens, a step
 * costs little more than reading the weights. */
#define MR_MAX_DRAFTS 7

/* A sequence's part in a step. Its token is on the device alone if start == sequence->n_tokens. */
typedef struct mr_run {
    mr_sequence *sequence;
    int32_t start, n_tokens;
    int32_t n_logits; /* for its last so many tokens */
    int32_t n_drafts; /* its last so many tokens are guesses */
    int32_t old_state, new_state;
} mr_run;

typedef struct mr_step_plan {
    mr_run *runs; /* the caller's, with room for limits.sequences; single tokens come first */
    int32_t n_runs, n_tokens, n_logits, n_drafts;
    mr_step_load load;  /* for the caller to give to the throttle, with the time of the step */
    mr_sequence *stuck; /* it has the cache to itself, and still the device gives it no page */
} mr_step_plan;

typedef struct mr_scheduler {
    mr_kv_cache *cache;
    mr_limits limits; /* sequences <= logit_rows <= tokens */
    mr_queues queues;
    mr_throttle throttle;
    bool short_of_pages; /* the next in line cannot be admitted until some are given back */
    uint64_t n_plans, preemptions;
} mr_scheduler;

mr_status mr_scheduler_init(mr_scheduler *scheduler, mr_kv_cache *cache, const mr_limits *limits,
                            int32_t min_chunk, mr_error *err);
void mr_scheduler_release(mr_scheduler *scheduler);

/* Queues a new or a parked sequence, whose goal is no more than mr_paging_longest(). */
mr_status mr_scheduler_add(mr_scheduler *scheduler, mr_sequence *sequence, mr_error *err);

/* Takes a sequence out of the running, with the pages of its first `length` positions. */
void mr_scheduler_park(mr_scheduler *scheduler, mr_sequence *sequence, int32_t length);

/* Forgets a sequence in any state, even one that a queued step still runs. */
void mr_scheduler_remove(mr_scheduler *scheduler, mr_sequence *sequence);

/* Plans the next step, and counts it as queued. The caller may be one step behind: before it plans
 * again, it must have dealt with the step before this one, by appending each drawn token to its
 * sequence and by parking or removing each sequence that reached its goal. */
void mr_scheduler_plan(mr_step_plan *plan, mr_scheduler *scheduler);

/* Takes back a run of the last plan, from whose logits nothing will be drawn. */
void mr_scheduler_undo_run(mr_scheduler *scheduler, const mr_run *run);

/* Whether the caller must deal with this step, the last one planned, before it plans again: the
 * step checks drafts, or the next one is likely to, and drafts can only follow a known token. */
bool mr_scheduler_must_wait(const mr_scheduler *scheduler, const mr_step_plan *plan);

/* Makes a decoding run, and what its sequence has computed, end after so many drafts. The caller
 * cuts a run to those that were accepted as soon as it has appended the run's tokens, lest a block
 * with a rejected one be published. The pages stay, to be written again. */
void mr_run_set_drafts(mr_run *run, int32_t n_drafts);
