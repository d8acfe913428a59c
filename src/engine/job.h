/* A *job* is a sequence that the engine's thread runs for a caller, until it reaches its goal or
 * ends early. There are two types: a generation request (request/), whose outputs are sampled
 * tokens, and an append to a session (session.c), whose outputs are rows of logits. */
#pragma once

#include <stdatomic.h>

#include "backend/sampling.h"
#include "engine/masks.h"
#include "engine/scheduler/scheduler.h"

typedef struct mr_engine_job {
    mr_sequence sequence; /* first, so that the scheduler's pointers can be cast to jobs */
    const struct mr_job_type *type;
    mr_engine *engine;
    /* One reference is the caller's, one the engine's from submission to the end, and one a mask
     * task's while that is in flight. */
    atomic_int ref_count;
    mr_mask_task mask_task;   /* unused unless it is constrained */
    mr_draft_params sampling; /* if it generates: what a drafter needs to know of that */
    bool cancelled;           /* under the engine's lock */

    /* From submission to the end, these belong to the engine's thread. */
    int32_t n_generated;        /* tokens sampled and appended to the sequence */
    double started_at;          /* for a counted job: when it first ran, by mr_now(); or 0 */
    int32_t cached_tokens;      /* for a counted job: the tokens that the prefix cache supplied */
    mr_finish finish;           /* how it ended, unless it failed */
    mr_error error;             /* why it failed */
    struct mr_engine_job *next; /* in the list of arrivals, or of ended jobs */
} mr_engine_job;

/* What a job wants from a run's rows of logits: samples, or the rows themselves. */
typedef struct mr_outputs {
    /* Given to the job. */
    int32_t first_row;  /* the run's first, among the step's rows of logits */
    mr_sample *samples; /* room for one sample a row, those of drafts included */

    /* Set by the job, if it wants them. */
    int32_t n_samples; /* that it has written to `samples` */
    float *logits;     /* where to copy all of the run's rows */
} mr_outputs;

/* A type of job. The entries are listed in the order of a job's life, and all but `destroy` are
 * called on the engine's thread. Each says whether the engine's lock is held; a request's on_ready
 * is the caller's code, so only entries that run without the lock may call it. */
typedef struct mr_job_type {
    /* Such jobs count towards max_requests, and in the statistics of requests and prompts. */
    bool counted;

    /* Lock held. Prepares a job that has arrived, just before the scheduler gets its sequence. A
     * failure ends the job. */
    mr_status (*begin)(mr_engine_job *job, mr_error *err);

    /* Lock not held. Says what the job wants from a run that has logits. By then the run's forward
     * pass is queued, the job's previous run has been accepted, and any drafts follow the
     * sequence's tokens. */
    void (*request_outputs)(mr_outputs *out, mr_engine_job *job, const mr_run *run);

    /* Lock not held. Takes a collected run and its run->n_samples results. To end the job it sets
     * job->finish or job->error, which it must do at the last run. */
    void (*accept)(mr_engine_job *job, mr_run *run, const mr_sample_result *results, double now);

    /* Lock held or not. Takes the sequence of a job that has ended out of the scheduler's waiting
     * and running queues. The sequence may be in neither. */
    void (*unschedule)(mr_engine_job *job);

    /* Lock not held. Tells the caller that the job has ended, with job->finish or job->error. */
    void (*end)(mr_engine_job *job);

    /* Any thread, lock held or not. Frees the job when its last reference goes. */
    void (*destroy)(mr_engine_job *job);
} mr_job_type;

static inline bool mr_job_is_constrained(const mr_engine_job *job)
{
    return job->mask_task.rows.matchers[0] != NULL;
}

static inline bool mr_job_has_ended(const mr_engine_job *job)
{
    return job->finish != MR_FINISH_NONE || job->error.status != MR_OK;
}

static inline void mr_job_unref(mr_engine_job *job)
{
    if (atomic_fetch_sub(&job->ref_count, 1) == 1) job->type->destroy(job);
}
