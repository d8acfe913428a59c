/* Encodes text to ids. The stages record a failure and carry on, so it is checked once, at the
 * end. */
#include "text/tokenizer/pipeline.h"

#include "base/error.h"
#include "base/utf8.h"
#include "text/tokenizer/lower_bound.h"

typedef struct encoding {
    const mr_tokenizer *tokenizer;
    mr_id_list out;
    mr_id_set control;     /* empty if the text has no marks */
    bool normalizes_marks; /* some control token is searched for in normalised text */
    mr_marked_text normalized[2];
    mr_word_splitter splitter;
    mr_match_scratch matching;
    mr_bpe_scratch merging;
} encoding;

static bool is_within_budget(const encoding *e)
{
    return e->out.count <= e->merging.max_ids;
}

static bool encode_word(void *context, mr_slice word)
{
    encoding *e = context;
    mr_bpe_encode(&e->out, &e->tokenizer->bpe, &e->merging, word);
    return is_within_budget(e);
}

static mr_added_search start_search(const encoding *e, const mr_added_trie *trie, mr_slice text,
                                    mr_text_marks marks)
{
    return (mr_added_search){.trie = trie, .text = text, .marks = marks, .control = e->control};
}

static void encode_segment(encoding *e, mr_text_piece piece, mr_text_marks marks)
{
    const mr_tokenizer *t = e->tokenizer;
    if (!e->normalizes_marks) marks.count = 0;
    piece = mr_normalize(&t->normalizer, e->normalized, &e->matching, piece, &marks);
    mr_added_search search = start_search(e, &t->added.normalized, piece.text, marks);
    while (is_within_budget(e) && mr_added_search_next(&search)) {
        mr_pre_tokenize(&e->splitter, mr_text_piece_part(piece, search.start, search.end));
        if (search.id >= 0) mr_id_list_push(&e->out, search.id);
    }
}

static void encode_text(encoding *e, mr_added_search search)
{
    mr_text_piece whole = {search.text, .is_first = true};
    while (is_within_budget(e) && mr_added_search_next(&search)) {
        encode_segment(e, mr_text_piece_part(whole, search.start, search.end), search.marks);
        if (search.id >= 0) mr_id_list_push(&e->out, search.id);
    }
}

static mr_status gather_control(encoding *e, const mr_encode_options *options, mr_error *err)
{
    const mr_added_tokens *added = &e->tokenizer->added;
    e->control.bits = mr_alloc(mr_tokenizer_size(e->tokenizer) / 8 + 1, 1);
    if (!e->control.bits) return mr_fail_memory(err);
    for (size_t i = 0; i < options->n_control; i++)
        if (mr_tokenizer_is_added(e->tokenizer, options->control[i]))
            mr_id_set_add(e->control, options->control[i]);
    /* The unknown token is special too, but is harmless unless it doubles as BOS, EOS or a turn
     * delimiter. */
    int32_t unknown = e->tokenizer->bpe.unknown_id;
    e->merging.bans_unknown = e->tokenizer->config.unknown_is_boundary ||
                              (unknown >= 0 && mr_id_set_has(e->control, unknown));
    for (size_t i = 0; i < added->count; i++) {
        const mr_added_token *token = &added->tokens[i];
        if (token->special) mr_id_set_add(e->control, token->id);
        e->normalizes_marks |= token->normalized && mr_id_set_has(e->control, token->id);
    }
    e->merging.banned = e->control;
    return MR_OK;
}

/* Releases all but the ids. */
static mr_status finish(encoding *e, mr_error *err)
{
    /* An empty text gives an array too. */
    bool failed = !mr_reserve(&e->out.ids, &e->out.capacity, 1) || e->out.failed;
    failed |= !mr_normalized_release(e->normalized);
    failed |= !mr_word_splitter_release(&e->splitter);
    failed |= !mr_bpe_scratch_release(&e->merging);
    mr_free(e->control.bits);
    MR_TRY(mr_match_scratch_finish(&e->matching, err));
    if (failed) return mr_fail_memory(err);
    if (e->merging.lacks_unknown)
        return mr_fail(
            err, MR_ERR_FORMAT,
            "the text needs the tokenizer's unk_token \"%s\", which its vocabulary lacks",
            e->tokenizer->bpe.unknown.data);
    if (e->merging.needs_banned)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "the text has a character that the tokenizer can write only as its control "
                       "token %d",
                       e->merging.needed_id);
    return MR_OK;
}

mr_status mr_tokenizer_encode_with(int32_t **ids, size_t *n_ids, const mr_tokenizer *tokenizer,
                                   const char *text, size_t length,
                                   const mr_encode_options *options, mr_error *err)
{
    *ids = NULL;
    *n_ids = 0;
    size_t valid = mr_utf8_valid_length(text, length);
    if (valid < length)
        return mr_fail(err, MR_ERR_ARGUMENT, "the text is not UTF-8: byte 0x%02X at offset %zu",
                       (uint8_t)text[valid], valid);

    size_t max_tokens = options->max_tokens ? options->max_tokens : SIZE_MAX;
    encoding e = {
        .tokenizer = tokenizer, .matching.job_bytes = length, .merging.max_ids = max_tokens};
    e.splitter = (mr_word_splitter){
        .pre = &tokenizer->pre, .scratch = &e.matching, .on_word = encode_word, .context = &e};
    if (options->n_marks) MR_TRY(gather_control(&e, options, err));
    mr_added_search search = start_search(&e, &tokenizer->added.raw, (mr_slice){text, length},
                                          (mr_text_marks){text, options->marks, options->n_marks});

    bool may_fit = !mr_lower_bound_exceeds(tokenizer, search, max_tokens);
    const mr_post_processor *post = &tokenizer->post;
    if (options->add_special) mr_id_list_append(&e.out, post->before.ids, post->before.count);
    if (may_fit) encode_text(&e, search);
    if (options->add_special) mr_id_list_append(&e.out, post->after.ids, post->after.count);

    mr_status status = finish(&e, err);
    if (status == MR_OK && !(may_fit && is_within_budget(&e)))
        status = mr_fail(err, MR_ERR_TOO_LONG, "the text has more than %zu tokens", max_tokens);
    if (status != MR_OK) {
        mr_free(e.out.ids);
        return status;
    }
    *ids = e.out.ids;
    *n_ids = e.out.count;
    return MR_OK;
}
