/* An engine, as its own files see it.
 *
 * One thread, the engine's, owns the device, the cache and the scheduler. Other threads hand it
 * jobs and errands under `lock`, and hear back through a request's mailbox or `answered`. */
#pragma once

#include <pthread.h>

#include "engine/cache/paging.h"
#include "engine/masks.h"
#include "engine/scheduler/scheduler.h"
#include "model/model.h"
#include "runner/runner.h"

/* What a request and a session's append have in common. */
typedef struct mr_engine_job {
    mr_sequence sequence; /* first, so that the scheduler's pointers lead back here */
    bool is_session;
    bool cancelled;   /* under the engine's lock */
    mr_finish finish; /* how it ended, */
    mr_error error;   /* unless it failed */
    struct mr_engine_job *next;
} mr_engine_job;

static inline mr_engine_job *mr_job_of(mr_sequence *sequence)
{
    return (mr_engine_job *)sequence;
}

/* Work that needs the engine's thread, which does it with no step under way. */
typedef mr_status mr_engine_function(mr_engine *engine, void *context, mr_error *err);

struct mr_engine {
    /* These do not change once it is created. */
    mr_model *model;
    mr_model_facts facts;
    mr_device *device;
    mr_program *program;
    mr_runner *runner;
    mr_limits limits;
    int32_t longest;      /* positions that one sequence can have in the cache */
    int32_t max_requests; /* running and waiting */
    bool prefix_cache, speculates;
    unsigned process; /* mr_fork_depth() of the one that has its threads */

    /* The engine's thread's. */
    pthread_t thread;
    bool has_thread;
    struct mr_steps *steps;
    mr_kv_cache cache;
    mr_scheduler scheduler;

    /* Under the lock. */
    pthread_mutex_t lock;
    pthread_cond_t work_ready; /* there is work for the engine's thread */
    pthread_cond_t work_done;  /* an errand or a session's append is done */
    mr_engine_job *arrivals, *last_arrival;
    struct mr_engine_call *calls;
    mr_masks masks;
    bool any_cancelled, closing;
    int32_t n_requests; /* submitted, and not ended */
    mr_error fault;     /* of the device; nothing runs after one */
    mr_engine_stats stats;
};

/* ---- loop.c: the engine's thread, and how others reach it ------------------------------------ */

mr_status mr_loop_start(mr_engine *engine, mr_error *err);

/* Cancels whatever still runs, and waits for the thread. */
void mr_loop_stop(mr_engine *engine);

/* After success the job belongs to the engine's thread, until it has ended. */
mr_status mr_loop_submit(mr_engine *engine, mr_engine_job *job, mr_error *err);
void mr_loop_cancel(mr_engine *engine, mr_engine_job *job);

/* Waits for the errand, and returns its outcome. */
mr_status mr_loop_call(mr_engine *engine, mr_engine_function *function, void *context,
                       mr_error *err);

/* ---- engine.c -------------------------------------------------------------------------------- */

mr_device_config mr_device_config_from(const mr_engine_options *options);

/* Fails in the child of a fork(), which has none of the threads of an engine made in `process`. */
mr_status mr_engine_check_process(unsigned process, mr_error *err);

/* Checks tokens from a caller that would follow `before` others in a sequence. */
mr_status mr_engine_check_tokens(const mr_engine *engine, const int32_t *tokens, size_t n_tokens,
                                 size_t before, const char *what, mr_error *err);
