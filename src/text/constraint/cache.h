/* What a model's constraints share: the token trie, built on first use, and an LRU cache of
 * compiled constraints. Clients send the same schema repeatedly, and then find its masks already
 * computed. Any thread may use the cache. */
#pragma once

#include <pthread.h>

#include "text/constraint/matcher.h"

enum { MR_CACHED_CONSTRAINTS = 16 };

typedef struct mr_cached_constraint {
    char *key;
    mr_constraint *constraint;
} mr_cached_constraint;

typedef struct mr_constraint_cache {
    pthread_mutex_t lock;
    mr_vocabulary *vocabulary;
    mr_cached_constraint entries[MR_CACHED_CONSTRAINTS]; /* the latest first */
} mr_constraint_cache;

void mr_constraint_cache_init(mr_constraint_cache *cache);
void mr_constraint_cache_release(mr_constraint_cache *cache);

/* A new reference, or NULL. */
mr_constraint *mr_constraint_cache_find(mr_constraint_cache *cache, const char *key);
void mr_constraint_cache_keep(mr_constraint_cache *cache, const char *key,
                              mr_constraint *constraint);
