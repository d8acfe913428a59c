#include "engine/paging.h"

#include <assert.h>
#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

enum { MOST_PAGES = 1 << 29 };

static int32_t blocks_for(const mr_paging *paging, int64_t n_tokens)
{
    return (int32_t)MR_DIVIDE_UP(n_tokens, paging->block_size);
}

int32_t mr_paging_first_block(const mr_paging *paging, int32_t group, int32_t position)
{
    int32_t window = paging->groups[group].window;
    return window > 0 && position >= window ? (position - window + 1) / paging->block_size : 0;
}

/* ---- Capacity -------------------------------------------------------------------------------- */

/* The most pages that a sequence holds at once on its way to `length`. */
static int32_t peak_pages(const mr_paging *paging, int32_t group, int32_t length,
                          int32_t step_tokens)
{
    int64_t window = paging->groups[group].window;
    int32_t all = blocks_for(paging, length);
    /* A step attends to window - 1 + step_tokens positions, which may begin at a page's last. */
    return window == 0 ? all : MR_MIN(all, 1 + blocks_for(paging, window + step_tokens - 2));
}

void mr_paging_init(mr_paging *paging, const mr_program *program, const mr_paging_config *config)
{
    *paging = (mr_paging){program->block_size, program->n_groups, .salt = config->salt};
    size_t block_bytes = 0;
    for (int32_t g = 0; g < paging->n_groups; g++) block_bytes += program->groups[g].page_bytes;
    for (int32_t g = 0; g < paging->n_groups; g++) {
        paging->groups[g] = program->groups[g];
        paging->pools[g] = (mr_pages){
            .group = g,
            .block_size = paging->block_size,
            .limit = MR_MIN(config->n_pages[g] - 1, MOST_PAGES),
            .keep = (int32_t)MR_MIN(config->keep / block_bytes, (size_t)MOST_PAGES),
            .map = config->map,
            .user = config->user,
        };
    }
}

void mr_paging_release(mr_paging *paging)
{
    for (int32_t g = 0; g < paging->n_groups; g++) mr_pages_release(&paging->pools[g]);
}

int32_t mr_paging_longest(const mr_paging *paging, int32_t context)
{
    int32_t longest = context;
    for (int32_t g = 0; g < paging->n_groups; g++)
        if (paging->pools[g].limit < peak_pages(paging, g, longest, 1))
            longest = paging->pools[g].limit * paging->block_size;
    return longest;
}

double mr_paging_use(const mr_paging *paging)
{
    double use = 0;
    for (int32_t g = 0; g < paging->n_groups; g++)
        use = MR_MAX(use, (double)paging->pools[g].n_held / paging->pools[g].limit);
    return use;
}

bool mr_paging_has_room(const mr_paging *paging, const mr_sequence *sequence, int32_t step_tokens,
                        int32_t spare)
{
    for (int32_t g = 0; g < paging->n_groups; g++) {
        const struct mr_page_table *table = &sequence->tables[g];
        int32_t peak = peak_pages(paging, g, sequence->n_tokens, step_tokens);
        int32_t needed = MR_MIN(peak - (table->end - table->first),
                                blocks_for(paging, sequence->n_tokens) - table->end);
        if (needed > 0 && needed + spare > mr_pages_available(&paging->pools[g])) return false;
    }
    return true;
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

bool mr_sequence_reserve(mr_sequence *sequence, const mr_paging *paging, int32_t length)
{
    size_t blocks = sequence->capacity, needed = blocks_for(paging, length);
    if (needed <= blocks) return true;
    needed = MR_MAX(needed, 2 * blocks);
    bool grown =
        grow_zeroed(&sequence->tokens, blocks, needed, paging->block_size * sizeof(int32_t)) &&
        grow_zeroed(&sequence->hashes, blocks, needed, sizeof(uint64_t));
    for (int32_t g = 0; g < paging->n_groups; g++)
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

/* ---- The prefix cache ------------------------------------------------------------------------ */

static const int32_t *block_tokens(const mr_paging *paging, const mr_sequence *sequence,
                                   int32_t block)
{
    return sequence->tokens + (size_t)block * paging->block_size;
}

static uint64_t block_hash(const mr_paging *paging, mr_sequence *sequence, int32_t block)
{
    for (int32_t b = sequence->n_hashed; b <= block; b = ++sequence->n_hashed)
        sequence->hashes[b] =
            mr_hash(b > 0 ? sequence->hashes[b - 1] : paging->salt,
                    block_tokens(paging, sequence, b), paging->block_size * sizeof(int32_t));
    return sequence->hashes[block];
}

static int32_t find_block(const mr_paging *paging, int32_t group, mr_sequence *sequence,
                          int32_t block)
{
    return mr_pages_find(&paging->pools[group], block_hash(paging, sequence, block),
                         block_tokens(paging, sequence, block));
}

/* Logits are not cached, so a position that needs them must run; and so must some position. */
static int32_t adoptable_blocks(const mr_paging *paging, const mr_sequence *sequence)
{
    if (!sequence->shared) return 0;
    return MR_MIN(sequence->next_logit, sequence->n_tokens - 1) / paging->block_size;
}

/* A prefix serves if every group still has the blocks that its next position attends to. Under a
 * window, a long prefix may serve where a shorter one does not. */
static int32_t longest_cached_prefix(const mr_paging *paging, mr_sequence *sequence)
{
    int32_t longest = 0, n_blocks = adoptable_blocks(paging, sequence);
    int32_t unbroken_from[MR_MAX_CACHE_GROUPS] = {0};
    for (int32_t end = 1; end <= n_blocks; end++) {
        bool serves = true;
        for (int32_t g = 0; g < paging->n_groups; g++) {
            if (find_block(paging, g, sequence, end - 1) == MR_NO_PAGE) {
                if (paging->groups[g].window == 0) return longest;
                unbroken_from[g] = end;
            }
            serves &=
                unbroken_from[g] <= mr_paging_first_block(paging, g, end * paging->block_size);
        }
        if (serves) longest = end;
    }
    return longest;
}

void mr_paging_adopt_prefix(mr_paging *paging, mr_sequence *sequence)
{
    int32_t n_blocks = longest_cached_prefix(paging, sequence);
    if (n_blocks == 0) return;
    assert(sequence->computed == 0);
    sequence->computed = n_blocks * paging->block_size;
    sequence->n_published = n_blocks;
    for (int32_t g = 0; g < paging->n_groups; g++) {
        struct mr_page_table *table = &sequence->tables[g];
        table->first = mr_paging_first_block(paging, g, sequence->computed);
        table->end = n_blocks;
        for (int32_t b = table->first; b < table->end; b++) {
            table->pages[b] = find_block(paging, g, sequence, b);
            mr_pages_hold(&paging->pools[g], table->pages[b]);
        }
    }
}

bool mr_paging_is_computing(const mr_paging *paging, mr_sequence *other, mr_sequence *sequence)
{
    int32_t block = sequence->n_published;
    return block < adoptable_blocks(paging, sequence) && other->shared &&
           block >= other->n_published && block < other->n_tokens / paging->block_size &&
           block_hash(paging, other, block) == block_hash(paging, sequence, block);
}

static void publish(mr_paging *paging, mr_sequence *sequence)
{
    if (!sequence->shared) return;
    int32_t complete = MR_MIN(sequence->computed, sequence->n_tokens) / paging->block_size;
    for (int32_t b = sequence->n_published; b < complete; b = ++sequence->n_published)
        for (int32_t g = 0; g < paging->n_groups; g++)
            if (sequence->tables[g].pages[b] != MR_NO_PAGE)
                mr_pages_publish(&paging->pools[g], sequence->tables[g].pages[b],
                                 block_hash(paging, sequence, b),
                                 block_tokens(paging, sequence, b));
}

/* ---- Growing and shrinking ------------------------------------------------------------------- */

int32_t mr_paging_extend(mr_paging *paging, mr_sequence *sequence, int32_t n_tokens)
{
    int32_t n_blocks = blocks_for(paging, sequence->computed + n_tokens);
    assert(n_blocks <= sequence->capacity);
    for (int32_t g = 0; g < paging->n_groups; g++) {
        struct mr_page_table *table = &sequence->tables[g];
        while (table->end < n_blocks) {
            table->pages[table->end] = mr_pages_take(&paging->pools[g]);
            if (table->pages[table->end] == MR_NO_PAGE)
                n_blocks = table->end;
            else
                table->end++;
        }
    }
    return (int32_t)MR_MIN(n_tokens, (int64_t)n_blocks * paging->block_size - sequence->computed);
}

static void drop_block(mr_pages *pool, struct mr_page_table *table, int32_t block)
{
    mr_pages_drop(pool, table->pages[block]);
    table->pages[block] = MR_NO_PAGE;
}

bool mr_paging_advance(mr_paging *paging, mr_sequence *sequence)
{
    publish(paging, sequence);
    bool dropped = false;
    for (int32_t g = 0; g < paging->n_groups; g++) {
        struct mr_page_table *table = &sequence->tables[g];
        int32_t first = mr_paging_first_block(paging, g, sequence->computed);
        dropped |= table->first < first;
        while (table->first < first) drop_block(&paging->pools[g], table, table->first++);
    }
    return dropped;
}

void mr_paging_truncate(mr_paging *paging, mr_sequence *sequence, int32_t length)
{
    assert(length == 0 || !sequence->shared);
    publish(paging, sequence);
    length = MR_MIN(length, sequence->computed);
    for (int32_t g = 0; g < paging->n_groups; g++)
        if (mr_paging_first_block(paging, g, length) < sequence->tables[g].first) length = 0;

    /* The last block goes first, and so is evicted first: it is of no use without the others. */
    for (int32_t g = 0; g < paging->n_groups; g++) {
        struct mr_page_table *table = &sequence->tables[g];
        int32_t end = MR_MAX(table->first, blocks_for(paging, length));
        while (table->end > end) drop_block(&paging->pools[g], table, --table->end);
        if (length == 0) table->first = table->end = 0;
    }
    sequence->computed = length;
    sequence->n_published = 0;
}
