/* Work that goes on behind the caller's back while a model loads: compiles and uploads. Threads
 * start as jobs arrive and end in mr_jobs_wait(), so none is left once loading is done. */
#pragma once

#include <pthread.h>

#include "millrace.h"

#define MR_MAX_JOB_THREADS 16

/* `worker` is below MR_MAX_JOB_THREADS, and no two running jobs share one. */
typedef mr_status mr_job(void *payload, int worker, mr_error *err);

typedef struct mr_jobs {
    pthread_mutex_t lock;
    pthread_cond_t wake;
    struct mr_queued_job *first, **end;
    pthread_t threads[MR_MAX_JOB_THREADS];
    int n_threads, n_numbered, most_threads;
    bool draining;
    mr_error failure; /* the first; jobs after it are dropped */
} mr_jobs;

void mr_jobs_init(mr_jobs *jobs, int most_threads);
void mr_jobs_release(mr_jobs *jobs);

/* The payload is copied. One thread adds jobs and waits for them. */
mr_status mr_jobs_add(mr_jobs *jobs, mr_job *run, const void *payload, size_t size, mr_error *err);

/* Waits for all, and leaves any failure for mr_jobs_finish() to report. */
void mr_jobs_wait(mr_jobs *jobs);
mr_status mr_jobs_finish(mr_jobs *jobs, mr_error *err);
