#include "engine/cache/paging.h"

#include <assert.h>
#include <string.h>

#include "base/memory.h"
#include "engine/cache/prefix.h"

/* ---- Admission ------------------------------------------------------------------------------- */

static bool holds_state_alone(const mr_kv_cache *cache, const mr_sequence *sequence)
{
    return sequence->state != MR_NO_PAGE &&
           cache->pools[MR_STATE_POOL].pages[sequence->state].ref_count == 1;
}

bool mr_paging_has_room(const mr_kv_cache *cache, const mr_sequence *sequence, int32_t step_tokens,
                        int32_t spare)
{
    for (int32_t g = 0; g < cache->n_groups; g++) {
        const struct mr_page_table *table = &sequence->tables[g];
        int32_t peak = mr_kv_cache_peak_pages(cache, g, sequence->n_tokens, step_tokens);
        int32_t needed = MR_MIN(peak - (table->end - table->first),
                                mr_kv_cache_blocks(cache, sequence->n_tokens) - table->end);
        if (needed > 0 && needed + spare > mr_pages_available(&cache->pools[g])) return false;
    }
    return !cache->has_states || holds_state_alone(cache, sequence) ||
           mr_pages_available(&cache->pools[MR_STATE_POOL]) > 0;
}

/* ---- Host memory ----------------------------------------------------------------------------- */

static bool grow_zeroed(void *array, size_t count, size_t new_count, size_t size)
{
    size_t capacity = count;
    if (!mr_reserve_items(array, &capacity, new_count, size)) return false;
    char *items;
    memcpy(&items, array, sizeof items);
    memset(items + count * size, 0, (new_count - count) * size);
    return true;
}

bool mr_sequence_reserve(mr_sequence *sequence, const mr_kv_cache *cache, int32_t length)
{
    size_t blocks = sequence->capacity, needed = mr_kv_cache_blocks(cache, length);
    if (needed <= blocks) return true;
    needed = MR_MAX(needed, 2 * blocks);
    bool grown =
        grow_zeroed(&sequence->tokens, blocks, needed, cache->block_size * sizeof(int32_t)) &&
        grow_zeroed(&sequence->hashes, blocks, needed, sizeof(uint64_t));
    for (int32_t g = 0; g < cache->n_groups; g++)
        grown = grown && grow_zeroed(&sequence->tables[g].pages, blocks, needed, sizeof(int32_t));
    if (grown) sequence->capacity = (int32_t)needed;
    return grown;
}

void mr_sequence_release(mr_sequence *sequence)
{
    mr_free(sequence->tokens);
    mr_free(sequence->hashes);
    for (int32_t g = 0; g < MR_MAX_CACHE_GROUPS; g++) mr_free(sequence->tables[g].pages);
    *sequence = (mr_sequence){0};
}

/* ---- Growing and shrinking ------------------------------------------------------------------- */

/* Gives the sequence a recurrent state that its next run may write: copy-on-write, except that the
 * run itself reads the old state and writes the new. The old state stays referenced, as `snapshot`,
 * so that no other sequence can be given it to write in the same step. */
static bool alloc_state(mr_kv_cache *cache, mr_sequence *sequence)
{
    mr_pages *pool = &cache->pools[MR_STATE_POOL];
    assert(sequence->snapshot == MR_NO_PAGE);
    bool alone = holds_state_alone(cache, sequence);
    bool published = alone && pool->pages[sequence->state].published;
    bool is_wanted = sequence->may_undo || mr_prefix_awaits_state(cache, sequence);
    if (alone && !published && !is_wanted) return true;
    int32_t fresh = mr_pages_alloc(pool);
    if (fresh != MR_NO_PAGE) {
        sequence->snapshot = sequence->state;
        sequence->state = fresh;
        return true;
    }
    /* No state is available, so write in place: progress matters more than the snapshot. */
    if (published) mr_pages_unpublish(pool, sequence->state);
    return alone;
}

static bool unref_state(mr_kv_cache *cache, int32_t *state)
{
    if (*state == MR_NO_PAGE) return false;
    mr_pages_unref(&cache->pools[MR_STATE_POOL], *state);
    *state = MR_NO_PAGE;
    return true;
}

int32_t mr_paging_reserve(mr_kv_cache *cache, mr_sequence *sequence, int32_t length)
{
    int32_t n_blocks = mr_kv_cache_blocks(cache, length);
    assert(n_blocks <= sequence->capacity);
    for (int32_t g = 0; g < cache->n_groups; g++) {
        struct mr_page_table *table = &sequence->tables[g];
        while (table->end < n_blocks) {
            table->pages[table->end] = mr_pages_alloc(&cache->pools[g]);
            if (table->pages[table->end] == MR_NO_PAGE)
                n_blocks = table->end;
            else
                table->end++;
        }
    }
    return (int32_t)MR_MIN(length, (int64_t)n_blocks * cache->block_size);
}

int32_t mr_paging_extend(mr_kv_cache *cache, mr_sequence *sequence, int32_t n_tokens)
{
    n_tokens =
        mr_paging_reserve(cache, sequence, sequence->computed + n_tokens) - sequence->computed;
    return n_tokens > 0 && cache->has_states && !alloc_state(cache, sequence) ? 0 : n_tokens;
}

bool mr_paging_undo_run(mr_kv_cache *cache, mr_sequence *sequence, int32_t start)
{
    sequence->computed = start;
    sequence->unsettled = 0;
    if (!cache->has_states) return true;
    unref_state(cache, &sequence->state);
    sequence->state = sequence->snapshot;
    sequence->snapshot = MR_NO_PAGE;
    return sequence->state != MR_NO_PAGE;
}

static void unref_block(mr_pages *pool, struct mr_page_table *table, int32_t block)
{
    mr_pages_unref(pool, table->pages[block]);
    table->pages[block] = MR_NO_PAGE;
}

bool mr_paging_advance(mr_kv_cache *cache, mr_sequence *sequence)
{
    bool dropped = unref_state(cache, &sequence->snapshot);
    mr_prefix_publish(cache, sequence);
    for (int32_t g = 0; g < cache->n_groups; g++) {
        struct mr_page_table *table = &sequence->tables[g];
        int32_t first = mr_kv_cache_first_block(cache, g, sequence->computed);
        dropped |= table->first < first;
        for (; table->first < first; table->first++) {
            int32_t page = table->pages[table->first];
            unref_block(&cache->pools[g], table, table->first);
            if (!mr_prefix_is_worth_keeping(cache, sequence, g, table->first))
                mr_pages_demote(&cache->pools[g], page);
        }
    }
    return dropped;
}

void mr_paging_truncate(mr_kv_cache *cache, mr_sequence *sequence, int32_t length)
{
    assert(length == 0 || !sequence->prefix_caching);
    unref_state(cache, &sequence->snapshot);
    mr_prefix_publish(cache, sequence);
    length = MR_MIN(length, sequence->computed);
    if (cache->has_states && length < sequence->computed)
        length = mr_prefix_restore(cache, sequence, length);
    for (int32_t g = 0; g < cache->n_groups; g++)
        if (mr_kv_cache_first_block(cache, g, length) < sequence->tables[g].first) length = 0;

    /* Release from the end, so that later blocks are evicted first: a block is useless without the
     * blocks before it. */
    for (int32_t g = 0; g < cache->n_groups; g++) {
        struct mr_page_table *table = &sequence->tables[g];
        int32_t end = MR_MAX(table->first, mr_kv_cache_blocks(cache, length));
        while (table->end > end) unref_block(&cache->pools[g], table, --table->end);
        if (length == 0) table->first = table->end = 0;
    }
    if (length == 0) {
        unref_state(cache, &sequence->state);
        mr_prefix_discard_saved(cache, sequence);
    }
    sequence->computed = length;
    sequence->unsettled = sequence->n_published = 0;
}
