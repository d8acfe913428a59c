/* The work queue: slow tasks must not keep quick ones waiting, nor run without bound. */
#include <semaphore.h>
#include <stdatomic.h>

#include "base/error.h"
#include "base/work_queue.h"
#include "check.h"

enum { N_SLOW = 40, MAX_BYTES = 64 << 20 };

typedef struct gate {
    sem_t started, opened;
    atomic_int running, finished;
    atomic_bool crowded; /* more ran at once than `most`, or two as the same worker */
    atomic_bool busy[MR_MAX_WORKERS];
    int most, n_workers;
} gate;

static mr_status wait_at_gate(void *payload, int worker, mr_error *unused)
{
    (void)unused;
    gate *g = *(gate **)payload;
    if (++g->running > g->most || worker >= g->n_workers) g->crowded = true;
    if (atomic_exchange(&g->busy[worker], true)) g->crowded = true;
    sem_post(&g->started);
    sem_wait(&g->opened);
    g->busy[worker] = false;
    g->running--;
    g->finished++;
    return MR_OK;
}

static mr_status post(void *payload, int worker, mr_error *unused)
{
    (void)worker, (void)unused;
    sem_post(*(sem_t **)payload);
    return MR_OK;
}

static mr_status give_up(void *payload, int worker, mr_error *failure)
{
    (void)worker;
    return mr_fail(failure, MR_ERR_IO, "%s", *(const char **)payload);
}

static void add(mr_work_queue *queue, mr_work_function *run, const void *pointer, size_t bytes)
{
    assert_ok(mr_work_queue_add(queue, run, &pointer, sizeof pointer, bytes, &err));
}

static void fill(mr_work_queue *queue, gate *g, size_t bytes)
{
    sem_init(&g->started, 0, 0), sem_init(&g->opened, 0, 0);
    for (int i = 0; i < N_SLOW; i++) add(queue, wait_at_gate, g, bytes);
    for (int i = 0; i < g->most; i++) sem_wait(&g->started);
}

static void drain(mr_work_queue *queue, gate *g)
{
    for (int i = 0; i < N_SLOW; i++) sem_post(&g->opened);
    assert_ok(mr_work_queue_finish(queue, &err));
    assert_int_equal(g->finished, N_SLOW);
    assert_int_equal(queue->n_threads, 0);
    assert_false(g->crowded);
}

/* If the quick task were held up, this would hang. */
static void check_passing(size_t bytes, int most_at_once)
{
    mr_work_queue queue;
    gate g = {.most = most_at_once, .n_workers = MR_MAX_WORKERS};
    sem_t done;
    sem_init(&done, 0, 0);
    mr_work_queue_init(&queue, MR_MAX_WORKERS, MAX_BYTES);
    fill(&queue, &g, bytes);
    add(&queue, post, &done, 1000);
    sem_wait(&done);
    drain(&queue, &g);
    mr_work_queue_release(&queue);
}

static void quick_work_passes_slow_work(void **state)
{
    (void)state;
    check_passing(1000, N_SLOW);
}

static void large_work_takes_turns_and_small_work_passes_it(void **state)
{
    (void)state;
    check_passing(32 << 20, 3);
    check_passing((size_t)1 << 30, 3);
}

static void threads_keep_to_their_limit_and_start_again_after_a_wait(void **state)
{
    (void)state;
    mr_work_queue queue;
    mr_work_queue_init(&queue, 7, 0);
    for (int round = 0; round < 2; round++) {
        gate g = {.most = 7, .n_workers = 7};
        fill(&queue, &g, 0);
        drain(&queue, &g);
    }
    mr_work_queue_release(&queue);
}

static void the_first_failure_is_reported_once_and_drops_later_work(void **state)
{
    (void)state;
    mr_work_queue queue;
    sem_t done;
    sem_init(&done, 0, 0);
    mr_work_queue_init(&queue, 1, 0);
    add(&queue, give_up, "first", 0);
    add(&queue, give_up, "second", 0);
    add(&queue, post, &done, 0);
    mr_work_queue_wait(&queue);
    mr_error failure;
    assert_int_equal(mr_work_queue_finish(&queue, &failure), MR_ERR_IO);
    assert_string_equal(failure.message, "first");
    assert_int_equal(sem_trywait(&done), -1);

    add(&queue, post, &done, 0);
    assert_ok(mr_work_queue_finish(&queue, &err));
    assert_int_equal(sem_trywait(&done), 0);
    mr_work_queue_release(&queue);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(quick_work_passes_slow_work),
        cmocka_unit_test(large_work_takes_turns_and_small_work_passes_it),
        cmocka_unit_test(threads_keep_to_their_limit_and_start_again_after_a_wait),
        cmocka_unit_test(the_first_failure_is_reported_once_and_drops_later_work),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
