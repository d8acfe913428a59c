/* Computes the token masks of constrained decoding on worker threads, so that a costly schema
 * delays only its own job.
 *
 * After each step that gives a job new tokens, the engine's thread posts the job, which pauses its
 * sequence. A worker then has the job's matchers to itself, until the engine's thread takes the job
 * back and resumes it. The engine's lock is held for everything here, except computing a mask and
 * mr_masks_stop(). */
#pragma once

#include <pthread.h>

#include "engine/row_masks.h"

enum { MR_MAX_MASK_THREADS = 8 };

struct mr_engine_job;

/* The work of computing a job's next masks. */
typedef struct mr_mask_task {
    mr_row_masks rows; /* with the result, unless `error` holds a failure */
    double deadline;   /* for the masks of drafts */
    mr_error error;
    double seconds;      /* that the last masks took to compute */
    uint64_t awaited_in; /* the task is awaited while this equals masks.batch */
    bool abandoned;      /* the job has ended, so a worker can skip it */
    struct mr_engine_job *next;
} mr_mask_task;

/* In a *batch*, the engine's thread posts the jobs of one step and waits a little for some of them,
 * the *awaited* ones. */
typedef struct mr_masks {
    struct mr_engine_job *posted, *last_posted; /* waiting for a worker, oldest first */
    struct mr_engine_job *done;                 /* waiting for mr_masks_take() */
    int32_t n_in_flight;                        /* posted, and not yet taken back */
    int32_t n_awaited;                          /* in this batch, and not yet done */
    uint64_t batch;
    pthread_cond_t changed; /* wakes the workers */
    bool closing;
    int n_workers;
    struct mr_mask_worker {
        mr_engine *engine;
        pthread_t thread;
        uint64_t group; /* of the job that it is working on, or 0 */
    } workers[MR_MAX_MASK_THREADS];
} mr_masks;

/* Starts the workers, unless they are running. An engine without constrained jobs has none. */
mr_status mr_masks_start(mr_engine *engine, mr_error *err);

/* Joins the workers. No task may be in flight. */
void mr_masks_stop(mr_engine *engine);

/* Pauses a job and queues its task. engine->work_ready is signalled when the task is done; but for
 * awaited tasks, only when the batch's last is. */
void mr_masks_post(mr_masks *masks, struct mr_engine_job *job, bool awaited);

/* Resumes the jobs whose masks are done, and ends those whose masks have failed. It also ends the
 * batch, so unfinished tasks are no longer awaited. */
void mr_masks_take(mr_engine *engine);
