/* Encodes one word. A word can be a whole document, as SentencePiece-style tokenizers do not split
 * their text, so merging takes its pairs from a heap: O(n log n), with no recursion. */
#include "text/tokenizer/bpe.h"

#include "base/memory.h"
#include "base/utf8.h"

enum {
    GONE = -1,            /* the id of a symbol that its left neighbour has taken in */
    MEMO_COUNT = 1 << 13, /* 384 KB, which stays in a core's L2 cache */
    MEMO_AFTER = 256,     /* words; a short prompt would not repay the allocation */
};

/* The living neighbours of a symbol. The word's length stands for none. */
typedef struct mr_bpe_link {
    uint32_t previous, next;
} neighbours;

/* A pair that could merge when it was queued. */
typedef struct mr_bpe_candidate {
    uint64_t order; /* rank << 32 | position, so that the leftmost of equals goes first */
    int32_t right, merged;
} candidate;

typedef struct mr_bpe_memo {
    size_t first_id;
    uint8_t n_ids, length;
    char word[38];
} memo;

void mr_id_list_push(mr_id_list *list, int32_t id)
{
    if (list->count < list->capacity || mr_reserve(&list->ids, &list->capacity, list->count + 1))
        list->ids[list->count++] = id;
    else
        list->failed = true;
}

/* ---- Characters to symbols ---- */

static bool push_bytes(mr_id_list *out, const mr_bpe *bpe, mr_slice spelling)
{
    const uint8_t *bytes = (const uint8_t *)spelling.data;
    for (size_t i = 0; i < spelling.length; i++)
        if (bpe->byte_ids[bytes[i]] < 0) return false;
    for (size_t i = 0; i < spelling.length; i++) mr_id_list_push(out, bpe->byte_ids[bytes[i]]);
    return true;
}

static mr_slice spell_with_affixes(mr_buffer *spelling, const mr_bpe *bpe, mr_slice word,
                                   size_t start, size_t end)
{
    mr_buffer_truncate(spelling, 0);
    if (start > 0) mr_slice_append(spelling, bpe->prefix);
    mr_slice_append(spelling, mr_slice_part(word, start, end));
    if (end == word.length) mr_slice_append(spelling, bpe->suffix);
    return mr_slice_buffer(spelling);
}

static void push_characters(mr_id_list *out, const mr_bpe *bpe, mr_bpe_scratch *scratch,
                            mr_slice word)
{
    bool has_affixes = bpe->prefix.length || bpe->suffix.length;
    bool owes_unknown = false; /* it waits, so that a run of them can fuse */
    for (size_t start = 0, end; start < word.length; start = end) {
        int32_t code;
        end = start + mr_utf8_read(&code, word.data + start, word.length - start);
        mr_slice spelling = has_affixes
                                ? spell_with_affixes(&scratch->spelling, bpe, word, start, end)
                                : mr_slice_part(word, start, end);
        int32_t id = !has_affixes && (uint32_t)code < MR_BPE_DIRECT_CODES
                         ? bpe->character_ids[code]
                         : mr_vocab_find(&bpe->vocab, spelling);
        if (id < 0 && (push_bytes(out, bpe, spelling) || !bpe->unknown.length)) continue;
        if (id < 0 && bpe->unknown_id < 0) {
            scratch->lacks_unknown = true;
            continue;
        }
        if (owes_unknown && (id >= 0 || !bpe->fuse_unknown)) mr_id_list_push(out, bpe->unknown_id);
        if (id >= 0) mr_id_list_push(out, id);
        owes_unknown = id < 0;
    }
    if (owes_unknown) mr_id_list_push(out, bpe->unknown_id);
}

/* ---- Merging ---- */

static void queue_pair(mr_bpe_scratch *scratch, const mr_bpe *bpe, const int32_t *ids,
                       uint32_t left, uint32_t right)
{
    const mr_merge *merge = mr_bpe_slot(bpe, ids[left], ids[right]);
    if (!merge->rank) return;
    candidate entry = {(uint64_t)merge->rank << 32 | left, merge->right, merge->merged};
    candidate *heap = scratch->heap;
    size_t at = scratch->heap_count++;
    for (; at > 0 && heap[(at - 1) / 2].order > entry.order; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = entry;
}

static candidate take_best(mr_bpe_scratch *scratch)
{
    candidate *heap = scratch->heap;
    size_t count = --scratch->heap_count, at = 0;
    candidate best = heap[0], last = heap[count];
    for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && heap[child + 1].order < heap[child].order;
        if (last.order <= heap[child].order) break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return best;
}

/* Merges `n` symbols in place, and returns how many remain. */
static size_t merge_symbols(int32_t *ids, uint32_t n, const mr_bpe *bpe, mr_bpe_scratch *scratch)
{
    neighbours *links = scratch->links;
    for (uint32_t i = 0; i < n; i++) links[i] = (neighbours){i ? i - 1 : n, i + 1};
    for (uint32_t i = 0; i + 1 < n; i++) queue_pair(scratch, bpe, ids, i, i + 1);

    while (scratch->heap_count) {
        candidate best = take_best(scratch);
        uint32_t left = (uint32_t)best.order, right = links[left].next;
        /* Earlier merges may have changed either symbol since. */
        if (ids[left] == GONE || right == n || ids[right] != best.right ||
            mr_bpe_slot(bpe, ids[left], ids[right])->rank != best.order >> 32)
            continue;
        uint32_t before = links[left].previous, after = links[right].next;
        ids[left] = best.merged;
        ids[right] = GONE;
        links[left].next = after;
        if (before < n) queue_pair(scratch, bpe, ids, before, left);
        if (after < n) {
            links[after].previous = left;
            queue_pair(scratch, bpe, ids, left, after);
        }
    }
    size_t kept = 0;
    for (uint32_t i = 0; i < n; i = links[i].next) ids[kept++] = ids[i];
    return kept;
}

static void encode_word(mr_id_list *out, const mr_bpe *bpe, mr_bpe_scratch *scratch, mr_slice word)
{
    int32_t whole = bpe->ignore_merges ? mr_vocab_find(&bpe->vocab, word) : -1;
    if (whole >= 0) {
        mr_id_list_push(out, whole);
        return;
    }
    size_t first = out->count;
    push_characters(out, bpe, scratch, word);
    size_t n = out->count - first;
    if (n < 2) return;
    /* A merge takes one candidate and queues two at most. */
    if (n < UINT32_MAX && mr_reserve(&scratch->links, &scratch->links_capacity, n) &&
        mr_reserve(&scratch->heap, &scratch->heap_capacity, 2 * n))
        out->count = first + merge_symbols(out->ids + first, n, bpe, scratch);
    else
        out->failed = true;
}

/* ---- Words seen before ---- */

/* Where this word is or would be remembered; NULL if nowhere, which only costs time. */
static memo *memo_for(mr_bpe_scratch *scratch, mr_slice word)
{
    if (++scratch->n_words == MEMO_AFTER) scratch->memos = mr_alloc(MEMO_COUNT, sizeof(memo));
    if (!scratch->memos || word.length > sizeof scratch->memos->word) return NULL;
    return &scratch->memos[mr_hash(0, word.data, word.length) % MEMO_COUNT];
}

void mr_bpe_encode(mr_id_list *out, const mr_bpe *bpe, mr_bpe_scratch *scratch, mr_slice word)
{
    memo *seen = memo_for(scratch, word);
    if (seen && mr_slice_equal(word, (mr_slice){seen->word, seen->length})) {
        for (size_t i = 0; i < seen->n_ids; i++) mr_id_list_push(out, out->ids[seen->first_id + i]);
        return;
    }
    size_t first = out->count;
    encode_word(out, bpe, scratch, word);
    if (seen && out->count - first <= UINT8_MAX) {
        *seen = (memo){.first_id = first, .n_ids = out->count - first, .length = word.length};
        memcpy(seen->word, word.data, word.length);
    }
}

void mr_bpe_scratch_release(mr_bpe_scratch *scratch)
{
    mr_buffer_release(&scratch->spelling);
    mr_free(scratch->links);
    mr_free(scratch->heap);
    mr_free(scratch->memos);
}
