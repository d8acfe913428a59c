#include "text/constraint/cache.h"

#include <string.h>

void mr_constraint_cache_init(mr_constraint_cache *cache)
{
    *cache = (mr_constraint_cache){0};
    pthread_mutex_init(&cache->lock, NULL);
}

static void release_entry(mr_cached_constraint entry)
{
    mr_free(entry.key);
    mr_constraint_free(entry.constraint);
}

void mr_constraint_cache_release(mr_constraint_cache *cache)
{
    for (int i = 0; i < MR_CACHED_CONSTRAINTS; i++) release_entry(cache->entries[i]);
    mr_vocabulary_free(cache->vocabulary);
    pthread_mutex_destroy(&cache->lock);
}

/* Puts `entry` first, in place of the one at `index`. */
static void promote(mr_constraint_cache *cache, int index, mr_cached_constraint entry)
{
    memmove(cache->entries + 1, cache->entries, index * sizeof entry);
    cache->entries[0] = entry;
}

mr_constraint *mr_constraint_cache_find(mr_constraint_cache *cache, const char *key)
{
    mr_constraint *found = NULL;
    pthread_mutex_lock(&cache->lock);
    for (int i = 0; i < MR_CACHED_CONSTRAINTS && cache->entries[i].key && !found; i++) {
        if (strcmp(cache->entries[i].key, key) != 0) continue;
        found = mr_constraint_retain(cache->entries[i].constraint);
        promote(cache, i, cache->entries[i]);
    }
    pthread_mutex_unlock(&cache->lock);
    return found;
}

void mr_constraint_cache_keep(mr_constraint_cache *cache, const char *key,
                              mr_constraint *constraint)
{
    char *copy = mr_copy_string(key);
    if (!copy) return; /* it will be compiled again */
    pthread_mutex_lock(&cache->lock);
    mr_cached_constraint oldest = cache->entries[MR_CACHED_CONSTRAINTS - 1];
    promote(cache, MR_CACHED_CONSTRAINTS - 1,
            (mr_cached_constraint){copy, mr_constraint_retain(constraint)});
    pthread_mutex_unlock(&cache->lock);
    release_entry(oldest);
}
