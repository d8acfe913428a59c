#include "text/constraint/masks/cache.h"

#include "base/numbers.h"

/* A schema in use takes about a megabyte. The count bounds the time of a search. */
enum { MAX_BYTES = 512 << 20, MAX_ENTRIES = 1024 };

typedef struct mr_cached_grammar {
    struct mr_cached_grammar *older;
    mr_compiled_grammar *compiled;
    uint64_t hash;
    size_t key_length;
    char key[];
} entry;

void mr_constraint_cache_init(mr_constraint_cache *cache)
{
    *cache = (mr_constraint_cache){0};
    pthread_mutex_init(&cache->lock, NULL);
}

static void free_entries(entry *first)
{
    for (entry *older; first; first = older) {
        older = first->older;
        mr_compiled_grammar_free(first->compiled);
        mr_free(first);
    }
}

void mr_constraint_cache_release(mr_constraint_cache *cache)
{
    free_entries(cache->latest);
    mr_vocabulary_free(cache->vocabulary);
    pthread_mutex_destroy(&cache->lock);
}

/* Puts `latest` first, and unlinks and returns the entries beyond the limits. Grammars grow as they
 * are used, so their sizes are added up afresh. */
static entry *put_first(mr_constraint_cache *cache, entry *latest)
{
    latest->older = cache->latest;
    cache->latest = latest;
    entry **link = &cache->latest;
    for (size_t bytes = 0, count = 0; *link && count < MAX_ENTRIES;
         link = &(*link)->older, count++) {
        bytes += (*link)->key_length + mr_compiled_grammar_bytes((*link)->compiled);
        if (bytes > MAX_BYTES) break;
    }
    entry *evicted = *link;
    *link = NULL;
    return evicted;
}

static bool has_key(const entry *cached, uint64_t hash, mr_slice key)
{
    return cached->hash == hash && mr_slice_equal((mr_slice){cached->key, cached->key_length}, key);
}

mr_compiled_grammar *mr_constraint_cache_find(mr_constraint_cache *cache, mr_slice key)
{
    uint64_t hash = mr_hash(0, key.data, key.length);
    mr_compiled_grammar *compiled = NULL;
    pthread_mutex_lock(&cache->lock);
    entry **link = &cache->latest, *evicted = NULL;
    while (*link && !has_key(*link, hash, key)) link = &(*link)->older;
    entry *found = *link;
    if (found) {
        compiled = mr_compiled_grammar_retain(found->compiled);
        *link = found->older;
        evicted = put_first(cache, found);
    }
    pthread_mutex_unlock(&cache->lock);
    free_entries(evicted);
    return compiled;
}

void mr_constraint_cache_keep(mr_constraint_cache *cache, mr_slice key,
                              mr_compiled_grammar *compiled)
{
    entry *fresh = mr_alloc(1, sizeof *fresh + key.length);
    if (!fresh) return; /* it will be compiled again */
    *fresh = (entry){.compiled = mr_compiled_grammar_retain(compiled),
                     .hash = mr_hash(0, key.data, key.length),
                     .key_length = key.length};
    memcpy(fresh->key, key.data, key.length);
    pthread_mutex_lock(&cache->lock);
    entry *evicted = put_first(cache, fresh);
    pthread_mutex_unlock(&cache->lock);
    free_entries(evicted);
}
