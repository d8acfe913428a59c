/* The pages of one cache group, and the prefix cache among them; or the recurrent states, and the
 * snapshots among those. Accounting only: the memory is the runner's.
 *
 * A page is held (by one sequence, or by several that share a prefix), cached (held by none, but
 * still findable by its content) or free. Every operation takes constant time, amortised. */
#pragma once

#include "millrace.h"

/* Page 0 is the runner's spare and is never handed out, so it can mean "none". */
#define MR_NO_PAGE 0

/* Tries to make pages below `wanted` usable, and returns how many are. */
typedef int32_t mr_map_pages(void *user, int32_t pool, int32_t wanted);

typedef struct mr_page {
    uint64_t hash; /* of all tokens up to the end of this page */
    bool published, demoted;
    int32_t ref_count;
    int32_t next;         /* in its hash bucket if published, else in the free list */
    int32_t older, newer; /* among the cached pages: a ring through page 0 */
} mr_page;

/* Set the first block of fields, and zero the rest. */
typedef struct mr_pages {
    int32_t number, block_size;
    int32_t limit; /* pages, without the spare */
    int32_t keep;  /* once so many are cached, they are reused rather than the pool grown */
    mr_map_pages *map;
    void *user;
    struct mr_pages *snapshots; /* or NULL; one is evicted with the page that it follows */

    int32_t n_made; /* pages 1 to n_made have been used */
    int32_t n_mapped;
    bool device_full; /* mapping fell short; clear this to try again */
    int32_t n_in_use, n_cached, first_free;
    int32_t capacity; /* of the three arrays: a power of two */
    mr_page *pages;
    int32_t *tokens; /* [capacity][block_size] */
    int32_t *buckets;
} mr_pages;

void mr_pages_release(mr_pages *pool);

/* How many more pages could be held. */
int32_t mr_pages_available(const mr_pages *pool);

/* A page to write into, perhaps the least recently used cached one; or MR_NO_PAGE. */
int32_t mr_pages_alloc(mr_pages *pool);
void mr_pages_ref(mr_pages *pool, int32_t page);
void mr_pages_unref(mr_pages *pool, int32_t page);

/* If the page is cached, it becomes the first to be reused, and before any more are mapped. */
void mr_pages_demote(mr_pages *pool, int32_t page);

/* Makes a full page findable. Nothing may write to it afterwards. */
void mr_pages_publish(mr_pages *pool, int32_t page, uint64_t hash, const int32_t *tokens);
int32_t mr_pages_find(const mr_pages *pool, uint64_t hash, const int32_t *tokens);

/* Undoes that, for a published page or MR_NO_PAGE. Whoever holds it keeps it. */
void mr_pages_unpublish(mr_pages *pool, int32_t page);
