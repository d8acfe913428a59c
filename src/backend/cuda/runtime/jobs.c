#include "backend/cuda/runtime/jobs.h"

#include <stdalign.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/threads.h"

typedef struct mr_queued_job {
    struct mr_queued_job *next;
    mr_job *run;
    alignas(max_align_t) char payload[];
} mr_queued_job;

void mr_jobs_init(mr_jobs *jobs, int most_threads)
{
    *jobs =
        (mr_jobs){.end = &jobs->first, .most_threads = MR_MIN(most_threads, MR_MAX_JOB_THREADS)};
    pthread_mutex_init(&jobs->lock, NULL);
    pthread_cond_init(&jobs->wake, NULL);
}

void mr_jobs_release(mr_jobs *jobs)
{
    mr_jobs_wait(jobs);
    pthread_cond_destroy(&jobs->wake);
    pthread_mutex_destroy(&jobs->lock);
}

static void *work(void *argument)
{
    mr_jobs *jobs = argument;
    pthread_mutex_lock(&jobs->lock);
    int worker = jobs->n_numbered++;
    while (jobs->first || !jobs->draining) {
        mr_queued_job *job = jobs->first;
        if (!job) {
            pthread_cond_wait(&jobs->wake, &jobs->lock);
            continue;
        }
        jobs->first = job->next;
        if (!jobs->first) jobs->end = &jobs->first;
        bool dropped = jobs->failure.status != MR_OK;
        pthread_mutex_unlock(&jobs->lock);

        mr_error failure;
        bool failed = !dropped && job->run(job->payload, worker, &failure) != MR_OK;
        mr_free(job);

        pthread_mutex_lock(&jobs->lock);
        if (failed && jobs->failure.status == MR_OK) jobs->failure = failure;
    }
    pthread_mutex_unlock(&jobs->lock);
    return NULL;
}

mr_status mr_jobs_add(mr_jobs *jobs, mr_job *run, const void *payload, size_t size, mr_error *err)
{
    if (jobs->n_threads < jobs->most_threads &&
        mr_thread_start(&jobs->threads[jobs->n_threads], work, jobs) == 0)
        jobs->n_threads++;
    if (!jobs->n_threads) return mr_fail(err, MR_ERR_MEMORY, "cannot start a thread");

    mr_queued_job *job = mr_alloc(1, sizeof *job + size);
    if (!job) return mr_fail_memory(err);
    job->run = run;
    memcpy(job->payload, payload, size);
    pthread_mutex_lock(&jobs->lock);
    *jobs->end = job;
    jobs->end = &job->next;
    pthread_cond_signal(&jobs->wake);
    pthread_mutex_unlock(&jobs->lock);
    return MR_OK;
}

void mr_jobs_wait(mr_jobs *jobs)
{
    if (!jobs->n_threads) return;
    pthread_mutex_lock(&jobs->lock);
    jobs->draining = true;
    pthread_cond_broadcast(&jobs->wake);
    pthread_mutex_unlock(&jobs->lock);
    while (jobs->n_threads) pthread_join(jobs->threads[--jobs->n_threads], NULL);
    jobs->n_numbered = 0;
    jobs->draining = false;
}

mr_status mr_jobs_finish(mr_jobs *jobs, mr_error *err)
{
    mr_jobs_wait(jobs);
    mr_status status = jobs->failure.status;
    if (status != MR_OK && err) *err = jobs->failure;
    jobs->failure.status = MR_OK;
    return status;
}
