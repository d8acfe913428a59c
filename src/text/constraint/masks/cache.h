/* What a model's constraints share: the token trie, built on first use, and an LRU cache of
 * compiled grammars. Clients send the same schema repeatedly, and then find its masks already
 * computed. Any thread may use the cache. */
#pragma once

#include <pthread.h>

#include "text/constraint/masks/compiled.h"

typedef struct mr_constraint_cache {
    pthread_mutex_t lock;
    mr_vocabulary *vocabulary;
    struct mr_cached_grammar *latest; /* a list, from the most recently used */
} mr_constraint_cache;

void mr_constraint_cache_init(mr_constraint_cache *cache);
void mr_constraint_cache_release(mr_constraint_cache *cache);

/* A new reference, or NULL. */
mr_compiled_grammar *mr_constraint_cache_find(mr_constraint_cache *cache, mr_slice key);
void mr_constraint_cache_keep(mr_constraint_cache *cache, mr_slice key,
                              mr_compiled_grammar *compiled);
