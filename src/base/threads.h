/* Threads, a thread pool for parallel-for loops, and the monotonic clock. */
#pragma once

#include <pthread.h>

#include "millrace.h"

/* Seconds on a clock that never steps back. */
double mr_now(void);

/* A timeout for poll() that lasts until `deadline`, by mr_now(); 0 if that has passed. */
int mr_milliseconds_until(double deadline);

/* The cores that this process may use, by its affinity and its cgroup's quota. */
int mr_core_count(void);

/* As pthread_create(), but with every signal blocked: those are for the program's own threads. */
int mr_thread_start(pthread_t *thread, void *(*run)(void *context), void *context);

/* A condition variable for mr_timed_cond_wait(), whose `deadline` is by mr_now(). That returns
 * false once the deadline has passed. */
void mr_timed_cond_init(pthread_cond_t *cond);
bool mr_timed_cond_wait(pthread_cond_t *cond, pthread_mutex_t *lock, double deadline);

/* A counter that goes up in the child at each fork() after the first call. Comparing it with a
 * saved value detects that the process has forked. */
unsigned mr_fork_depth(void);

typedef struct mr_pool mr_pool;

/* `worker` is below mr_pool_size(), and no two running tasks share one: it can index scratch. */
typedef void mr_task(void *context, size_t index, int worker);

/* `n_threads` counts the caller; 0 means mr_core_count(). Idle workers spin briefly, then sleep. */
mr_status mr_pool_create(mr_pool **out, int n_threads, mr_error *err);
void mr_pool_free(mr_pool *pool);
int mr_pool_size(const mr_pool *pool);

/* Runs task(context, 0..count-1) and returns when all are done. The caller works too, and works
 * alone if `pool` is NULL. One thread uses a pool at a time. */
void mr_pool_run(mr_pool *pool, size_t count, mr_task *task, void *context);

/* The same with OpenMP's guided schedule, for tasks of equal size: a thread takes adjacent tasks,
 * and fewer at a time towards the end. So it streams through memory in long runs. */
void mr_pool_run_guided(mr_pool *pool, size_t count, mr_task *task, void *context);
