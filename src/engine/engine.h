/* The engine's internals.
 *
 * One thread, the engine's, owns the executor, the KV cache and the scheduler. Other threads queue
 * jobs (job.h) and engine calls for it under `lock`. They hear back through a request's event
 * queue, or by waiting on `work_done`.
 *
 *   engine.c      creates and frees an engine
 *   request/      generation requests, the first type of job; they draft with speculation/
 *   session.c     sessions, whose appends are the second type
 *   loop.c        the engine's thread, and the calls by which other threads reach it
 *   masks.c       threads that compute the token masks of constrained jobs, with row_masks.c
 *   steps.c       runs the scheduler's plans on the executor
 *   scheduler/    plans each step
 *   cache/        accounts for KV pages, and keeps the prefix cache */
#pragma once

#include "engine/cache/paging.h"
#include "engine/steps.h"
#include "model/model.h"

/* The function of an *engine call*: work that another thread has the engine's thread do. It runs
 * with no step in flight, and without the lock. */
typedef mr_status mr_engine_function(mr_engine *engine, void *context, mr_error *err);

struct mr_engine {
    /* Constant once the engine is created. */
    mr_model *model;
    mr_model_facts facts;
    mr_executor *executor;
    const mr_program *program; /* the executor's */
    mr_limits limits;
    int32_t longest;      /* the most positions that the cache can hold for one sequence */
    int32_t max_requests; /* running and waiting together */
    bool prefix_cache, fixed_drafts;
    mr_error no_drafter; /* why MR_SPECULATE_AUTO left the head out; else its status is MR_OK */
    unsigned process;    /* mr_fork_depth() of the process that has the engine's threads */
    pthread_t thread;
    bool has_thread;

    /* Used only by the engine's thread. */
    mr_steps steps;
    mr_kv_cache cache;
    mr_scheduler scheduler;

    /* Guarded by `lock`. */
    pthread_mutex_t lock;
    pthread_cond_t work_ready; /* wakes the engine's thread */
    pthread_cond_t work_done;  /* wakes those who wait for an engine call or a session's append */
    mr_engine_job *arrivals, *last_arrival; /* submitted, and not yet given to the scheduler */
    struct mr_engine_call *calls;           /* not yet run */
    mr_masks masks;
    bool any_cancelled, closing;
    int32_t n_requests;    /* counted jobs that are submitted and have not ended */
    mr_error fault;        /* why a step failed; no job runs after that */
    mr_engine_stats stats; /* the copy of steps.stats that other threads read */
};

/* ---- loop.c ---------------------------------------------------------------------------------- */

mr_status mr_loop_start(mr_engine *engine, mr_error *err);

/* Cancels the jobs that have not ended, and joins the engine's thread. */
void mr_loop_stop(mr_engine *engine);

/* Queues a job, or fails if the engine has failed or its queue is full. On success the engine holds
 * a reference to the job until it has called the job's `end`. */
mr_status mr_loop_submit(mr_engine *engine, mr_engine_job *job, mr_error *err);

/* Asks the engine's thread to end a job, and returns at once. */
void mr_loop_cancel(mr_engine *engine, mr_engine_job *job);

/* Fails the engine in `context`, and all its jobs, even between steps. Any thread may call it. */
void mr_loop_fail(void *context, const mr_error *fault);

/* Makes an engine call: waits for the engine's thread to run `function`, and returns its status. */
mr_status mr_loop_call(mr_engine *engine, mr_engine_function *function, void *context,
                       mr_error *err);

/* ---- checks.c -------------------------------------------------------------------------------- */

/* Fails in the child of a fork(), which has none of the threads of an engine made in `process`. */
mr_status mr_engine_check_process(unsigned process, mr_error *err);

/* Checks that a caller's tokens are in the vocabulary, and fit after `before` others in a sequence.
 * `what` names them in the message. */
mr_status mr_engine_check_tokens(const mr_engine *engine, const int32_t *tokens, size_t n_tokens,
                                 size_t before, const char *what, mr_error *err);

/* The message, with MR_ERR_NUMERIC, for a row of logits with a NaN or +infinity. */
#define MR_NOT_FINITE_MESSAGE "the logits after token %d are not finite; the weights may be damaged"
