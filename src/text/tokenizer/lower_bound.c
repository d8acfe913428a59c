/* For each pair of adjacent characters we record the longest token that contains it. No token that
 * covers the pair can be longer. Splitting the text greedily into the longest runs that obey these
 * limits gives the fewest possible runs, which is a lower bound on the token count. The text is
 * normalised in chunks, so this needs little memory and stops as soon as the count is too high. */
#include "text/tokenizer/lower_bound.h"

#include "base/utf8.h"

enum {
    CHUNK_BYTES = 256 << 10,
    /* How much chunking can add to a chunk's count. At each end a few characters fail to compose,
     * and a run of combining marks is sorted into its 56 classes separately from the rest of the
     * run. */
    CHUNK_SLACK = 160,
    BYTES_PER_TOKEN = 4, /* of prose; a text shorter than this times the limit is just encoded */
    PAIR_BITS = 16,
    NO_CODE = -1,
};

typedef struct bound {
    const mr_tokenizer *tokenizer;
    mr_marked_text normalized[2];
    mr_match_scratch matching;
    mr_word_splitter splitter;
    /* Token lengths in characters: the longest of all; the longest that contains an unknown
     * character, a byte-fallback token or the unknown token; and the longest that contains a pair
     * with this hash. */
    uint32_t longest, longest_substitute, longest_by_pair[1 << PAIR_BITS];
    bool substitutes; /* an unknown character is neither dropped nor fused with others */
} bound;

static size_t hash_pair(uint32_t first, uint32_t second)
{
    return (first * 0x85EBCA6BU + second) * 0x9E3779B1U >> (32 - PAIR_BITS);
}

/* Takes a character from a text that is not empty. Gives NO_CODE if it has no token. */
static int32_t take_code(const mr_bpe *bpe, mr_slice *text)
{
    int32_t code;
    size_t width = mr_utf8_read(&code, text->data, text->length);
    bool known = mr_bpe_character(bpe, code, mr_slice_part(*text, 0, width)) >= 0;
    *text = mr_slice_part(*text, width, text->length);
    return known ? code : NO_CODE;
}

static bool holds(mr_slice text, mr_slice part)
{
    return part.length && memmem(text.data, text.length, part.data, part.length);
}

static void raise_to(uint32_t *longest, uint32_t length)
{
    *longest = MR_MAX(*longest, length);
}

static void note_token(bound *b, mr_slice spelling)
{
    const mr_bpe *bpe = &b->tokenizer->bpe;
    uint32_t length = mr_utf8_count(spelling.data, spelling.length);
    raise_to(&b->longest, length);
    if (holds(spelling, mr_slice_of("<0x")) || holds(spelling, bpe->unknown))
        raise_to(&b->longest_substitute, length);
    for (int32_t previous = NO_CODE, code; spelling.length; previous = code) {
        code = take_code(bpe, &spelling);
        if (code == NO_CODE)
            raise_to(&b->longest_substitute, length);
        else if (previous != NO_CODE)
            raise_to(&b->longest_by_pair[hash_pair(previous, code)], length);
    }
}

/* Builds the tables. Returns false if the bound would be unsound, because the tokenizer can drop
 * text or rewrite it non-locally. */
static bool prepare(bound *b)
{
    const mr_tokenizer *t = b->tokenizer;
    const mr_bpe *bpe = &t->bpe;
    if (!mr_normalizer_is_local(&t->normalizer) || mr_pre_tokenizer_removes(&t->pre) ||
        bpe->prefix.length || bpe->suffix.length)
        return false;
    for (size_t i = 0; i < t->added.count; i++) {
        const mr_added_token *token = &t->added.tokens[i];
        if (!token->normalized) continue;
        if (token->lstrip || token->rstrip) return false;
        mr_slice spelling = mr_pre_tokenize_unsplit(&b->splitter, token->spelling);
        if (!spelling.length && token->spelling.length) return false; /* out of memory or steps */
        note_token(b, spelling);
    }
    for (size_t i = 0; i < bpe->vocab.count; i++)
        note_token(b, mr_vocab_spelling(&bpe->vocab, &bpe->vocab.entries[i]));
    b->substitutes = true;
    for (size_t i = 0; i < MR_COUNT(bpe->byte_ids); i++) b->substitutes &= bpe->byte_ids[i] >= 0;
    b->substitutes |= bpe->unknown.length && !bpe->fuse_unknown;
    return true;
}

static size_t count_runs(const bound *b, mr_slice text)
{
    size_t n_runs = 0;
    uint32_t length = 0, limit = 0; /* of the current run */
    for (int32_t previous = NO_CODE, code; text.length; previous = code) {
        code = take_code(&b->tokenizer->bpe, &text);
        if (code == NO_CODE && !b->substitutes) continue;
        uint32_t own_limit = code == NO_CODE ? b->longest_substitute : b->longest;
        limit = MR_MIN(limit, own_limit);
        if (code != NO_CODE && previous != NO_CODE)
            limit = MR_MIN(limit, b->longest_by_pair[hash_pair(previous, code)]);
        if (++length <= limit) continue;
        n_runs++;
        length = 1;
        limit = own_limit;
    }
    return n_runs;
}

/* A lower bound on the tokens of a segment between added tokens. It may stop once past `enough`. */
static size_t count_segment(bound *b, mr_slice text, size_t enough)
{
    size_t count = 0, slack = text.length > CHUNK_BYTES ? CHUNK_SLACK : 0;
    while (text.length && count <= enough) {
        mr_text_piece chunk = {.text = {text.data, MR_MIN(text.length, CHUNK_BYTES)}};
        chunk.text.length -= mr_utf8_unfinished(chunk.text.data, chunk.text.length);
        text = mr_slice_part(text, chunk.text.length, text.length);
        chunk = mr_normalize(&b->tokenizer->normalizer, b->normalized, &b->matching, chunk,
                             &(mr_text_marks){0});
        size_t n_runs = count_runs(b, mr_pre_tokenize_unsplit(&b->splitter, chunk.text));
        count += MR_MAX(n_runs, slack) - slack;
    }
    return count;
}

/* A failure in here loses text, which only lowers the bound. */
bool mr_lower_bound_exceeds(const mr_tokenizer *tokenizer, mr_added_search search,
                            size_t max_tokens)
{
    size_t length = search.text.length, count = 0;
    if (length <= CHUNK_BYTES || length / BYTES_PER_TOKEN <= max_tokens) return false;
    bound *b = mr_alloc(1, sizeof *b);
    if (!b) return false;
    b->tokenizer = tokenizer;
    b->matching.job_bytes = length;
    b->splitter = (mr_word_splitter){.pre = &tokenizer->pre, .scratch = &b->matching};

    for (bool usable = prepare(b);
         usable && count <= max_tokens && mr_added_search_next(&search);) {
        mr_slice segment = mr_slice_part(search.text, search.start, search.end);
        count += count_segment(b, segment, max_tokens - count) + (search.id >= 0);
    }
    mr_normalized_release(b->normalized);
    mr_word_splitter_release(&b->splitter);
    mr_match_scratch_finish(&b->matching, NULL);
    mr_free(b);
    return count > max_tokens;
}
