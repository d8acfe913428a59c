/* What real models' caches hold and map, on a device that only counts. */
#include <math.h>

#include "base/memory.h"
#include "check.h"
#include "engine/cache/paging.h"
#include "engine/scheduler/scheduler.h"
#include "runner/cache.h"

#define GIB ((size_t)1 << 30)

enum { BLOCK_SIZE = 16, GRANULE = 2 << 20, LONG = 32768, FULL = 0, WINDOWED = 1 };

/* The engine's defaults on a GPU. */
static const mr_limits LIMITS = {
    .tokens = 2048, .sequences = 8, .logit_rows = 64, .context = 262144};

#define PAGE_BYTES(layers, heads, size) ((size_t)(layers)*2 * (heads)*BLOCK_SIZE * (size)*2)

static const mr_program GEMMA_4_26B = {
    .block_size = BLOCK_SIZE,
    .groups = {{PAGE_BYTES(5, 2, 512), 0}, {PAGE_BYTES(25, 8, 256), 1024}},
    .n_groups = 2,
};

static const mr_program QWEN_3_5_35B = {
    .block_size = BLOCK_SIZE,
    .groups = {{PAGE_BYTES(10, 2, 256), 0}},
    .n_groups = 1,
    .state_bytes = (size_t)30 * (32 * 128 * 128 + 4 * 8192) * sizeof(float),
};

static mr_status reserve_region(mr_region *region, mr_device *device, size_t size, mr_error *err)
{
    (void)device, (void)err;
    region->reserved = MR_ROUND_UP(size, GRANULE);
    return MR_OK;
}

static mr_status grow_region(mr_region *region, mr_device *device, size_t size, mr_error *err)
{
    (void)device, (void)err;
    region->mapped = MR_ROUND_UP(size, GRANULE);
    assert_true(region->mapped <= region->reserved);
    return MR_OK;
}

typedef struct cache {
    mr_device device;
    mr_cache_memory pools[MR_MAX_POOLS];
    mr_kv_cache cache;
    mr_scheduler scheduler;
    size_t most_held; /* bytes */
} cache;

static int32_t map_pages(void *user, int32_t pool, int32_t wanted)
{
    cache *c = user;
    mr_cache_grow(&c->pools[pool], &c->device, wanted);
    return c->pools[pool].n_usable;
}

static void open_cache(cache *c, const mr_program *program, size_t budget)
{
    static const mr_backend COUNTER = {.reserve_region = reserve_region,
                                       .grow_region = grow_region};
    *c = (cache){.device = {.backend = &COUNTER}};
    assert_ok(mr_cache_reserve(c->pools, &c->device, program, &LIMITS, budget, &err));
    mr_kv_cache_config config = {.keep = GIB, .map = map_pages, .user = c};
    size_t shares = 0;
    for (int32_t p = 0; p < MR_MAX_POOLS; p++) {
        config.n_pages[p] = c->pools[p].n_allowed;
        shares += c->pools[p].n_allowed * c->pools[p].page_bytes;
    }
    assert_true(shares <= budget);
    mr_kv_cache_init(&c->cache, program, &config);
    assert_ok(mr_scheduler_init(&c->scheduler, &c->cache, &LIMITS, LIMITS.tokens, INFINITY, &err));
}

static void close_cache(cache *c)
{
    mr_scheduler_release(&c->scheduler);
    mr_kv_cache_release(&c->cache);
}

static size_t bytes_mapped(const cache *c)
{
    size_t bytes = 0;
    for (int32_t p = 0; p < MR_MAX_POOLS; p++) bytes += c->pools[p].region.mapped;
    return bytes;
}

static void note_held(cache *c)
{
    size_t held = 0;
    for (int32_t p = 0; p < MR_MAX_POOLS; p++)
        held += c->cache.pools[p].n_in_use * c->pools[p].page_bytes;
    c->most_held = MR_MAX(c->most_held, held);
}

/* Runs a request to `length` tokens. Its first `n_common` are those of every other, and the rest
 * its own. Returns how many came from the cache. */
static int32_t run_request(cache *c, int32_t n_common, int32_t n_prompt, int32_t length)
{
    mr_sequence sequence = {.prefix_caching = true, .goal = length, .next_logit = n_prompt - 1};
    assert_true(mr_sequence_reserve(&sequence, &c->cache, length + 1));
    for (int32_t p = 0; p <= length; p++) sequence.tokens[p] = p < n_common ? p : -length;
    sequence.n_tokens = n_prompt;
    assert_ok(mr_scheduler_add(&c->scheduler, &sequence, &err));
    int32_t cached = length;
    while (sequence.computed < length) {
        mr_run run;
        mr_step_plan plan = {.runs = &run};
        mr_scheduler_plan(&plan, &c->scheduler);
        assert_int_equal(plan.n_runs, 1);
        cached = MR_MIN(cached, run.start);
        sequence.n_tokens += run.n_logits;
        note_held(c);
    }
    mr_scheduler_remove(&c->scheduler, &sequence);
    mr_sequence_release(&sequence);
    return cached;
}

static void windows_keep_a_long_prompt_under_a_fifth(void **state)
{
    (void)state;
    const mr_cache_group *groups = GEMMA_4_26B.groups;
    size_t without = (groups[FULL].page_bytes + groups[WINDOWED].page_bytes) * (LONG / BLOCK_SIZE);
    cache c;
    open_cache(&c, &GEMMA_4_26B, 100 * GIB);
    run_request(&c, 0, LONG - 64, LONG);
    print_message("held %zu MiB and mapped %zu MiB, against %zu MiB without windows\n",
                  c.most_held >> 20, bytes_mapped(&c) >> 20, without >> 20);
    assert_true(c.most_held < without / 5);
    assert_true(bytes_mapped(&c) < without / 5);
    close_cache(&c);
}

static void a_window_keeps_what_later_requests_go_on_from(void **state)
{
    (void)state;
    cache c;
    open_cache(&c, &GEMMA_4_26B, 100 * GIB);
    assert_int_equal(run_request(&c, 20000, 20000, 22000), 0);
    /* The reply is left out of the next turn, with the end of the prompt. */
    assert_int_equal(run_request(&c, 19996, 20100, 20110), 19984);
    assert_int_equal(run_request(&c, 4000, 12000, 12010), 0);
    assert_int_equal(run_request(&c, 4000, 12000, 12020), 4000);
    close_cache(&c);
}

static void a_window_leaves_the_budget_to_the_full_layers(void **state)
{
    (void)state;
    for (size_t budget = 2 * GIB; budget <= 128 * GIB; budget *= 2) {
        cache c;
        open_cache(&c, &GEMMA_4_26B, budget);
        const mr_pages *pools = c.cache.pools;
        print_message("%zu GiB: %d full and %d windowed tokens\n", budget / GIB,
                      pools[FULL].limit * BLOCK_SIZE, pools[WINDOWED].limit * BLOCK_SIZE);
        assert_true(mr_kv_cache_longest(&c.cache, LIMITS.context) >= LONG);
        assert_true(pools[WINDOWED].limit * BLOCK_SIZE >= 1024 + LIMITS.tokens);
        /* From 8 GiB, a whole batch of prompts of 16,384 tokens. */
        if (budget >= 8 * GIB) {
            assert_true(pools[FULL].limit * BLOCK_SIZE >= LIMITS.sequences * 16384);
            assert_true(pools[WINDOWED].limit * BLOCK_SIZE >=
                        LIMITS.sequences * (1024 + BLOCK_SIZE) + LIMITS.tokens);
        }
        close_cache(&c);
    }
}

static void states_share_the_budget_and_are_mapped_on_need(void **state)
{
    (void)state;
    cache c;
    open_cache(&c, &QWEN_3_5_35B, mr_cache_least_budget(&QWEN_3_5_35B));
    assert_int_equal(mr_kv_cache_longest(&c.cache, LONG), BLOCK_SIZE);
    close_cache(&c);

    open_cache(&c, &QWEN_3_5_35B, 2 * GIB);
    assert_true(c.cache.pools[MR_STATE_POOL].limit >= LIMITS.sequences);
    assert_int_equal(mr_kv_cache_longest(&c.cache, LONG), LONG);
    assert_int_equal(run_request(&c, 5000, 5000, 5500), 0);
    assert_int_equal(c.cache.pools[MR_STATE_POOL].n_made, 3);
    assert_true(c.pools[MR_STATE_POOL].region.mapped < 6 * QWEN_3_5_35B.state_bytes);
    assert_int_equal(run_request(&c, 5000, 5000, 5001), 4992);
    close_cache(&c);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(windows_keep_a_long_prompt_under_a_fifth),
        cmocka_unit_test(a_window_keeps_what_later_requests_go_on_from),
        cmocka_unit_test(a_window_leaves_the_budget_to_the_full_layers),
        cmocka_unit_test(states_share_the_budget_and_are_mapped_on_need),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
