#include "engine/masks.h"

#include <string.h>

#include "base/error.h"
#include "base/threads.h"
#include "engine/engine.h"

/* A client gets one worker at a time, which leaves the other workers to other clients. */
static bool has_worker(const mr_masks *masks, uint64_t group)
{
    for (int i = 0; i < masks->n_workers && group; i++)
        if (masks->workers[i].group == group) return true;
    return false;
}

/* Dequeues the oldest posted job whose client has no worker, or returns NULL. */
static mr_engine_job *take_posted(mr_masks *masks)
{
    mr_engine_job **link = &masks->posted, *previous = NULL;
    for (; *link && has_worker(masks, (*link)->sequence.group); link = &previous->mask_task.next)
        previous = *link;
    mr_engine_job *job = *link;
    if (!job) return NULL;
    *link = job->mask_task.next;
    if (!*link) masks->last_posted = previous;
    return job;
}

static void compute(mr_mask_task *task)
{
    double start = mr_now();
    mr_row_masks_compute(&task->rows, task->deadline, &task->error);
    task->seconds = mr_now() - start;
}

static void *work(void *context)
{
    struct mr_mask_worker *worker = context;
    mr_engine *engine = worker->engine;
    mr_masks *masks = &engine->masks;
    pthread_mutex_lock(&engine->lock);
    while (!masks->closing) {
        mr_engine_job *job = take_posted(masks);
        if (!job) {
            pthread_cond_wait(&masks->changed, &engine->lock);
            continue;
        }
        mr_mask_task *task = &job->mask_task;
        if (!task->abandoned) {
            worker->group = job->sequence.group;
            pthread_mutex_unlock(&engine->lock);
            compute(task);
            pthread_mutex_lock(&engine->lock);
            worker->group = 0;
        }
        task->next = masks->done;
        masks->done = job;
        if (task->awaited_in != masks->batch || --masks->n_awaited == 0)
            pthread_cond_signal(&engine->work_ready);
    }
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

mr_status mr_masks_start(mr_engine *engine, mr_error *err)
{
    mr_masks *masks = &engine->masks;
    if (masks->n_workers > 0) return MR_OK;
    int wanted = MR_MIN(MR_MAX(mr_core_count() / 2, 2), MR_MAX_MASK_THREADS), failure = 0;
    while (masks->n_workers < wanted && !failure) {
        struct mr_mask_worker *worker = &masks->workers[masks->n_workers];
        worker->engine = engine;
        failure = mr_thread_start(&worker->thread, work, worker);
        masks->n_workers += !failure;
    }
    if (masks->n_workers > 0) return MR_OK;
    return mr_fail(err, MR_ERR_MEMORY, "cannot start a thread for constraints: %s",
                   strerror(failure));
}

void mr_masks_stop(mr_engine *engine)
{
    mr_masks *masks = &engine->masks;
    pthread_mutex_lock(&engine->lock);
    masks->closing = true;
    pthread_mutex_unlock(&engine->lock);
    pthread_cond_broadcast(&masks->changed);
    for (int i = 0; i < masks->n_workers; i++) pthread_join(masks->workers[i].thread, NULL);
}

void mr_masks_post(mr_masks *masks, mr_engine_job *job, bool awaited)
{
    atomic_fetch_add(&job->ref_count, 1);
    job->sequence.paused = true;
    job->mask_task.awaited_in = masks->batch - !awaited;
    job->mask_task.next = NULL;
    *(masks->posted ? &masks->last_posted->mask_task.next : &masks->posted) = job;
    masks->last_posted = job;
    masks->n_in_flight++;
    masks->n_awaited += awaited;
    pthread_cond_signal(&masks->changed);
}

void mr_masks_take(mr_engine *engine)
{
    mr_masks *masks = &engine->masks;
    for (mr_engine_job *job = masks->done, *next; job; job = next) {
        const mr_mask_task *task = &job->mask_task;
        next = task->next;
        masks->n_in_flight--;
        job->sequence.paused = false;
        /* A job that is in no queue has ended already. */
        if (task->error.status != MR_OK && job->sequence.queue) {
            job->error = task->error;
            mr_steps_end_job(&engine->steps, job);
        }
        mr_job_unref(job);
    }
    masks->done = NULL;
    masks->batch++;
    masks->n_awaited = 0;
}
