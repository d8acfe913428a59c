#include "text/tokenizer/added.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/tokenizer/unicode.h"

enum { MAX_TOKEN_BYTES = 1024 }; /* a search may read this far from each byte of a text */

typedef struct mr_added_node {
    const mr_added_token *token; /* that ends here */
    uint32_t child, sibling;
    char byte;
} node;

static bool insert(mr_added_trie *trie, const mr_added_token *token)
{
    mr_slice spelling = token->spelling;
    if (!spelling.length) return true; /* normalised to nothing, so never found */
    if (!mr_reserve(&trie->nodes, &trie->capacity, trie->count + 1 + spelling.length)) return false;
    uint32_t *link = &trie->roots[(uint8_t)spelling.data[0]];
    node *last = NULL;
    for (size_t i = 0; i < spelling.length; i++, link = &last->child) {
        while (*link && trie->nodes[*link].byte != spelling.data[i])
            link = &trie->nodes[*link].sibling;
        if (!*link) {
            *link = ++trie->count;
            trie->nodes[*link] = (node){.byte = spelling.data[i]};
        }
        last = &trie->nodes[*link];
    }
    if (!last->token || last->token->id == token->id) last->token = token;
    return true;
}

static mr_status normalize_spelling(mr_added_token *token, mr_arena *arena,
                                    const mr_normalizer *normalizer, mr_error *err)
{
    mr_marked_text buffers[2] = {0};
    mr_match_scratch scratch = {.job_bytes = token->spelling.length};
    mr_text_piece content = {.text = token->spelling};
    mr_slice normal =
        mr_normalize(normalizer, buffers, &scratch, content, &(mr_text_marks){0}).text;
    if (mr_slice_ends(normal, content.text))
        token->n_prepended = normal.length - content.text.length;
    token->spelling = (mr_slice){mr_arena_copy(arena, normal.data, normal.length), normal.length};
    bool failed = !mr_normalized_release(buffers) || !token->spelling.data;
    MR_TRY(mr_match_scratch_finish(&scratch, err));
    return failed ? mr_fail_memory(err) : MR_OK;
}

/* Hugging Face tokenizers ignores the ids stated in the file. A token that is not yet known takes
 * the next id after the vocabulary and the earlier added tokens. */
static int32_t choose_id(const mr_added_tokens *added, const mr_vocab *vocab, mr_slice content)
{
    int32_t id = mr_vocab_find(&added->by_content, content);
    if (id < 0) id = mr_vocab_find(vocab, content);
    return id >= 0 ? id : MR_MAX(added->by_content.end_id, (int32_t)vocab->count);
}

mr_status mr_added_tokens_load(mr_added_tokens *added, const json_t *list, const mr_vocab *vocab,
                               const mr_normalizer *normalizer, bool split_special, mr_error *err)
{
    if (list && !json_is_array(list)) return mr_fail(err, MR_ERR_FORMAT, "it is not a list");
    added->tokens = mr_arena_alloc(&added->arena, json_array_size(list), sizeof *added->tokens);
    if (!added->tokens) return mr_fail_memory(err);

    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *json = json_array_get(list, i);
        if (!json_is_string(json_object_get(json, "content")))
            return mr_fail(err, MR_ERR_FORMAT, "token %zu has no \"content\"", i + 1);
        mr_slice content = mr_stage_text(json, "content");
        if (!content.length) continue;
        bool special = mr_stage_flag(json, "special", false);
        mr_added_token *token = &added->tokens[added->count++];
        *token = (mr_added_token){
            .id = choose_id(added, vocab, content),
            .spelling = content,
            .special = special,
            .normalized = mr_stage_flag(json, "normalized", !special),
            .stays_text = special && split_special,
            .single_word = mr_stage_flag(json, "single_word", false),
            .lstrip = mr_stage_flag(json, "lstrip", false),
            .rstrip = mr_stage_flag(json, "rstrip", false),
        };
        if (token->normalized) MR_TRY(normalize_spelling(token, &added->arena, normalizer, err));
        if (token->spelling.length > MAX_TOKEN_BYTES)
            return mr_fail(err, MR_ERR_UNSUPPORTED,
                           "token %zu is longer than the limit of %d bytes", i + 1,
                           MAX_TOKEN_BYTES);
        if (!mr_vocab_put(&added->by_content, content, token->id) ||
            !insert(token->normalized ? &added->normalized : &added->raw, token))
            return mr_fail_memory(err);
    }
    return MR_OK;
}

void mr_added_tokens_release(mr_added_tokens *added)
{
    mr_vocab_release(&added->by_content);
    mr_free(added->raw.nodes);
    mr_free(added->normalized.nodes);
    mr_arena_release(&added->arena);
}

static bool is_banned(const mr_added_search *s, const mr_added_token *token, size_t start)
{
    mr_slice own =
        mr_slice_part(s->text, start + token->n_prepended, start + token->spelling.length);
    return mr_id_set_has(s->control, token->id) && mr_text_marks_find(s->marks, own).length;
}

static const mr_added_token *longest_at(const mr_added_search *s, size_t start)
{
    const mr_added_trie *trie = s->trie;
    mr_slice text = s->text;
    size_t at = start;
    const mr_added_token *longest = NULL;
    for (uint32_t index = trie->roots[(uint8_t)text.data[at]]; index && at < text.length;) {
        const node *here = &trie->nodes[index];
        if (here->byte != text.data[at]) {
            index = here->sibling;
            continue;
        }
        if (here->token && !is_banned(s, here->token, start)) longest = here->token;
        index = here->child;
        at++;
    }
    return longest;
}

bool mr_added_search_next(mr_added_search *s)
{
    if (s->id < 0) return false;
    s->start = s->taken;
    for (size_t at = s->searched; at < s->text.length;) {
        const mr_added_token *token = longest_at(s, at);
        mr_slice before = mr_slice_part(s->text, 0, at);
        at += token ? token->spelling.length : 1;
        if (!token || token->stays_text) continue;
        mr_slice after = mr_slice_part(s->text, at, s->text.length);
        if (token->single_word &&
            (mr_unicode_ends_in_word(before) || mr_unicode_starts_in_word(after)))
            continue;

        /* This token may lie in whitespace that the previous one absorbed. */
        s->end = MR_MAX(s->start, before.length);
        if (token->lstrip)
            s->end -= mr_unicode_trailing_space(mr_slice_part(s->text, s->start, s->end));
        s->id = token->id;
        s->searched = at;
        s->taken = token->rstrip ? MR_MAX(at, s->taken) : at;
        if (token->rstrip)
            s->taken += mr_unicode_leading_space(mr_slice_part(s->text, s->taken, s->text.length));
        return true;
    }
    s->end = s->text.length;
    s->id = -1;
    return true;
}
