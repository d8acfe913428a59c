#include "runner/cache.h"

#include "base/error.h"

enum {
    GROWTH_BYTES = 128 << 20,
    FEWEST_GROWTHS = 8, /* so that a small share, too, is taken only as it is needed */
    /* The cache may be so many times what running sequences can hold; the rest keeps prefixes. */
    PREFIX_ROOM = 4,
    /* A chat that runs has a state and two snapshots, and leaves the snapshots behind. */
    STATES_PER_SEQUENCE = 8,
    FEWEST_STATES = 32, /* even a small batch serves several chats and sessions in turn */
};

size_t mr_cache_least_budget(const mr_program *program)
{
    size_t bytes = 2 * program->state_bytes;
    for (int32_t g = 0; g < program->n_groups; g++) bytes += 2 * program->groups[g].page_bytes;
    return bytes;
}

static size_t full_page_bytes(const mr_program *program)
{
    size_t bytes = 0;
    for (int32_t g = 0; g < program->n_groups; g++)
        if (program->groups[g].window == 0) bytes += program->groups[g].page_bytes;
    return bytes;
}

/* The pages that a group gets while one that keeps every token has `n_pages`. Short sequences need
 * as many for a window, and long ones very few. Where a window's pages are the larger it gets as
 * many bytes instead, so that neither kind has less than half of what it could. */
static int64_t pages_to_match(const mr_program *program, const mr_limits *limits, int32_t group,
                              int64_t n_pages)
{
    int64_t kept = limits->context, window = program->groups[group].window;
    if (window) kept = MR_MIN(kept, window + limits->tokens + program->block_size);
    int64_t each = MR_DIVIDE_UP(kept, program->block_size);
    size_t full_bytes = n_pages * full_page_bytes(program);
    if (window && full_bytes && program->groups[group].page_bytes) {
        int64_t as_large = (int64_t)(full_bytes / program->groups[group].page_bytes);
        n_pages = MR_MIN(n_pages, MR_MAX(as_large, 1 + each));
    }
    return MR_MIN(n_pages, 1 + PREFIX_ROOM * each * limits->sequences);
}

/* The most pages that every group can match within the budget. Mapped memory is never given back,
 * so shares are fixed: a group that grew first would otherwise starve the others for good. */
static int32_t affordable_pages(const mr_program *program, const mr_limits *limits, size_t budget)
{
    int32_t n_pages = 0;
    for (int32_t bit = 1 << 30; bit; bit >>= 1) {
        size_t bytes = 0;
        for (int32_t g = 0; g < program->n_groups; g++)
            bytes +=
                pages_to_match(program, limits, g, n_pages | bit) * program->groups[g].page_bytes;
        if (bytes <= budget) n_pages |= bit;
    }
    return n_pages;
}

/* Pages come first, but must leave the states half of the budget if those can use it. */
static void share_out(mr_cache_memory pools[MR_MAX_POOLS], const mr_program *program,
                      const mr_limits *limits, size_t budget)
{
    size_t state = program->state_bytes;
    size_t n_states = 1 + MR_MAX(STATES_PER_SEQUENCE * limits->sequences, FEWEST_STATES);
    size_t beyond_least = budget - mr_cache_least_budget(program);
    size_t set_aside = MR_MIN(n_states * state, 2 * state + beyond_least / 2);
    int32_t n_pages = affordable_pages(program, limits, budget - set_aside);
    for (int32_t g = 0; g < program->n_groups; g++) {
        pools[g].page_bytes = program->groups[g].page_bytes;
        pools[g].n_allowed = pages_to_match(program, limits, g, n_pages);
        budget -= pools[g].n_allowed * pools[g].page_bytes;
    }
    pools[MR_STATE_POOL].page_bytes = state;
    pools[MR_STATE_POOL].n_allowed = state ? MR_MIN(n_states, budget / state) : 0;
}

static mr_status map_pages(mr_cache_memory *pool, mr_device *device, int32_t n_pages, mr_error *err)
{
    MR_TRY(device->backend->grow_region(&pool->region, device, n_pages * pool->page_bytes, err));
    pool->n_usable = MR_MIN(pool->region.mapped / pool->page_bytes, (size_t)pool->n_allowed);
    return MR_OK;
}

mr_status mr_cache_reserve(mr_cache_memory pools[MR_MAX_POOLS], mr_device *device,
                           const mr_program *program, const mr_limits *limits, size_t budget,
                           mr_error *err)
{
    share_out(pools, program, limits, budget);
    for (mr_cache_memory *pool = pools; pool < pools + MR_MAX_POOLS; pool++) {
        /* The pages of a group whose layers are all in other pipeline stages cost nothing here. */
        if (pool->n_allowed && !pool->page_bytes) pool->n_usable = pool->n_allowed = INT32_MAX;
        if (!pool->page_bytes) continue;
        size_t share = pool->n_allowed * pool->page_bytes;
        size_t growth_bytes = MR_MIN(share / FEWEST_GROWTHS, (size_t)GROWTH_BYTES);
        pool->growth = MR_MAX(growth_bytes / pool->page_bytes, (size_t)1);
        MR_TRY(device->backend->reserve_region(&pool->region, device, share, err));
        MR_TRY(map_pages(pool, device, 1, err));
    }
    return MR_OK;
}

void mr_cache_release(mr_cache_memory pools[MR_MAX_POOLS], mr_device *device)
{
    for (int32_t p = 0; p < MR_MAX_POOLS; p++)
        if (pools[p].region.base) device->backend->release_region(&pools[p].region, device);
}

void mr_cache_grow(mr_cache_memory *pool, mr_device *device, int32_t wanted)
{
    /* A device that has no room for a whole increment may still have room for part of one. */
    for (int32_t more = pool->growth; more && pool->n_usable < MR_MIN(wanted, pool->n_allowed);) {
        more = MR_MIN(more, pool->n_allowed - pool->n_usable);
        mr_error full;
        if (map_pages(pool, device, pool->n_usable + more, &full) != MR_OK) more /= 2;
    }
}
