#include "base/threads.h"

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"

/* Longer than the gap between two operators of a decode step, so that workers stay awake in one. */
#define SPIN_SECONDS 200e-6

/* The pool waits for tasks, not for workers, so a worker that is slow to wake delays nobody. A
 * thread claims a task by decrementing `unclaimed`. The loop cannot end before that task does, so
 * the fields above it stay valid meanwhile. */
struct mr_pool {
    mr_task *task;
    void *context;
    size_t count;
    atomic_size_t unclaimed, unfinished;
    atomic_size_t
        n_shares; /* a claim takes one share of the unclaimed tasks, or at least one task */
    atomic_int n_sleeping, n_numbered;
    atomic_bool closing;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    int n_workers;
    pthread_t workers[];
};

double mr_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int mr_milliseconds_until(double deadline)
{
    double left = deadline - mr_now();
    return left > 0 ? (int)(1000 * left) + 1 : 0;
}

int mr_core_count(void)
{
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    char line[64];
    if (file && fgets(line, sizeof line, file)) {
        char *rest;
        long quota = strtol(line, &rest, 10), period = strtol(rest, NULL, 10);
        if (quota > 0 && period > 0) cores = MR_MIN(cores, MR_DIVIDE_UP(quota, period));
    }
    if (file) fclose(file);
    return (int)cores;
}

int mr_thread_start(pthread_t *thread, void *(*run)(void *context), void *context)
{
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int failure = pthread_create(thread, NULL, run, context);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return failure;
}

void mr_timed_cond_init(pthread_cond_t *cond)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool mr_timed_cond_wait(pthread_cond_t *cond, pthread_mutex_t *lock, double deadline)
{
    struct timespec until = {.tv_sec = (time_t)deadline};
    until.tv_nsec = (long)(1e9 * (deadline - (double)until.tv_sec));
    return pthread_cond_timedwait(cond, lock, &until) == 0;
}

static unsigned fork_depth;

static void count_fork(void)
{
    fork_depth++;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, count_fork);
}

unsigned mr_fork_depth(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    return fork_depth;
}

static void run_unclaimed(mr_pool *pool, int worker)
{
    size_t left = atomic_load(&pool->unclaimed);
    while (left) {
        size_t share = left / atomic_load(&pool->n_shares), n = MR_MAX(share, (size_t)1);
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - n)) continue;
        for (size_t i = 0; i < n; i++) pool->task(pool->context, pool->count - left + i, worker);
        atomic_fetch_sub(&pool->unfinished, n);
        left = atomic_load(&pool->unclaimed);
    }
}

static bool is_idle(mr_pool *pool)
{
    return !atomic_load(&pool->unclaimed) && !atomic_load(&pool->closing);
}

static void *work(void *argument)
{
    mr_pool *pool = argument;
    int worker = atomic_fetch_add(&pool->n_numbered, 1) + 1;
    while (!atomic_load(&pool->closing)) {
        run_unclaimed(pool, worker);
        for (double until = mr_now() + SPIN_SECONDS; is_idle(pool) && mr_now() < until;)
            sched_yield(); /* returns at once, unless another process needs this core */
        if (!is_idle(pool)) continue;

        pthread_mutex_lock(&pool->lock);
        atomic_fetch_add(&pool->n_sleeping, 1);
        while (is_idle(pool)) pthread_cond_wait(&pool->wake, &pool->lock);
        atomic_fetch_sub(&pool->n_sleeping, 1);
        pthread_mutex_unlock(&pool->lock);
    }
    return NULL;
}

static void wake_sleepers(mr_pool *pool)
{
    if (!atomic_load(&pool->n_sleeping)) return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

mr_status mr_pool_create(mr_pool **out, int n_threads, mr_error *err)
{
    if (n_threads <= 0) n_threads = mr_core_count();
    mr_pool *pool = *out = mr_alloc(1, sizeof *pool + n_threads * sizeof *pool->workers);
    if (!pool) return mr_fail_memory(err);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (; pool->n_workers < n_threads - 1; pool->n_workers++) {
        if (mr_thread_start(&pool->workers[pool->n_workers], work, pool) == 0) continue;
        mr_pool_free(pool);
        *out = NULL;
        return mr_fail(err, MR_ERR_MEMORY, "cannot start %d threads; ask for fewer", n_threads);
    }
    return MR_OK;
}

void mr_pool_free(mr_pool *pool)
{
    if (!pool) return;
    atomic_store(&pool->closing, true);
    wake_sleepers(pool);
    for (int i = 0; i < pool->n_workers; i++) pthread_join(pool->workers[i], NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    mr_free(pool);
}

int mr_pool_size(const mr_pool *pool)
{
    return pool ? pool->n_workers + 1 : 1;
}

static void run_loop(mr_pool *pool, size_t count, size_t n_shares, mr_task *task, void *context)
{
    if (mr_pool_size(pool) == 1 || count == 1) {
        for (size_t i = 0; i < count; i++) task(context, i, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->count = count;
    atomic_store(&pool->n_shares, n_shares);
    atomic_store(&pool->unfinished, count);
    atomic_store(&pool->unclaimed, count);
    wake_sleepers(pool);
    run_unclaimed(pool, 0);
    for (double until = mr_now() + SPIN_SECONDS; atomic_load(&pool->unfinished);)
        if (mr_now() > until) sched_yield();
}

void mr_pool_run(mr_pool *pool, size_t count, mr_task *task, void *context)
{
    run_loop(pool, count, SIZE_MAX, task, context);
}

void mr_pool_run_guided(mr_pool *pool, size_t count, mr_task *task, void *context)
{
    run_loop(pool, count, 2 * (size_t)mr_pool_size(pool), task, context);
}
