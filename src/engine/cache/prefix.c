#include "engine/cache/prefix.h"

#include <assert.h>

/* ---- Lookup ---------------------------------------------------------------------------------- */

static const int32_t *block_tokens(const mr_kv_cache *cache, const mr_sequence *sequence,
                                   int32_t block)
{
    return sequence->tokens + (size_t)block * cache->block_size;
}

static uint64_t block_hash(const mr_kv_cache *cache, mr_sequence *sequence, int32_t block)
{
    for (int32_t b = sequence->n_hashed; b <= block; b = ++sequence->n_hashed)
        sequence->hashes[b] =
            mr_hash(b > 0 ? sequence->hashes[b - 1] : cache->salt ^ sequence->salt,
                    block_tokens(cache, sequence, b), cache->block_size * sizeof(int32_t));
    return sequence->hashes[block];
}

/* Looks up a block's page; or, in MR_STATE_POOL, the snapshot taken at the block's end. */
static int32_t find_block(const mr_kv_cache *cache, int32_t pool, mr_sequence *sequence,
                          int32_t block)
{
    return mr_pages_find(&cache->pools[pool], block_hash(cache, sequence, block),
                         block_tokens(cache, sequence, block));
}

/* The most blocks that may come from the cache. Logits are not cached, so every position that needs
 * them must run, and so must at least the last token. */
static int32_t reusable_blocks(const mr_kv_cache *cache, const mr_sequence *sequence)
{
    if (!sequence->prefix_caching) return 0;
    return MR_MIN(sequence->next_logit, sequence->n_tokens - 1) / cache->block_size;
}

typedef struct match {
    int32_t usable; /* blocks that the sequence can start from */
    int32_t seen;   /* blocks that an earlier sequence is known to have had too */
} match;

/* A prefix is usable if every group still has the blocks that the next position attends to, and,
 * for a recurrent model, there is a snapshot at its end. So a long prefix may be usable where a
 * shorter one is not. */
static match match_prefix(const mr_kv_cache *cache, mr_sequence *sequence)
{
    match found = {0};
    int32_t unbroken_from[MR_MAX_CACHE_GROUPS] = {0};
    for (int32_t end = 1; end <= reusable_blocks(cache, sequence); end++) {
        bool seen = false;
        bool usable =
            !cache->has_states || find_block(cache, MR_STATE_POOL, sequence, end - 1) != MR_NO_PAGE;
        for (int32_t g = 0; g < cache->n_groups; g++) {
            if (find_block(cache, g, sequence, end - 1) != MR_NO_PAGE)
                seen = true;
            else if (cache->groups[g].window > 0)
                unbroken_from[g] = end;
            else
                return found;
            usable &=
                unbroken_from[g] <= mr_kv_cache_first_block(cache, g, end * cache->block_size);
        }
        if (seen) found.seen = end;
        if (usable) found.usable = end;
    }
    return found;
}

int32_t mr_prefix_cached_tokens(const mr_kv_cache *cache, mr_sequence *sequence)
{
    return match_prefix(cache, sequence).usable * cache->block_size;
}

/* ---- Reuse ----------------------------------------------------------------------------------- */

static void set_marks(const mr_kv_cache *cache, mr_sequence *sequence, match found)
{
    int32_t prompt_end = MR_MAX(sequence->n_tokens - MR_REWRITTEN_TOKENS, 0) / cache->block_size;
    /* An earlier sequence shared more than can be reused. But a small gap is no branch: it is only
     * the end of the earlier prompt, after that prompt's own mark. */
    bool branches = (found.seen - found.usable - 1) * cache->block_size > MR_REWRITTEN_TOKENS;
    sequence->marks[MR_MARK_CACHE_HIT] = found.usable;
    sequence->marks[MR_MARK_BRANCH] = branches ? MR_MIN(found.seen, prompt_end) : 0;
    sequence->marks[MR_MARK_PROMPT_END] = prompt_end;
}

static int32_t ref_block(mr_kv_cache *cache, int32_t pool, mr_sequence *sequence, int32_t block)
{
    int32_t page = find_block(cache, pool, sequence, block);
    mr_pages_ref(&cache->pools[pool], page);
    return page;
}

void mr_prefix_reuse(mr_kv_cache *cache, mr_sequence *sequence)
{
    if (!sequence->prefix_caching) return;
    assert(sequence->computed == 0);
    match found = match_prefix(cache, sequence);
    set_marks(cache, sequence, found);
    if (found.usable == 0) return;

    sequence->computed = found.usable * cache->block_size;
    sequence->n_published = found.usable;
    for (int32_t g = 0; g < cache->n_groups; g++) {
        struct mr_page_table *table = &sequence->tables[g];
        table->first = mr_kv_cache_first_block(cache, g, sequence->computed);
        table->end = found.usable;
        for (int32_t b = table->first; b < table->end; b++)
            table->pages[b] = ref_block(cache, g, sequence, b);
    }
    if (cache->has_states)
        sequence->state = ref_block(cache, MR_STATE_POOL, sequence, found.usable - 1);
}

bool mr_prefix_is_computing(const mr_kv_cache *cache, mr_sequence *other, mr_sequence *sequence)
{
    int32_t block = MR_MAX(sequence->n_published, sequence->marks[MR_MARK_BRANCH]);
    return block < reusable_blocks(cache, sequence) && other->prefix_caching &&
           block >= other->n_published && block < other->n_tokens / cache->block_size &&
           block_hash(cache, other, block) == block_hash(cache, sequence, block);
}

/* ---- The private snapshot, for rewinding a session ------------------------------------------- */

/* A private snapshot is published like any other, so that it can be evicted when states run short.
 * Its hash comes from the sequence's address, not from tokens, so no other sequence finds it. */
static uint64_t own_hash(const mr_kv_cache *cache, const mr_sequence *sequence)
{
    return mr_mix(cache->salt ^ (uintptr_t)sequence);
}

static int32_t find_saved(const mr_kv_cache *cache, const mr_sequence *sequence)
{
    if (sequence->saved == MR_NO_PAGE) return MR_NO_PAGE;
    const mr_page *page = &cache->pools[MR_STATE_POOL].pages[sequence->saved];
    return page->published && page->hash == own_hash(cache, sequence) ? sequence->saved
                                                                      : MR_NO_PAGE;
}

void mr_prefix_discard_saved(mr_kv_cache *cache, mr_sequence *sequence)
{
    mr_pages_unpublish(&cache->pools[MR_STATE_POOL], find_saved(cache, sequence));
    sequence->saved = MR_NO_PAGE;
}

static void save_state(mr_kv_cache *cache, mr_sequence *sequence)
{
    if (sequence->state == MR_NO_PAGE || sequence->computed != sequence->save_at) return;
    mr_prefix_discard_saved(cache, sequence);
    mr_pages_publish(&cache->pools[MR_STATE_POOL], sequence->state, own_hash(cache, sequence),
                     sequence->tokens);
    sequence->saved = sequence->state;
    sequence->saved_length = sequence->computed;
}

int32_t mr_prefix_restore(mr_kv_cache *cache, mr_sequence *sequence, int32_t length)
{
    if (find_saved(cache, sequence) == MR_NO_PAGE || sequence->saved_length > length) return 0;
    mr_pages_ref(&cache->pools[MR_STATE_POOL], sequence->saved);
    mr_pages_unref(&cache->pools[MR_STATE_POOL], sequence->state);
    sequence->state = sequence->saved;
    return sequence->saved_length;
}

/* ---- Publishing ------------------------------------------------------------------------------ */

static int32_t stop_at(const mr_sequence *sequence, int32_t length, int32_t n_tokens)
{
    return length > sequence->computed ? MR_MIN(n_tokens, length - sequence->computed) : n_tokens;
}

int32_t mr_prefix_limit_run(const mr_kv_cache *cache, const mr_sequence *sequence, int32_t n_tokens)
{
    if (!cache->has_states) return n_tokens;
    for (int m = 0; m < MR_MARKS; m++)
        n_tokens = stop_at(sequence, sequence->marks[m] * cache->block_size, n_tokens);
    return stop_at(sequence, sequence->save_at, n_tokens);
}

static void publish_block(mr_kv_cache *cache, int32_t pool, int32_t page, mr_sequence *sequence,
                          int32_t block)
{
    mr_pages_publish(&cache->pools[pool], page, block_hash(cache, sequence, block),
                     block_tokens(cache, sequence, block));
}

/* Publishes a state as a snapshot. That needs no copy: the next run reads this state and
 * writes another. A snapshot that is at no mark is temporary and the next snapshot replaces it, so
 * a reply leaves one near its end, wherever that turns out to be. */
static void publish_state(mr_kv_cache *cache, mr_sequence *sequence, int32_t state,
                          int32_t n_blocks)
{
    if (find_block(cache, MR_STATE_POOL, sequence, n_blocks - 1) != MR_NO_PAGE) return;
    if (sequence->temporary_snapshot > 0)
        mr_pages_unpublish(
            &cache->pools[MR_STATE_POOL],
            find_block(cache, MR_STATE_POOL, sequence, sequence->temporary_snapshot - 1));
    publish_block(cache, MR_STATE_POOL, state, sequence, n_blocks - 1);
    sequence->temporary_snapshot = n_blocks;
    for (int m = 0; m < MR_MARKS; m++)
        if (sequence->marks[m] == n_blocks) sequence->temporary_snapshot = 0;
}

void mr_prefix_publish(mr_kv_cache *cache, mr_sequence *sequence)
{
    if (!sequence->prefix_caching) {
        save_state(cache, sequence);
        return;
    }
    int32_t complete = MR_MIN(sequence->computed, sequence->n_tokens) / cache->block_size;
    for (int32_t b = sequence->n_published; b < complete; b = ++sequence->n_published)
        for (int32_t g = 0; g < cache->n_groups; g++)
            if (sequence->tables[g].pages[b] != MR_NO_PAGE)
                publish_block(cache, g, sequence->tables[g].pages[b], sequence, b);
    if (sequence->state != MR_NO_PAGE && sequence->unsettled == 0 &&
        sequence->computed == complete * cache->block_size)
        publish_state(cache, sequence, sequence->state, complete);
}

static bool ends_a_block(const mr_kv_cache *cache, const mr_sequence *sequence, int32_t start,
                         int32_t end)
{
    return sequence->prefix_caching && end / cache->block_size > start / cache->block_size;
}

bool mr_prefix_awaits_state(const mr_kv_cache *cache, const mr_sequence *sequence)
{
    return sequence->unsettled > 0 && ends_a_block(cache, sequence, sequence->computed - 1,
                                                   sequence->computed + sequence->unsettled);
}

void mr_prefix_publish_round(mr_kv_cache *cache, mr_sequence *sequence, int32_t state,
                             int32_t start, int32_t end)
{
    if (state != MR_NO_PAGE && ends_a_block(cache, sequence, start, end))
        publish_state(cache, sequence, state, end / cache->block_size);
}

bool mr_prefix_is_worth_keeping(const mr_kv_cache *cache, const mr_sequence *sequence,
                                int32_t group, int32_t block)
{
    for (int m = 0; m < MR_MARKS; m++) {
        int32_t mark = sequence->marks[m];
        if (block < mark &&
            block >= mr_kv_cache_first_block(cache, group, mark * cache->block_size))
            return true;
    }
    return block >= sequence->marks[MR_MARK_PROMPT_END];
}
