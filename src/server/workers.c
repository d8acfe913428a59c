#include "server/workers.h"

#include <pthread.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/threads.h"

enum { LEAST_THREADS = 4, MOST_THREADS = 8 }; /* several, so small requests can pass a large one */

struct api_workers {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    api_work *first, *last;
    bool closing;
    int n_threads;
    pthread_t threads[MOST_THREADS];
};

static api_work *take(api_workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    while (!workers->first && !workers->closing)
        pthread_cond_wait(&workers->changed, &workers->lock);
    api_work *work = workers->first;
    if (work) workers->first = work->next;
    pthread_mutex_unlock(&workers->lock);
    return work;
}

static void *serve(void *workers)
{
    for (api_work *work; (work = take(workers));) work->run(work->user);
    return NULL;
}

mr_status api_workers_create(api_workers **out, mr_error *err)
{
    api_workers *workers = *out = mr_alloc(1, sizeof *workers);
    if (!workers) return mr_fail_memory(err);
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->changed, NULL);
    int wanted = mr_core_count() / 2;
    while (workers->n_threads < MR_MIN(MR_MAX(wanted, LEAST_THREADS), MOST_THREADS) &&
           pthread_create(&workers->threads[workers->n_threads], NULL, serve, workers) == 0)
        workers->n_threads++;
    if (workers->n_threads) return MR_OK;
    api_workers_free(workers);
    *out = NULL;
    return mr_fail(err, MR_ERR_MEMORY, "cannot start a thread");
}

void api_workers_add(api_workers *workers, api_work *work)
{
    work->next = NULL;
    pthread_mutex_lock(&workers->lock);
    *(workers->first ? &workers->last->next : &workers->first) = work;
    workers->last = work;
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_signal(&workers->changed);
}

void api_workers_free(api_workers *workers)
{
    if (!workers) return;
    pthread_mutex_lock(&workers->lock);
    workers->closing = true;
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_broadcast(&workers->changed);
    for (int i = 0; i < workers->n_threads; i++) pthread_join(workers->threads[i], NULL);
    pthread_cond_destroy(&workers->changed);
    pthread_mutex_destroy(&workers->lock);
    mr_free(workers);
}
