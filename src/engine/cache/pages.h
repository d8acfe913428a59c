/* A pool of KV pages, with reference counts, lookup by content for the prefix cache, and LRU
 * eviction, like vLLM's block pool. It only keeps the accounts: the runner owns the memory.
 *
 * Each cache group has a pool. Recurrent states have one too, in which a "page" is a whole state;
 * a published state is called a snapshot.
 *
 * A page is in use (by one sequence, or by several that share a prefix), cached (unreferenced, but
 * published, so it can still be found) or free. Every operation takes amortised constant time. */
#pragma once

#include "millrace.h"

/* Page 0 takes the runner's padding writes and is never allocated, so it can mean "none". */
#define MR_NO_PAGE 0

/* Tries to put memory behind a pool's first `wanted` pages. Returns how many pages have memory. */
typedef int32_t mr_map_pages(void *user, int32_t pool, int32_t wanted);

typedef struct mr_page {
    uint64_t hash;  /* if published: of all tokens up to the end of this page */
    bool published; /* mr_pages_find() can find it */
    bool demoted;   /* if cached: see mr_pages_demote() */
    int32_t ref_count;
    int32_t next;         /* in its hash bucket if published, else in the free list */
    int32_t older, newer; /* in the LRU list of cached pages, a ring whose sentinel is page 0 */
} mr_page;

/* To initialise a pool, set the first paragraph of fields and zero the rest. */
typedef struct mr_pages {
    int32_t number, block_size; /* the pool's index, for `map`; and the tokens in a page */
    int32_t limit;              /* pages that the pool may grow to, not counting page 0 */
    int32_t keep;               /* once this many pages are cached, evict rather than grow */
    mr_map_pages *map;
    void *user;
    /* The pool of states, or NULL. Evicting a page also evicts the snapshot taken at its end. */
    struct mr_pages *snapshots;

    int32_t n_made;   /* pages 1 to n_made have been allocated at some time */
    int32_t n_mapped; /* pages that have memory, counting page 0 */
    bool device_full; /* growing failed; clear this to try again */
    int32_t n_in_use, n_cached, first_free;
    int32_t capacity; /* of the three arrays below: a power of two */
    mr_page *pages;
    int32_t *tokens;  /* [capacity][block_size] of published pages, to confirm a hash match */
    int32_t *buckets; /* the hash table: the first page of each bucket */
} mr_pages;

void mr_pages_release(mr_pages *pool);

/* How many more pages could be allocated, if every cached page were evicted. */
int32_t mr_pages_available(const mr_pages *pool);

/* Allocates a page, with one reference: a free page, a new one, or by evicting the least recently
 * used cached page. Returns MR_NO_PAGE if there is none. */
int32_t mr_pages_alloc(mr_pages *pool);

/* A page that loses its last reference becomes cached if it is published, and otherwise free. */
void mr_pages_ref(mr_pages *pool, int32_t page);
void mr_pages_unref(mr_pages *pool, int32_t page);

/* Makes a cached page the next to be evicted, which then happens in preference to mapping more
 * memory. Does nothing to a page that is not cached. */
void mr_pages_demote(mr_pages *pool, int32_t page);

/* Adds a full page to the prefix cache. Nothing may write to the page while it is published. */
void mr_pages_publish(mr_pages *pool, int32_t page, uint64_t hash, const int32_t *tokens);

/* The published page with this hash and these block_size tokens, or MR_NO_PAGE. */
int32_t mr_pages_find(const mr_pages *pool, uint64_t hash, const int32_t *tokens);

/* Removes a published page from the prefix cache; sequences that use the page keep it. Does nothing
 * for MR_NO_PAGE. */
void mr_pages_unpublish(mr_pages *pool, int32_t page);
