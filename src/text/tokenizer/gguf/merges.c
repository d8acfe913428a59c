#include "text/tokenizer/gguf/merges.h"

#include <math.h>

#include "base/error.h"
#include "base/memory.h"

#define TOKENS MR_GGUF_TOKENIZER "tokens"
#define MERGES MR_GGUF_TOKENIZER "merges"
#define SCORES MR_GGUF_TOKENIZER "scores"

/* Finding a piece's merges takes the square of its length. Published pieces are below 100 bytes. */
enum { MAX_PIECE_BYTES = 256 };

typedef struct loader {
    mr_bpe *bpe;
    const mr_gguf_tokens *tokens;
    const mr_gguf *gguf;
    mr_merge *merges;
    size_t n_merges, capacity;
    mr_buffer pair;
} loader;

static mr_status read_vocab(const loader *l, mr_error *err)
{
    mr_vocab *vocab = &l->bpe->vocab;
    for (int32_t id = 0; id < l->tokens->count; id++) {
        const mr_gguf_token *token = &l->tokens->by_id[id];
        if (token->type == MR_GGUF_TOKEN_UNUSED) continue;
        size_t count = vocab->count;
        if (!mr_vocab_put(vocab, token->spelling, id)) return mr_fail_memory(err);
        if (vocab->count == count)
            return mr_gguf_fail(err, MR_ERR_FORMAT, l->gguf, TOKENS "[%d] repeats an earlier token",
                                id);
    }
    return MR_OK;
}

static mr_status push(loader *l, mr_merge merge, mr_error *err)
{
    if (!mr_reserve(&l->merges, &l->capacity, l->n_merges + 1)) return mr_fail_memory(err);
    l->merges[l->n_merges++] = merge;
    return MR_OK;
}

/* ---- Listed merges ---- */

static mr_status read_merge(loader *l, mr_gguf_string text, uint32_t rank, mr_error *err)
{
    const char *space = text.length > 1 ? memchr(text.data + 1, ' ', text.length - 1) : NULL;
    if (!space) return mr_fail(err, MR_ERR_FORMAT, "merge %u is not a pair of tokens", rank);
    size_t middle = space - text.data;
    mr_buffer_truncate(&l->pair, 0);
    mr_buffer_append(&l->pair, text.data, middle);
    mr_buffer_append(&l->pair, space + 1, text.length - middle - 1);
    if (l->pair.failed) return mr_fail_memory(err);
    mr_merge merge = {.rank = rank};
    MR_TRY(mr_bpe_resolve_pair(&merge, l->bpe, &l->pair, middle, err));
    return push(l, merge, err);
}

static mr_status read_merges(loader *l, mr_error *err)
{
    const mr_gguf_value *list = NULL;
    MR_TRY(mr_gguf_array(&list, l->gguf, MERGES, MR_GGUF_STRING, err));
    if (!list)
        return mr_gguf_fail(err, MR_ERR_FORMAT, l->gguf, "%s is missing; convert the model again",
                            MERGES);
    const uint8_t *cursor = list->data;
    mr_status status = MR_OK;
    for (size_t i = 0; i < list->count && status == MR_OK; i++)
        status = read_merge(l, mr_gguf_next_string(&cursor), i + 1, err);
    if (status != MR_OK) mr_error_prefix(err, "%s: " MERGES, mr_gguf_path(l->gguf));
    return status;
}

/* ---- SentencePiece ----
 * It joins the two neighbours that make the piece of the highest score, and the leftmost of equals.
 * That is BPE in which each way to cut a piece in two is a merge, ranked by the piece's score. */

/* Falls as the score rises, and is never 0. */
static uint32_t rank_of_score(float score)
{
    uint32_t bits;
    float magnitude = fabsf(score);
    memcpy(&bits, &magnitude, sizeof bits);
    return score > 0 ? (1U << 31) - bits : (1U << 31) + bits;
}

static bool is_run_of(mr_slice piece, char byte)
{
    return piece.length > 1 && piece.data[0] == byte && piece.data[1] == byte;
}

/* A file converted without the original's tokenizer.model has one score for all pieces. Their ids
 * are still in the order of their true scores, except for runs of whitespace: those merge last, or
 * in Gemma first and the longest before the others. */
static uint32_t rank_of_id(mr_slice piece, int32_t id, bool is_gemma)
{
    if (!mr_slice_starts(piece, mr_slice_of("▁▁")) && !is_run_of(piece, '\n') &&
        !is_run_of(piece, '\t'))
        return MAX_PIECE_BYTES + 1 + id;
    return is_gemma ? MAX_PIECE_BYTES + 1 - piece.length : UINT32_MAX;
}

static bool scores_differ(const mr_gguf_tokens *tokens, const mr_gguf_value *scores)
{
    for (int32_t id = 0, last = -1; id < tokens->count; id++) {
        if (tokens->by_id[id].type != MR_GGUF_TOKEN_NORMAL) continue;
        if (last >= 0 && mr_gguf_number_at(scores, id) != mr_gguf_number_at(scores, last))
            return true;
        last = id;
    }
    return false;
}

static mr_status push_cuts(loader *l, mr_slice piece, mr_merge merge, mr_error *err)
{
    const mr_vocab *vocab = &l->bpe->vocab;
    for (size_t cut = 1; cut < piece.length; cut++) {
        if (((uint8_t)piece.data[cut] & 0xC0) == 0x80) continue; /* inside a character */
        merge.right = mr_vocab_find(vocab, mr_slice_part(piece, cut, piece.length));
        merge.left = merge.right < 0 ? -1 : mr_vocab_find(vocab, mr_slice_part(piece, 0, cut));
        if (merge.left >= 0) MR_TRY(push(l, merge, err));
    }
    return MR_OK;
}

static mr_status read_scores(loader *l, mr_error *err)
{
    const mr_gguf_value *scores;
    MR_TRY(mr_gguf_token_array(&scores, l->tokens, l->gguf, SCORES, MR_GGUF_REAL, err));
    if (!scores)
        return mr_gguf_fail(err, MR_ERR_FORMAT, l->gguf, "%s is missing; convert the model again",
                            SCORES);
    mr_slice architecture;
    MR_TRY(mr_gguf_slice(&architecture, l->gguf, "general.architecture", err));
    bool is_gemma = mr_slice_starts(architecture, mr_slice_of("gemma"));
    bool by_score = scores_differ(l->tokens, scores);
    for (int32_t id = 0; id < l->tokens->count; id++) {
        mr_gguf_token_type type = l->tokens->by_id[id].type;
        mr_slice piece = l->tokens->by_id[id].spelling;
        bool fits = piece.length <= MAX_PIECE_BYTES;
        if (type != MR_GGUF_TOKEN_NORMAL && !(type == MR_GGUF_TOKEN_USER_DEFINED && fits)) continue;
        if (!fits)
            return mr_gguf_fail(err, MR_ERR_UNSUPPORTED, l->gguf,
                                TOKENS "[%d] is longer than the limit of %d bytes", id,
                                MAX_PIECE_BYTES);
        float score = (float)mr_gguf_number_at(scores, id);
        if (isnan(score))
            return mr_gguf_fail(err, MR_ERR_FORMAT, l->gguf, SCORES "[%d] is not a number", id);
        uint32_t rank = by_score ? rank_of_score(score) : rank_of_id(piece, id, is_gemma);
        MR_TRY(push_cuts(l, piece, (mr_merge){.merged = id, .rank = rank}, err));
    }
    return MR_OK;
}

mr_status mr_bpe_load_gguf(mr_bpe *bpe, const json_t *model, const mr_gguf_tokens *tokens,
                           const mr_gguf *gguf, mr_error *err)
{
    loader l = {.bpe = bpe, .tokens = tokens, .gguf = gguf};
    mr_bpe_configure(bpe, model);
    mr_status status = read_vocab(&l, err);
    if (status == MR_OK)
        status = mr_slice_is(tokens->model, "llama") ? read_scores(&l, err) : read_merges(&l, err);
    if (status == MR_OK) status = mr_bpe_index(bpe, model, l.merges, l.n_merges, err);
    mr_free(l.merges);
    mr_buffer_release(&l.pair);
    return status;
}
