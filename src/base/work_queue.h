/* A thread pool for independent background tasks: kernel compiles and weight uploads while a model
 * loads, and request preprocessing in the server. (For parallel loops, see mr_pool in threads.h.)
 *
 * How long a task takes is not known beforehand, so each gets a thread of its own, up to a limit,
 * and a quick task does not wait behind slow ones. Threads start on demand, and none is left after
 * mr_work_queue_wait(). One thread at a time adds tasks and waits for them. */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "millrace.h"

enum { MR_MAX_WORKERS = 64 };

/* `worker` is below the queue's `max_threads`, and no two running tasks share one. */
typedef mr_status mr_work_function(void *payload, int worker, mr_error *err);

typedef struct mr_work_queue {
    pthread_mutex_t lock;
    pthread_cond_t wake;
    TAILQ_HEAD(, mr_work) pending;
    struct mr_worker {
        struct mr_work_queue *queue; /* NULL unless `thread` has yet to be joined */
        pthread_t thread;
        bool alive;
    } workers[MR_MAX_WORKERS];
    int n_threads, max_threads, n_unfinished; /* the last counts pending and running tasks */
    size_t spare_bytes, max_bytes;
    bool draining;
    mr_error failure; /* the first; tasks that have not begun by then are dropped */
} mr_work_queue;

/* `max_threads` is at most MR_MAX_WORKERS. `max_bytes` bounds the `bytes` of all running tasks
 * together; if it is 0 they are ignored. Releasing the queue waits for its tasks. */
void mr_work_queue_init(mr_work_queue *queue, int max_threads, size_t max_bytes);
void mr_work_queue_release(mr_work_queue *queue);

/* Queues run() on a copy of the `size` bytes of `payload`. `bytes` is the size of the task's input,
 * to which its memory use is proportional. A task counts as at most a quarter of `max_bytes`, so
 * that even the largest runs in the end. */
mr_status mr_work_queue_add(mr_work_queue *queue, mr_work_function *run, const void *payload,
                            size_t size, size_t bytes, mr_error *err);

/* Both wait for every task. Only the second reports the first failure, and forgets it. */
void mr_work_queue_wait(mr_work_queue *queue);
mr_status mr_work_queue_finish(mr_work_queue *queue, mr_error *err);
