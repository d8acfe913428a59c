/* The paged KV cache as the host accounts for it: a pool of pages for each cache group (layers that
 * share page tables, such as all those with one sliding window), and a pool of recurrent states.
 *
 * paging.h gives pages to sequences, and prefix.h shares pages between them. */
#pragma once

#include "base/numbers.h"
#include "engine/cache/pages.h"
#include "program/program.h"

typedef struct mr_kv_cache {
    int32_t block_size, n_groups; /* block_size is the tokens in a page */
    mr_cache_group groups[MR_MAX_CACHE_GROUPS];
    bool has_states;              /* the model has recurrent layers */
    mr_pages pools[MR_MAX_POOLS]; /* by group, and then MR_STATE_POOL */
    uint64_t salt; /* seeds every chain of block hashes, so that nobody can craft a collision */
} mr_kv_cache;

typedef struct mr_kv_cache_config {
    int32_t n_pages[MR_MAX_POOLS]; /* that each pool may grow to, counting page 0 */
    /* Bytes of cached pages beyond which the pools evict rather than grow. Snapshots may take as
     * many bytes again. */
    size_t keep;
    uint64_t salt;
    mr_map_pages *map;
    void *user; /* for `map` */
} mr_kv_cache_config;

void mr_kv_cache_init(mr_kv_cache *cache, const mr_program *program,
                      const mr_kv_cache_config *config);
void mr_kv_cache_release(mr_kv_cache *cache);

/* The blocks that hold this many tokens. */
static inline int32_t mr_kv_cache_blocks(const mr_kv_cache *cache, int64_t n_tokens)
{
    return (int32_t)MR_DIVIDE_UP(n_tokens, cache->block_size);
}

/* The first block that a token at `position` attends to: 0 unless the group has a window. */
static inline int32_t mr_kv_cache_first_block(const mr_kv_cache *cache, int32_t group,
                                              int32_t position)
{
    return mr_window_start(position, cache->groups[group].window) / cache->block_size;
}

/* The most pages of a group that a sequence holds at once, as it grows to `length` tokens in steps
 * of `step_tokens`. */
int32_t mr_kv_cache_peak_pages(const mr_kv_cache *cache, int32_t group, int32_t length,
                               int32_t step_tokens);

/* The most positions, up to `context`, that a sequence can reach with the cache to itself. */
int32_t mr_kv_cache_longest(const mr_kv_cache *cache, int32_t context);

/* The fraction of pages in use, in the pool where that is highest. Cached pages do not count. */
double mr_kv_cache_use(const mr_kv_cache *cache);

/* Lets pools that failed to grow try again. Returns whether there were any. */
bool mr_kv_cache_retry_growth(mr_kv_cache *cache);
