/* The scheduler: continuous batching with chunked prefill. It decides what each step runs, and
 * knows nothing of threads or devices.
 *
 * Each step first gives a token to the running sequences that decode, and what is left of its token
 * budget goes to prompts (prefill.c). While any sequence decodes, the prompts get only as many
 * tokens as let the step end within a time limit.
 *
 * Fairness is between *clients*: the sequences of one mr_request_options.group. The throttle limits
 * a client that would slow another's decoding, and a free slot in the batch goes to the client with
 * the fewest running sequences.
 *
 * When slots, pages or recurrent states run out, the newest sequence of the client with the most is
 * preempted: it releases its pages and is recomputed later.
 *
 * A step that only decodes may become a round of speculation (rounds.c). Drafts get what is left
 * over, and never cost another sequence its slot or its pages.
 *
 * A pipeline has a step in flight for each stage. There a sequence waits for its token before it
 * runs again, so each step takes only its part of those that decode. The chunks of a prompt follow
 * each other without waiting. */
#pragma once

#include "backend/backend.h"
#include "engine/scheduler/cost_model.h"
#include "engine/scheduler/draft_policy.h"
#include "engine/scheduler/queues.h"
#include "engine/scheduler/throttle.h"

/* The positions past its known tokens for which a sequence's host arrays must have room: those of a
 * round in flight, of the round behind it, and of the token after that. */
#define MR_LOOKAHEAD (2 * (1 + MR_MAX_DRAFTS) + 1)

/* A *run*: the consecutive tokens of one sequence that one step computes. If start equals
 * sequence->n_tokens, its one token is the one that the previous step sampled, which is still only
 * on the device. In a round that token is the anchor, and its drafts are not counted in n_tokens or
 * n_logits until they are accepted. */
typedef struct mr_run {
    mr_sequence *sequence;
    int32_t start, n_tokens;
    int32_t n_logits;             /* its last n_logits tokens need logits */
    int32_t n_drafts;             /* in a round: the rows after the anchor that are not padding */
    int32_t unsettled;            /* the most by which the round before may still raise `start` */
    int32_t old_state, new_state; /* the recurrent states that it reads and writes */
    int32_t n_samples;            /* for the caller: how many of its rows were sampled */
} mr_run;

/* The batch of one step. */
typedef struct mr_step_plan {
    mr_run *runs; /* the caller's array of limits.sequences; runs of one token come first */
    int32_t n_runs, n_tokens, n_logits;
    int32_t n_drafts;  /* in a round: the rows that every run has after its anchor */
    mr_step_load load; /* as the throttle sees it */
    mr_step_work work; /* as the cost model sees it */
    /* A sequence that runs alone and still cannot get a page, for the caller to end; or NULL. */
    mr_sequence *stuck;
} mr_step_plan;

typedef struct mr_scheduler {
    mr_kv_cache *cache;
    mr_limits limits; /* sequences <= logit_rows <= tokens */
    mr_queues queues;
    mr_throttle throttle;
    mr_cost_model cost_model;
    mr_draft_policy draft_policy;
    int32_t n_stages;     /* of the pipeline; 1 unless the caller sets it */
    int32_t block_tokens; /* as in mr_program_drafter */
    double step_seconds;  /* the time limit of a step while any sequence decodes; or INFINITY */
    int32_t n_overruns;   /* how many of the smallest steps have exceeded that limit, in a row */
    bool short_of_pages; /* the next waiting sequence cannot be admitted until pages are released */
    uint64_t n_plans, preemptions;
} mr_scheduler;

/* `min_chunk` is the throttle's. The time limit cuts steps to a multiple of it. */
mr_status mr_scheduler_init(mr_scheduler *scheduler, mr_kv_cache *cache, const mr_limits *limits,
                            int32_t min_chunk, double step_seconds, mr_error *err);
/* Lets steps become rounds, as far as the program is prepared for them. */
void mr_scheduler_allow_rounds(mr_scheduler *scheduler, const mr_program *program);
void mr_scheduler_release(mr_scheduler *scheduler);

/* Puts a new or a parked sequence in the waiting queue. Its goal must be at most
 * mr_kv_cache_longest(). */
mr_status mr_scheduler_add(mr_scheduler *scheduler, mr_sequence *sequence, mr_error *err);

/* Parks a sequence: it stops running, but keeps the pages of its first `length` positions. */
void mr_scheduler_park(mr_scheduler *scheduler, mr_sequence *sequence, int32_t length);

/* Removes a sequence and releases its pages, at any time: even while a queued step runs it. */
void mr_scheduler_remove(mr_scheduler *scheduler, mr_sequence *sequence);

/* Plans the next step, and updates the sequences as if that step had run.
 *
 * The caller may be one step behind: before it plans step n + 2 it must have processed step n, by
 * appending each sampled token to its sequence, and by parking or removing each sequence that has
 * reached its goal. In a pipeline it may be any number of steps behind. */
void mr_scheduler_plan(mr_step_plan *plan, mr_scheduler *scheduler);

/* Learns from a step that took `seconds`. `next` is the plan queued behind it, and has no runs if
 * there is none. */
void mr_scheduler_observe(mr_scheduler *scheduler, const mr_step_plan *plan,
                          const mr_step_plan *next, double seconds);

/* Undoes a run of the last plan whose logits will not be sampled, so that it is scheduled again. If
 * the run overwrote its recurrent state, the sequence is preempted. */
void mr_scheduler_undo_run(mr_scheduler *scheduler, const mr_run *run);

/* Whether the caller must process the results of `plan`, the last one, before it plans again. That
 * is so if the next step is likely to verify the host's drafts, which can only follow a token that
 * the host knows; or, in a pipeline, any drafts. */
bool mr_scheduler_must_wait(const mr_scheduler *scheduler, const mr_step_plan *plan);

/* Adds the accepted drafts to a run that had some, once the caller has appended its tokens. The
 * rejected drafts' pages stay allocated, and are overwritten. `ends` says that the sequence stops
 * here, perhaps short of what the device has accepted. */
void mr_scheduler_settle_run(mr_scheduler *scheduler, mr_run *run, int32_t n_accepted, bool ends);

/* Gives the runs of `next` their true starts, once those of the plan before are settled. */
void mr_scheduler_settle_starts(mr_step_plan *next);

/* The position of the run's first token that has logits. */
static inline int32_t mr_run_first_logit(const mr_run *run)
{
    return run->start + run->n_tokens - run->n_logits;
}

/* Whether the run brings its sequence to its goal. */
static inline bool mr_run_is_last(const mr_run *run)
{
    return run->start + run->n_tokens == run->sequence->goal;
}
