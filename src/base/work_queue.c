#include "base/work_queue.h"

#include <stdalign.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/threads.h"

enum { KEPT_THREADS = 4 }; /* any more exit when they find no task */

typedef struct mr_work {
    TAILQ_ENTRY(mr_work) link;
    mr_work_function *run;
    size_t bytes;
    alignas(max_align_t) char payload[];
} mr_work;

void mr_work_queue_init(mr_work_queue *queue, int max_threads, size_t max_bytes)
{
    *queue = (mr_work_queue){
        .max_threads = max_threads, .spare_bytes = max_bytes, .max_bytes = max_bytes};
    TAILQ_INIT(&queue->pending);
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->wake, NULL);
}

void mr_work_queue_release(mr_work_queue *queue)
{
    mr_work_queue_wait(queue);
    pthread_cond_destroy(&queue->wake);
    pthread_mutex_destroy(&queue->lock);
}

/* Runs the first task that fits, with the lock released, and returns whether there was one. A task
 * may take at most half of the spare bytes, so that a smaller one can always overtake it. */
static bool run_next(mr_work_queue *queue, int worker)
{
    mr_work *work = TAILQ_FIRST(&queue->pending);
    while (work && work->bytes > queue->spare_bytes / 2) work = TAILQ_NEXT(work, link);
    if (!work) return false;
    TAILQ_REMOVE(&queue->pending, work, link);
    queue->spare_bytes -= work->bytes;
    bool dropped = queue->failure.status != MR_OK;
    pthread_mutex_unlock(&queue->lock);

    mr_error failure;
    bool failed = !dropped && work->run(work->payload, worker, &failure) != MR_OK;

    pthread_mutex_lock(&queue->lock);
    if (failed && queue->failure.status == MR_OK) queue->failure = failure;
    queue->spare_bytes += work->bytes;
    queue->n_unfinished--;
    mr_free(work);
    return true;
}

static void *run_worker(void *argument)
{
    struct mr_worker *self = argument;
    mr_work_queue *queue = self->queue;
    pthread_mutex_lock(&queue->lock);
    for (;;) {
        if (run_next(queue, self - queue->workers)) continue;
        if (queue->draining || queue->n_threads > KEPT_THREADS) break;
        pthread_cond_wait(&queue->wake, &queue->lock);
    }
    self->alive = false;
    queue->n_threads--;
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

static void join(struct mr_worker *worker)
{
    if (worker->queue) pthread_join(worker->thread, NULL);
    worker->queue = NULL;
}

/* With the lock held. If it fails, tasks wait for one of the threads that there are. */
static void start_worker(mr_work_queue *queue)
{
    struct mr_worker *worker = queue->workers;
    while (worker->alive) worker++;
    join(worker);
    worker->queue = queue;
    worker->alive = mr_thread_start(&worker->thread, run_worker, worker) == 0;
    queue->n_threads += worker->alive;
    if (!worker->alive) worker->queue = NULL;
}

mr_status mr_work_queue_add(mr_work_queue *queue, mr_work_function *run, const void *payload,
                            size_t size, size_t bytes, mr_error *err)
{
    mr_work *work = mr_alloc(1, sizeof *work + size);
    if (!work) return mr_fail_memory(err);
    *work = (mr_work){.run = run, .bytes = MR_MIN(bytes, queue->max_bytes / 4)};
    memcpy(work->payload, payload, size);

    pthread_mutex_lock(&queue->lock);
    if (queue->n_threads < MR_MIN(queue->n_unfinished + 1, queue->max_threads)) start_worker(queue);
    bool queued = queue->n_threads > 0;
    if (queued) TAILQ_INSERT_TAIL(&queue->pending, work, link);
    queue->n_unfinished += queued;
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_signal(&queue->wake);
    if (queued) return MR_OK;
    mr_free(work);
    return mr_fail(err, MR_ERR_MEMORY, "cannot start a thread");
}

void mr_work_queue_wait(mr_work_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->draining = true;
    pthread_cond_broadcast(&queue->wake);
    pthread_mutex_unlock(&queue->lock);
    for (int i = 0; i < queue->max_threads; i++) join(&queue->workers[i]);
    queue->draining = false;
}

mr_status mr_work_queue_finish(mr_work_queue *queue, mr_error *err)
{
    mr_work_queue_wait(queue);
    mr_status status = queue->failure.status;
    if (status != MR_OK && err) *err = queue->failure;
    queue->failure.status = MR_OK;
    return status;
}
