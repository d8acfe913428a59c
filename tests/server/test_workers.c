/* The server's workers: slow work must not keep quick work waiting, nor run without bound. */
#include <semaphore.h>
#include <stdatomic.h>

#include "base/memory.h"
#include "check.h"
#include "server/workers.h"

typedef struct gate {
    sem_t started, opened;
    atomic_int running, finished;
    atomic_bool crowded; /* more ran at once than `most` */
    int most;
} gate;

static void wait_at_gate(void *user)
{
    gate *g = user;
    if (++g->running > g->most) g->crowded = true;
    sem_post(&g->started);
    sem_wait(&g->opened);
    g->running--;
    g->finished++;
}

static void post(void *semaphore)
{
    sem_post(semaphore);
}

/* If the quick work were held up, this would hang. */
static void check_passing(size_t bytes, int most_at_once)
{
    api_workers *workers;
    gate g = {.most = most_at_once};
    sem_t done;
    api_work slow[40], quick = {.run = post, .user = &done, .bytes = 1000};
    sem_init(&g.started, 0, 0), sem_init(&g.opened, 0, 0), sem_init(&done, 0, 0);
    assert_ok(api_workers_create(&workers, &err));
    for (size_t i = 0; i < MR_COUNT(slow); i++) {
        slow[i] = (api_work){.run = wait_at_gate, .user = &g, .bytes = bytes};
        api_workers_add(workers, &slow[i]);
    }
    for (int i = 0; i < most_at_once; i++) sem_wait(&g.started);
    api_workers_add(workers, &quick);
    sem_wait(&done);

    for (size_t i = 0; i < MR_COUNT(slow); i++) sem_post(&g.opened);
    api_workers_free(workers);
    assert_int_equal(g.finished, MR_COUNT(slow));
    assert_false(g.crowded);
}

static void quick_work_passes_slow_work(void **state)
{
    (void)state;
    check_passing(1000, 40);
}

static void large_work_takes_turns_and_small_work_passes_it(void **state)
{
    (void)state;
    check_passing(32 << 20, 3);
    check_passing((size_t)1 << 30, 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(quick_work_passes_slow_work),
        cmocka_unit_test(large_work_takes_turns_and_small_work_passes_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
