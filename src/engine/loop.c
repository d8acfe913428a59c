/* The engine's main loop. Each iteration takes in new jobs, cancellations and engine calls, runs a
 * step, and announces the jobs that have ended. With nothing to do, the thread sleeps. */
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "base/threads.h"
#include "engine/engine.h"

/* An engine call. It lives on the stack of the thread that waits for it. */
typedef struct mr_engine_call {
    mr_engine_function *function;
    void *context;
    mr_error *err;
    mr_status status;
    bool done;
    struct mr_engine_call *next;
} mr_engine_call;

/* ---- The engine's thread. These functions are entered and left with the lock held ------------ */

static bool has_input(const mr_engine *engine)
{
    return engine->arrivals || engine->calls || engine->any_cancelled;
}

static bool has_work(const mr_engine *engine)
{
    if (has_input(engine) || engine->masks.done || mr_steps_pending(&engine->steps)) return true;
    bool waits_for_masks = engine->steps.stalled && engine->masks.n_in_flight > 0;
    return engine->scheduler.queues.n_clients > 0 && !waits_for_masks;
}

static void take_arrivals(mr_engine *engine)
{
    for (mr_engine_job *job = engine->arrivals, *next; job; job = next) {
        next = job->next;
        job->finish = MR_FINISH_NONE;
        job->error.status = MR_OK;
        if (job->type->begin(job, &job->error) != MR_OK ||
            mr_scheduler_add(&engine->scheduler, &job->sequence, &job->error) != MR_OK)
            mr_steps_end_job(&engine->steps, job);
    }
    engine->arrivals = NULL;
}

/* Ends a queue's cancelled jobs; or all of them, if the engine is closing or has failed. */
static void abort_jobs(mr_engine *engine, mr_queue *queue)
{
    for (mr_sequence *sequence = queue->first, *next; sequence; sequence = next) {
        next = sequence->next;
        mr_engine_job *job = (mr_engine_job *)sequence;
        if (job->cancelled || engine->closing)
            job->finish = MR_FINISH_CANCELLED;
        else if (engine->fault.status != MR_OK)
            job->error = engine->fault;
        else
            continue;
        mr_steps_end_job(&engine->steps, job);
    }
}

static void update_stats(mr_engine *engine)
{
    mr_engine_stats *stats = &engine->stats;
    *stats = engine->steps.stats;
    for (const mr_sequence *s = engine->scheduler.queues.running.first; s; s = s->next)
        stats->running += ((const mr_engine_job *)s)->type->counted;
    stats->cache_use = mr_kv_cache_use(&engine->cache);
    stats->preemptions = engine->scheduler.preemptions;
}

/* Tells callers that their jobs have ended, in the order of ending. The counts are updated first,
 * so whoever sees a request end also sees that its place in the queue and its pages are free. */
static void announce_ended(mr_engine *engine)
{
    update_stats(engine);
    mr_engine_job *in_order = NULL;
    for (mr_engine_job *job = engine->steps.ended, *next; job; job = next) {
        next = job->next;
        engine->n_requests -= job->type->counted;
        job->mask_task.abandoned = true;
        job->next = in_order;
        in_order = job;
    }
    engine->steps.ended = NULL;
    if (!in_order) return;

    pthread_mutex_unlock(&engine->lock); /* `end` may call on_ready, which is the caller's code */
    for (mr_engine_job *job = in_order, *next; job; job = next) {
        next = job->next;
        job->type->end(job);
        mr_job_unref(job);
    }
    pthread_mutex_lock(&engine->lock);
}

static void run_calls(mr_engine *engine)
{
    mr_engine_call *calls = engine->calls;
    engine->calls = NULL;
    pthread_mutex_unlock(&engine->lock);
    for (mr_engine_call *call = calls; call; call = call->next)
        call->status = call->function(engine, call->context, call->err);
    pthread_mutex_lock(&engine->lock);
    update_stats(engine);
    for (mr_engine_call *call = calls; call; call = call->next) call->done = true;
    pthread_cond_broadcast(&engine->work_done);
}

/* Posts the mask tasks for the tokens just collected, and waits a little for them. The next step's
 * forward pass is queued already, and its sampling needs these masks.
 *
 * A job whose last mask was quick is awaited for a fraction of a step's time. If a mask is still
 * missing after that, mr_steps_sample() undoes that job's run. A client that is alone holds nobody
 * up, so it is awaited with no timeout, until other input arrives. Otherwise the masks of
 * drafts get only half of the time, and the drafts that have none by then count as rejected. */
static void exchange_masks(mr_engine *engine)
{
    mr_steps *steps = &engine->steps;
    if (steps->n_need_masks == 0) return;
    bool alone = engine->scheduler.queues.n_clients == 1;
    /* A GPU runs the forward pass meanwhile. A CPU does not, so there waiting costs more. */
    double timeout = steps->seconds / (engine->executor->is_gpu ? 2 : 4);
    for (int32_t i = 0; i < steps->n_need_masks; i++) {
        mr_engine_job *job = steps->need_masks[i];
        job->mask_task.deadline = alone ? INFINITY : mr_now() + timeout / 2;
        mr_masks_post(&engine->masks, job, alone || job->mask_task.seconds < timeout);
    }
    steps->n_need_masks = 0;

    double deadline = mr_now() + timeout;
    while (engine->masks.n_awaited > 0) {
        if (alone && !has_input(engine))
            pthread_cond_wait(&engine->work_ready, &engine->lock);
        else if (!mr_timed_cond_wait(&engine->work_ready, &engine->lock, deadline))
            break;
    }
    mr_masks_take(engine);
}

static void note_fault(mr_engine *engine, const mr_error *fault)
{
    if (engine->fault.status == MR_OK)
        mr_error_set(&engine->fault, fault->status, "the engine has failed: %s", fault->message);
}

static void run_step(mr_engine *engine)
{
    mr_error error;
    /* Engine calls wait until no step is in flight, so do not queue another behind it. */
    bool drain = engine->calls && mr_steps_pending(&engine->steps);
    pthread_mutex_unlock(&engine->lock);
    mr_status status = mr_steps_overlap(&engine->steps, drain, &error);
    pthread_mutex_lock(&engine->lock);
    announce_ended(engine);

    pthread_mutex_unlock(&engine->lock);
    if (status == MR_OK) status = mr_steps_read_drafts(&engine->steps, &error);
    pthread_mutex_lock(&engine->lock);
    exchange_masks(engine);

    pthread_mutex_unlock(&engine->lock);
    if (status == MR_OK) status = mr_steps_sample(&engine->steps, &error);
    pthread_mutex_lock(&engine->lock);
    if (status != MR_OK) note_fault(engine, &error);
    announce_ended(engine);
}

static void *run_engine(void *context)
{
    mr_engine *engine = context;
    pthread_mutex_lock(&engine->lock);
    for (;;) {
        while (!has_work(engine) && !(engine->closing && engine->masks.n_in_flight == 0))
            pthread_cond_wait(&engine->work_ready, &engine->lock);
        if (!has_work(engine)) break;

        mr_masks_take(engine);
        take_arrivals(engine);
        if (engine->any_cancelled || engine->closing || engine->fault.status != MR_OK) {
            engine->any_cancelled = false;
            abort_jobs(engine, &engine->scheduler.queues.running);
            abort_jobs(engine, &engine->scheduler.queues.waiting);
            announce_ended(engine);
        }
        if (engine->calls && !mr_steps_pending(&engine->steps)) run_calls(engine);
        run_step(engine);
    }
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

/* ---- From other threads ---------------------------------------------------------------------- */

mr_status mr_loop_start(mr_engine *engine, mr_error *err)
{
    MR_TRY(mr_steps_init(&engine->steps, engine->executor, &engine->scheduler, err));
    engine->steps.stats = engine->stats;
    int failure = mr_thread_start(&engine->thread, run_engine, engine);
    if (failure)
        return mr_fail(err, MR_ERR_MEMORY, "cannot start the engine's thread: %s",
                       strerror(failure));
    engine->has_thread = true;
    return MR_OK;
}

void mr_loop_stop(mr_engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    engine->closing = engine->any_cancelled = true;
    pthread_mutex_unlock(&engine->lock);
    pthread_cond_signal(&engine->work_ready);
    if (engine->has_thread) pthread_join(engine->thread, NULL);
}

mr_status mr_loop_submit(mr_engine *engine, mr_engine_job *job, mr_error *err)
{
    MR_TRY(mr_engine_check_process(engine->process, err));
    mr_status status = MR_OK;
    pthread_mutex_lock(&engine->lock);
    if (engine->fault.status != MR_OK) {
        status = mr_fail_again(err, &engine->fault);
    } else if (job->type->counted && engine->n_requests >= engine->max_requests) {
        status = mr_fail(err, MR_ERR_BUSY, "the queue is full, with %d requests; try again shortly",
                         engine->n_requests);
    } else if (mr_job_is_constrained(job)) {
        status = mr_masks_start(engine, err);
    }
    if (status == MR_OK) {
        engine->n_requests += job->type->counted;
        atomic_fetch_add(&job->ref_count, 1);
        job->next = NULL;
        *(engine->arrivals ? &engine->last_arrival->next : &engine->arrivals) = job;
        engine->last_arrival = job;
    }
    pthread_mutex_unlock(&engine->lock);
    pthread_cond_signal(&engine->work_ready);
    return status;
}

void mr_loop_cancel(mr_engine *engine, mr_engine_job *job)
{
    pthread_mutex_lock(&engine->lock);
    job->cancelled = engine->any_cancelled = true;
    pthread_cond_signal(&engine->work_ready);
    pthread_mutex_unlock(&engine->lock);
}

void mr_loop_fail(void *context, const mr_error *fault)
{
    mr_engine *engine = context;
    pthread_mutex_lock(&engine->lock);
    note_fault(engine, fault);
    engine->any_cancelled = true;
    pthread_cond_signal(&engine->work_ready);
    pthread_mutex_unlock(&engine->lock);
}

mr_status mr_loop_call(mr_engine *engine, mr_engine_function *function, void *context,
                       mr_error *err)
{
    MR_TRY(mr_engine_check_process(engine->process, err));
    pthread_mutex_lock(&engine->lock);
    mr_engine_call call = {function, context, err, .next = engine->calls};
    engine->calls = &call;
    pthread_cond_signal(&engine->work_ready);
    while (!call.done) pthread_cond_wait(&engine->work_done, &engine->lock);
    pthread_mutex_unlock(&engine->lock);
    return call.status;
}
