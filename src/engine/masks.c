#include "engine/masks.h"

#include <string.h>

#include "base/error.h"
#include "base/threads.h"
#include "engine/request/request.h"
#include "engine/steps.h"

/* A group has one worker at a time, which leaves the others to other clients. */
static bool has_worker(const mr_masks *masks, uint64_t group)
{
    for (int i = 0; i < masks->n_workers && group; i++)
        if (masks->workers[i].group == group) return true;
    return false;
}

static mr_request *take_posted(mr_masks *masks)
{
    mr_request **link = &masks->posted, *previous = NULL;
    for (; *link && has_worker(masks, (*link)->options.group); link = &previous->mask_task.next)
        previous = *link;
    mr_request *request = *link;
    if (!request) return NULL;
    *link = request->mask_task.next;
    if (!*link) masks->last_posted = previous;
    return request;
}

static void compute(mr_mask_task *task, mr_matcher *matcher)
{
    double start = mr_now();
    if (task->token < 0 || mr_matcher_accept(matcher, task->token, &task->error) == MR_OK)
        mr_matcher_mask(&task->mask, matcher, &task->error);
    task->seconds = mr_now() - start;
}

static void *work(void *context)
{
    struct mr_mask_worker *worker = context;
    mr_engine *engine = worker->engine;
    mr_masks *masks = &engine->masks;
    pthread_mutex_lock(&engine->lock);
    while (!masks->closing) {
        mr_request *request = take_posted(masks);
        if (!request) {
            pthread_cond_wait(&masks->changed, &engine->lock);
            continue;
        }
        mr_mask_task *task = &request->mask_task;
        if (!task->abandoned) {
            worker->group = request->options.group;
            pthread_mutex_unlock(&engine->lock);
            compute(task, request->matcher);
            pthread_mutex_lock(&engine->lock);
            worker->group = 0;
        }
        task->next = masks->done;
        masks->done = request;
        if (task->awaited_in != masks->round || --masks->n_awaited == 0)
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

void mr_masks_post(mr_engine *engine, mr_request *request, bool awaited)
{
    mr_masks *masks = &engine->masks;
    atomic_fetch_add(&request->ref_count, 1);
    request->job.sequence.paused = true;
    request->mask_task.awaited_in = masks->round - !awaited;
    request->mask_task.next = NULL;
    *(masks->posted ? &masks->last_posted->mask_task.next : &masks->posted) = request;
    masks->last_posted = request;
    masks->n_in_flight++;
    masks->n_awaited += awaited;
    pthread_cond_signal(&masks->changed);
}

void mr_masks_end_round(mr_engine *engine)
{
    engine->masks.round++;
    engine->masks.n_awaited = 0;
}

void mr_masks_take(mr_engine *engine)
{
    mr_masks *masks = &engine->masks;
    for (mr_request *request = masks->done, *next; request; request = next) {
        const mr_mask_task *task = &request->mask_task;
        mr_engine_job *job = &request->job;
        next = task->next;
        masks->n_in_flight--;
        job->sequence.paused = false;
        if (task->error.status != MR_OK && job->sequence.queue) {
            job->error = task->error;
            mr_steps_end_job(engine->steps, job);
        }
        mr_request_unref(request);
    }
    masks->done = NULL;
}
