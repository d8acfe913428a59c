/* Encodes one word. SentencePiece-style tokenizers do not split their text, so a word can be a
 * whole document. Merges are therefore taken from a min-heap, and a long word is merged one window
 * at a time. */
#include "text/tokenizer/bpe.h"

#include "base/memory.h"
#include "base/utf8.h"

enum {
    GONE = -1,            /* a symbol that has been merged into its left neighbour */
    MEMO_COUNT = 1 << 13, /* 384 KB, which stays in a core's L2 cache */
    MEMO_AFTER = 256,     /* words; a short prompt would not repay the allocation */
    WINDOW = 4096,        /* symbols */
};

/* A doubly linked list of the remaining symbols. The word's length means none. */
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

void mr_id_list_append(mr_id_list *list, const int32_t *ids, size_t count)
{
    for (size_t i = 0; i < count; i++) mr_id_list_push(list, ids[i]);
}

/* ---- Characters to symbols ---- */

typedef struct reader {
    mr_slice word;
    size_t at;
    bool unknown_pending; /* an unknown token is pending, so that a run of them can be fused */
} reader;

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

static void push_character(mr_id_list *out, const mr_bpe *bpe, mr_bpe_scratch *scratch, reader *r)
{
    int32_t code, id;
    size_t start = r->at;
    r->at += mr_utf8_read(&code, r->word.data + start, r->word.length - start);
    mr_slice spelling = mr_slice_part(r->word, start, r->at);
    if (bpe->prefix.length || bpe->suffix.length) {
        spelling = spell_with_affixes(&scratch->spelling, bpe, r->word, start, r->at);
        id = mr_vocab_find(&bpe->vocab, spelling);
    } else {
        id = mr_bpe_character(bpe, code, spelling);
    }
    if (id >= 0 && mr_id_set_has(scratch->banned, id)) {
        if (push_bytes(out, bpe, spelling)) return;
        scratch->needs_banned = true;
        scratch->needed_id = id;
    }
    if (id < 0 && (push_bytes(out, bpe, spelling) || !bpe->unknown.length)) return;
    if (id < 0 && bpe->unknown_id < 0) {
        scratch->lacks_unknown = true;
        return;
    }
    if (id < 0 && scratch->bans_unknown) {
        scratch->needs_banned = true;
        scratch->needed_id = bpe->unknown_id;
    }
    if (r->unknown_pending && (id >= 0 || !bpe->fuse_unknown))
        mr_id_list_push(out, bpe->unknown_id);
    if (id >= 0) mr_id_list_push(out, id);
    r->unknown_pending = id < 0;
}

/* Reads until the list has more than `enough` symbols, or the word ends. */
static void push_characters(mr_id_list *out, const mr_bpe *bpe, mr_bpe_scratch *scratch, reader *r,
                            size_t enough)
{
    while (r->at < r->word.length && out->count <= enough) push_character(out, bpe, scratch, r);
    if (r->at < r->word.length || !r->unknown_pending) return;
    mr_id_list_push(out, bpe->unknown_id);
    r->unknown_pending = false;
}

/* ---- Merging ---- */

static void queue_pair(mr_bpe_scratch *scratch, const mr_bpe *bpe, const int32_t *ids,
                       uint32_t left, uint32_t right)
{
    const mr_merge *merge = mr_bpe_slot(bpe, ids[left], ids[right]);
    if (!merge->rank || mr_id_set_has(scratch->banned, merge->merged)) return;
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
        if (ids[left] == GONE || right == n || ids[right] != best.right) continue;
        const mr_merge *merge = mr_bpe_slot(bpe, ids[left], ids[right]);
        if (merge->rank != best.order >> 32 || merge->merged != best.merged) continue;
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

/* Merges the list's symbols from `first` on. */
static void merge_from(mr_id_list *out, size_t first, const mr_bpe *bpe, mr_bpe_scratch *scratch)
{
    size_t n = out->count - first;
    if (n < 2) return;
    /* A merge takes one candidate and queues two at most. */
    if (n < UINT32_MAX && mr_reserve(&scratch->links, &scratch->links_capacity, n) &&
        mr_reserve(&scratch->heap, &scratch->heap_capacity, 2 * n))
        out->count = first + merge_symbols(out->ids + first, n, bpe, scratch);
    else
        out->failed = true;
}

/* ---- Long words ----
 * A sequence of tokens is the BPE encoding of its text exactly if each adjacent pair is the
 * encoding of that pair's text. So if a window starts at a token of the previous window, and
 * gives the same first token, the two join into the encoding of all the text so far.
 *
 * To stop early on a word that has too many tokens, note that later text can still change the
 * count. But in any run of positions as long as the longest token, some token of the final
 * encoding must end. So if the prefix up to each of those positions has too many tokens, the
 * whole word has too. */

/* False if two windows failed to join: they must overlap by more. */
static bool merge_in_windows(mr_id_list *out, const mr_bpe *bpe, mr_bpe_scratch *scratch,
                             mr_slice word, size_t window)
{
    mr_id_list *symbols = &scratch->symbols;
    reader r = {.word = word};
    size_t overlap = window / 8, first = out->count, n = 0;
    size_t n_over = 0; /* consecutive positions whose prefix has too many tokens */
    bool worth_stopping = bpe->vocab.longest * overlap <= word.length;
    int32_t joint_id = -1; /* the token that the window should begin with */
    uint32_t joint_width = 0;
    for (symbols->count = 0;;) {
        n += n_over ? 1 : window;
        push_characters(symbols, bpe, scratch, &r, n);
        n = MR_MIN(n, symbols->count);
        out->count = first;
        mr_id_list_append(out, symbols->ids, n);
        merge_from(out, first, bpe, scratch);
        if (out->failed || symbols->failed) return true;
        const neighbours *links = scratch->links;
        if (joint_width && (out->ids[first] != joint_id || links[0].next != joint_width))
            return false;
        n_over = worth_stopping && out->count > scratch->max_ids ? n_over + 1 : 0;
        if (n == symbols->count || n_over > bpe->vocab.longest) return true;

        uint32_t settled = 0;
        for (; links[settled].next + overlap <= n; settled = links[settled].next) first++;
        joint_id = out->ids[first];
        joint_width = links[settled].next - settled;
        n -= settled;
        symbols->count -= settled;
        memmove(symbols->ids, symbols->ids + settled, symbols->count * sizeof *symbols->ids);
    }
}

static void encode_word(mr_id_list *out, const mr_bpe *bpe, mr_bpe_scratch *scratch, mr_slice word)
{
    size_t first = out->count;
    int32_t whole = bpe->ignore_merges ? mr_vocab_find(&bpe->vocab, word) : -1;
    if (whole >= 0 && !mr_id_set_has(scratch->banned, whole)) {
        mr_id_list_push(out, whole);
    } else if (word.length <= WINDOW) {
        push_characters(out, bpe, scratch, &(reader){.word = word}, SIZE_MAX);
        merge_from(out, first, bpe, scratch);
    } else {
        for (size_t window = WINDOW; !merge_in_windows(out, bpe, scratch, word, window);
             window *= 4)
            out->count = first;
    }
}

/* ---- Words seen before ---- */

/* The word's slot in the direct-mapped cache, or NULL if it cannot be cached, which only costs
 * time. */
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

bool mr_bpe_scratch_release(mr_bpe_scratch *scratch)
{
    bool failed = scratch->spelling.failed || scratch->symbols.failed;
    mr_free(scratch->symbols.ids);
    mr_buffer_release(&scratch->spelling);
    mr_free(scratch->links);
    mr_free(scratch->heap);
    mr_free(scratch->memos);
    return !failed;
}
