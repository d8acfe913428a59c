#include "backend/cache.h"

#include "base/error.h"

enum {
    SLAB_BYTES = 128 << 20,
    FEWEST_SLABS = 8, /* so that a small share, too, is taken only as it is needed */
    /* The cache may be so many times what running sequences can hold; the rest keeps prefixes. */
    PREFIX_ROOM = 4,
};

size_t mr_cache_least_budget(const mr_program *program)
{
    size_t bytes = 0;
    for (int32_t g = 0; g < program->n_groups; g++) bytes += 2 * program->groups[g].page_bytes;
    return bytes;
}

/* The pages that a group needs while one that keeps every token has `n_pages`, however those are
 * spread over sequences. */
static int64_t pages_to_match(const mr_program *program, const mr_limits *limits, int32_t group,
                              int64_t n_pages)
{
    int64_t kept = limits->context, window = program->groups[group].window;
    if (window) kept = MR_MIN(kept, window + limits->tokens + program->block_size);
    int64_t running = limits->sequences * MR_DIVIDE_UP(kept, program->block_size);
    return MR_MIN(n_pages, 1 + PREFIX_ROOM * running);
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

static mr_status map_pages(mr_cache_memory *group, mr_device *device, int32_t n_pages,
                           mr_error *err)
{
    MR_TRY(device->backend->grow_region(&group->region, device, n_pages * group->page_bytes, err));
    group->n_usable = MR_MIN(group->region.mapped / group->page_bytes, (size_t)group->n_allowed);
    return MR_OK;
}

mr_status mr_cache_reserve(mr_cache_memory groups[MR_MAX_CACHE_GROUPS], mr_device *device,
                           const mr_program *program, const mr_limits *limits, size_t budget,
                           mr_error *err)
{
    int32_t n_pages = affordable_pages(program, limits, budget);
    for (int32_t g = 0; g < program->n_groups; g++) {
        mr_cache_memory *group = &groups[g];
        group->page_bytes = program->groups[g].page_bytes;
        group->n_allowed = pages_to_match(program, limits, g, n_pages);
        size_t share = group->n_allowed * group->page_bytes;
        size_t slab_bytes = MR_MIN(share / FEWEST_SLABS, (size_t)SLAB_BYTES);
        group->slab = MR_MAX(slab_bytes / group->page_bytes, (size_t)1);
        MR_TRY(device->backend->reserve_region(&group->region, device, share, err));
        MR_TRY(map_pages(group, device, 1, err));
    }
    return MR_OK;
}

void mr_cache_release(mr_cache_memory groups[MR_MAX_CACHE_GROUPS], mr_device *device)
{
    for (int32_t g = 0; g < MR_MAX_CACHE_GROUPS; g++)
        if (groups[g].region.base) device->backend->release_region(&groups[g].region, device);
}

void mr_cache_grow(mr_cache_memory *group, mr_device *device, int32_t wanted)
{
    /* A device that has no room for a whole slab may still have room for part of one. */
    for (int32_t more = group->slab; more && group->n_usable < MR_MIN(wanted, group->n_allowed);) {
        more = MR_MIN(more, group->n_allowed - group->n_usable);
        mr_error full;
        if (map_pages(group, device, group->n_usable + more, &full) != MR_OK) more /= 2;
    }
}
