/* Runs the scheduler's plans on the executor, and gives the results to the jobs. Only the engine's
 * thread calls these functions.
 *
 * Scheduling overlaps with the device's work, as in SGLang's overlap scheduler: the forward pass of
 * step n + 1 is queued before the results of step n are read. That holds for rounds too,
 * unless their drafts come from the host (mr_scheduler_must_wait). A pipeline has a step in flight
 * for each of its stages. */
#pragma once

#include "base/memory.h"
#include "engine/job.h"
#include "executor/executor.h"

/* A step whose forward pass is queued. If a run's job ends meanwhile, or the run is undone, the
 * run's `sequence` becomes NULL. */
typedef struct mr_queued_step {
    mr_step_plan plan;
    double queued_at;
} mr_queued_step;

typedef struct mr_steps {
    mr_executor *executor;
    mr_scheduler *scheduler;
    mr_arena arena; /* holds all the arrays below */
    /* First the steps in flight, oldest first: their sampling is queued, but their results are not
     * collected. The one after them has runs only within an iteration of the engine's loop. */
    mr_queued_step queued[MR_MAX_RANKS + 1];
    int32_t n_in_flight;         /* at most the executor's n_stages */
    mr_step_sequence *sequences; /* these four are scratch for the executor's calls */
    mr_sample *samples;
    mr_sample_result *results;
    int32_t *drafts;

    double collected_at, seconds; /* when the last step was collected, and how long it took */
    bool stalled;                 /* nothing was in flight, and the last plan had nothing to run */

    /* Lists that the loop acts on and then empties. */
    mr_engine_job **need_masks; /* constrained jobs that have new tokens */
    int32_t n_need_masks;
    mr_engine_job *ended; /* jobs that have left the scheduler, latest first */

    /* The engine's fixed figures and its counters. The loop publishes a copy, in which it fills in
     * the scheduler's figures. */
    mr_engine_stats stats;
} mr_steps;

/* `steps` starts zeroed. Release its arena when done, even after a failure. */
mr_status mr_steps_init(mr_steps *steps, mr_executor *executor, mr_scheduler *scheduler,
                        mr_error *err);

/* Whether a step is in flight. */
static inline bool mr_steps_pending(const mr_steps *steps)
{
    return steps->n_in_flight > 0;
}

/* Each iteration of the loop calls the next three functions in turn. They are separate so that it
 * can announce ended jobs and post masks in between, without waiting for the CPU back end, which
 * does a step's work only in the last two. A failure is the executor's, and leaves no step in
 * flight.
 */

/* Plans the next step and queues its forward pass, unless `drain` is set or drafts make it wait.
 * Then waits for the oldest step, and gives its results to the jobs, unless a pipeline has room and
 * work for more. */
mr_status mr_steps_overlap(mr_steps *steps, bool drain, mr_error *err);

/* If that step is a round, waits for its drafts and gives them to the sequences. The device
 * verifies them meanwhile. Also tells the jobs in `need_masks` which drafts their masks must
 * follow. */
mr_status mr_steps_read_drafts(mr_steps *steps, mr_error *err);

/* Queues the sampling for that forward pass, and copies out any rows of logits that jobs want. */
mr_status mr_steps_sample(mr_steps *steps, mr_error *err);

/* Ends a job whose `finish` or `error` is set, even one that a queued step still runs, and adds it
 * to `ended`. */
void mr_steps_end_job(mr_steps *steps, mr_engine_job *job);
