#include "engine/cache/pages.h"

#include <assert.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

enum { FIRST_CAPACITY = 256 };

void mr_pages_release(mr_pages *pool)
{
    mr_free(pool->pages);
    mr_free(pool->tokens);
    mr_free(pool->buckets);
    *pool = (mr_pages){0};
}

int32_t mr_pages_available(const mr_pages *pool)
{
    return (pool->device_full ? pool->n_made : pool->limit) - pool->n_in_use;
}

/* ---- Lookup by content ----------------------------------------------------------------------- */

static int32_t *bucket_of(const mr_pages *pool, uint64_t hash)
{
    return &pool->buckets[hash & (uint64_t)(pool->capacity - 1)];
}

static int32_t *tokens_of(const mr_pages *pool, int32_t page)
{
    return pool->tokens + (size_t)page * pool->block_size;
}

static void enter_bucket(mr_pages *pool, int32_t page)
{
    int32_t *bucket = bucket_of(pool, pool->pages[page].hash);
    pool->pages[page].next = *bucket;
    *bucket = page;
}

static void leave_bucket(mr_pages *pool, int32_t page)
{
    int32_t *link = bucket_of(pool, pool->pages[page].hash);
    while (*link != page) link = &pool->pages[*link].next;
    *link = pool->pages[page].next;
    pool->pages[page].published = false;
}

int32_t mr_pages_find(const mr_pages *pool, uint64_t hash, const int32_t *tokens)
{
    if (pool->capacity == 0) return MR_NO_PAGE;
    int32_t page = *bucket_of(pool, hash);
    for (; page != MR_NO_PAGE; page = pool->pages[page].next)
        if (pool->pages[page].hash == hash &&
            memcmp(tokens_of(pool, page), tokens, pool->block_size * sizeof *tokens) == 0)
            break;
    return page;
}

void mr_pages_unpublish(mr_pages *pool, int32_t page)
{
    if (page == MR_NO_PAGE) return;
    mr_pages_ref(pool, page); /* so that a cached page moves from the LRU list to the free list */
    leave_bucket(pool, page);
    mr_pages_unref(pool, page);
}

void mr_pages_publish(mr_pages *pool, int32_t page, uint64_t hash, const int32_t *tokens)
{
    /* If another page has the same content, this one replaces it: the pages that follow this one
     * in its sequence are newer too. */
    mr_pages_unpublish(pool, mr_pages_find(pool, hash, tokens));
    assert(pool->pages[page].ref_count > 0 && !pool->pages[page].published);
    pool->pages[page].hash = hash;
    pool->pages[page].published = true;
    memcpy(tokens_of(pool, page), tokens, pool->block_size * sizeof *tokens);
    enter_bucket(pool, page);
}

/* ---- Reference counts and the LRU list ------------------------------------------------------- */

static void leave_lru(mr_pages *pool, int32_t page)
{
    const mr_page *entry = &pool->pages[page];
    pool->pages[entry->older].newer = entry->newer;
    pool->pages[entry->newer].older = entry->older;
    pool->n_cached--;
}

static void join_lru(mr_pages *pool, int32_t page, bool demoted)
{
    mr_page *entry = &pool->pages[page];
    entry->demoted = demoted;
    entry->older = demoted ? MR_NO_PAGE : pool->pages[MR_NO_PAGE].older;
    entry->newer = pool->pages[entry->older].newer;
    pool->pages[entry->older].newer = pool->pages[entry->newer].older = page;
    pool->n_cached++;
}

void mr_pages_ref(mr_pages *pool, int32_t page)
{
    if (pool->pages[page].ref_count++ > 0) return;
    pool->n_in_use++;
    if (pool->pages[page].published) leave_lru(pool, page);
}

void mr_pages_unref(mr_pages *pool, int32_t page)
{
    mr_page *entry = &pool->pages[page];
    assert(page != MR_NO_PAGE && entry->ref_count > 0);
    if (--entry->ref_count > 0) return;
    pool->n_in_use--;
    if (entry->published) {
        join_lru(pool, page, false);
    } else {
        entry->next = pool->first_free;
        pool->first_free = page;
    }
}

void mr_pages_demote(mr_pages *pool, int32_t page)
{
    if (pool->pages[page].ref_count > 0 || !pool->pages[page].published) return;
    leave_lru(pool, page);
    join_lru(pool, page, true);
}

/* ---- Allocation ------------------------------------------------------------------------------ */

static bool double_capacity(mr_pages *pool)
{
    int32_t capacity = MR_MAX(2 * pool->capacity, FIRST_CAPACITY);
    size_t n_pages = pool->capacity, n_tokens = n_pages * pool->block_size;
    int32_t *buckets = mr_alloc(capacity, sizeof *buckets);
    if (!buckets || !mr_reserve(&pool->pages, &n_pages, capacity) ||
        !mr_reserve(&pool->tokens, &n_tokens, (size_t)capacity * pool->block_size)) {
        mr_free(buckets);
        return false;
    }
    memset(pool->pages + pool->capacity, 0, (capacity - pool->capacity) * sizeof *pool->pages);
    mr_free(pool->buckets);
    pool->buckets = buckets;
    pool->capacity = capacity;
    for (int32_t page = 1; page <= pool->n_made; page++)
        if (pool->pages[page].published) enter_bucket(pool, page);
    return true;
}

/* Grows the pool by a page that has never been used, or returns MR_NO_PAGE. */
static int32_t make_page(mr_pages *pool)
{
    int32_t page = pool->n_made + 1;
    if (page > pool->limit || pool->device_full) return MR_NO_PAGE;
    if (page >= pool->n_mapped) pool->n_mapped = pool->map(pool->user, pool->number, page + 1);
    pool->device_full =
        page >= pool->n_mapped || (page >= pool->capacity && !double_capacity(pool));
    return pool->device_full ? MR_NO_PAGE : ++pool->n_made;
}

/* With no free page left: whether to grow the pool rather than evict a cached page. */
static bool should_grow(const mr_pages *pool)
{
    if (pool->n_cached == 0) return true;
    bool must_map = pool->n_made + 1 >= pool->n_mapped;
    int32_t oldest = pool->pages[MR_NO_PAGE].newer;
    return pool->n_cached < pool->keep && !(must_map && pool->pages[oldest].demoted);
}

static void evict(mr_pages *pool, int32_t page)
{
    leave_bucket(pool, page);
    if (!pool->snapshots) return;
    mr_pages_unpublish(pool->snapshots, mr_pages_find(pool->snapshots, pool->pages[page].hash,
                                                      tokens_of(pool, page)));
}

int32_t mr_pages_alloc(mr_pages *pool)
{
    int32_t page = pool->first_free;
    if (page != MR_NO_PAGE)
        pool->first_free = pool->pages[page].next;
    else if (should_grow(pool))
        page = make_page(pool);
    if (page == MR_NO_PAGE && pool->n_cached > 0) page = pool->pages[MR_NO_PAGE].newer;
    if (page == MR_NO_PAGE) return MR_NO_PAGE;

    mr_pages_ref(pool, page);
    if (pool->pages[page].published) evict(pool, page);
    return page;
}
