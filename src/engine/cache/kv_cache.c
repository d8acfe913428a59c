#include "engine/cache/kv_cache.h"

#include "engine/cache/sequence.h"

enum {
    MAX_PAGES = 1 << 29,
    /* Kept however large a state is, so that a single chat does not evict its own snapshots. */
    MIN_SNAPSHOTS = MR_MARKS + 2,
};

int32_t mr_kv_cache_peak_pages(const mr_kv_cache *cache, int32_t group, int32_t length,
                               int32_t step_tokens)
{
    int64_t window = cache->groups[group].window;
    int32_t all = mr_kv_cache_blocks(cache, length);
    /* A step attends to window - 1 + step_tokens positions, the first of which may end a page. */
    return window == 0 ? all : MR_MIN(all, 1 + mr_kv_cache_blocks(cache, window + step_tokens - 2));
}

static void init_pool(mr_kv_cache *cache, int32_t number, size_t keep,
                      const mr_kv_cache_config *config)
{
    bool has_snapshots = cache->has_states && number != MR_STATE_POOL;
    cache->pools[number] = (mr_pages){
        .number = number,
        .block_size = cache->block_size,
        .limit = MR_MIN(config->n_pages[number] - 1, MAX_PAGES),
        .keep = (int32_t)MR_MIN(keep, (size_t)MAX_PAGES),
        .map = config->map,
        .user = config->user,
        .snapshots = has_snapshots ? &cache->pools[MR_STATE_POOL] : NULL,
    };
}

void mr_kv_cache_init(mr_kv_cache *cache, const mr_program *program,
                      const mr_kv_cache_config *config)
{
    *cache = (mr_kv_cache){program->block_size, program->n_groups,
                           .has_states = program->state_bytes > 0, .salt = config->salt};
    size_t block_bytes = 0;
    for (int32_t g = 0; g < cache->n_groups; g++) block_bytes += program->groups[g].page_bytes;
    for (int32_t g = 0; g < cache->n_groups; g++) {
        cache->groups[g] = program->groups[g];
        init_pool(cache, g, config->keep / block_bytes, config);
    }
    if (program->state_bytes > 0)
        init_pool(cache, MR_STATE_POOL,
                  MR_MAX(config->keep / program->state_bytes, (size_t)MIN_SNAPSHOTS), config);
}

void mr_kv_cache_release(mr_kv_cache *cache)
{
    for (int32_t p = 0; p < MR_MAX_POOLS; p++) mr_pages_release(&cache->pools[p]);
}

int32_t mr_kv_cache_longest(const mr_kv_cache *cache, int32_t context)
{
    if (cache->has_states && cache->pools[MR_STATE_POOL].limit < 1) return 0;
    int32_t longest = context;
    for (int32_t g = 0; g < cache->n_groups; g++)
        if (cache->pools[g].limit < mr_kv_cache_peak_pages(cache, g, longest, 1))
            longest = cache->pools[g].limit * cache->block_size;
    return longest;
}

double mr_kv_cache_use(const mr_kv_cache *cache)
{
    double use = 0;
    for (const mr_pages *pool = cache->pools; pool < cache->pools + MR_MAX_POOLS; pool++)
        if (pool->limit > 0) use = MR_MAX(use, (double)pool->n_in_use / pool->limit);
    return use;
}

bool mr_kv_cache_retry_growth(mr_kv_cache *cache)
{
    bool any = false;
    for (mr_pages *pool = cache->pools; pool < cache->pools + MR_MAX_POOLS; pool++) {
        any |= pool->device_full;
        pool->device_full = false;
    }
    return any;
}
