/* Loads the "model" of tokenizer.json: the BPE vocabulary and merges. */
#include "text/tokenizer/bpe.h"

#include <stdio.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "text/tokenizer/stages/stage.h"

enum { QUOTED_BYTES = 100 }; /* of a token, in a message */

static mr_status read_vocab(mr_vocab *vocab, mr_buffer *spelling, mr_slice json, mr_error *err)
{
    if (!mr_scan_byte(&json, '{')) return mr_fail(err, MR_ERR_FORMAT, "\"vocab\" is not an object");
    for (size_t n = 0; !mr_scan_byte(&json, '}'); n++) {
        int32_t id;
        mr_buffer_truncate(spelling, 0);
        if ((n && !mr_scan_byte(&json, ',')) || !mr_scan_string(spelling, &json) ||
            !mr_scan_byte(&json, ':') || !mr_scan_number(&id, &json, MR_ID_LIMIT) ||
            mr_utf8_valid_length(spelling->data, spelling->length) < spelling->length)
            return mr_fail(err, MR_ERR_FORMAT,
                           "entry %zu of \"vocab\" should be a string and an id from 0 to %d",
                           n + 1, MR_ID_LIMIT - 1);
        if (spelling->failed || !mr_vocab_put(vocab, mr_slice_buffer(spelling), id))
            return mr_fail_memory(err);
    }
    return MR_OK;
}

/* Reads ["left", "right"] or the older "left right" into `pair`, with the right from `*middle`. */
static bool scan_pair(mr_buffer *pair, size_t *middle, mr_slice *json)
{
    mr_buffer_truncate(pair, 0);
    if (mr_scan_byte(json, '[')) {
        if (!mr_scan_string(pair, json)) return false;
        *middle = pair->length;
        return mr_scan_byte(json, ',') && mr_scan_string(pair, json) && mr_scan_byte(json, ']');
    }
    char *space =
        mr_scan_string(pair, json) && pair->data ? memchr(pair->data, ' ', pair->length) : NULL;
    if (!space) return false;
    *middle = space - pair->data;
    memmove(space, space + 1, --pair->length - *middle);
    return true;
}

static mr_status find_part(int32_t *id, const mr_bpe *bpe, mr_slice part, uint32_t rank,
                           mr_error *err)
{
    *id = mr_vocab_find(&bpe->vocab, part);
    if (*id >= 0) return MR_OK;
    return mr_fail(err, MR_ERR_FORMAT, "merge %u needs \"%.*s\", which is not in the vocabulary",
                   rank, (int)mr_utf8_valid_length(part.data, MR_MIN(part.length, QUOTED_BYTES)),
                   part.data);
}

mr_status mr_bpe_resolve_pair(mr_merge *merge, const mr_bpe *bpe, mr_buffer *pair, size_t middle,
                              mr_error *err)
{
    mr_slice both = mr_slice_buffer(pair), right = mr_slice_part(both, middle, both.length);
    MR_TRY(find_part(&merge->left, bpe, mr_slice_part(both, 0, middle), merge->rank, err));
    MR_TRY(find_part(&merge->right, bpe, right, merge->rank, err));
    size_t prefix = MR_MIN(bpe->prefix.length, right.length); /* the right part drops its prefix */
    if (prefix) memmove(pair->data + middle, right.data + prefix, right.length - prefix);
    return find_part(&merge->merged, bpe, mr_slice_part(both, 0, both.length - prefix), merge->rank,
                     err);
}

static mr_status list_merges(mr_merge **list, size_t *count, const mr_bpe *bpe, mr_buffer *pair,
                             mr_slice json, mr_error *err)
{
    if (!mr_scan_byte(&json, '[')) return mr_fail(err, MR_ERR_FORMAT, "\"merges\" is not a list");
    size_t capacity = 0, middle = 0;
    for (uint32_t rank = 1; !mr_scan_byte(&json, ']'); rank++) {
        bool is_pair = (rank == 1 || mr_scan_byte(&json, ',')) && scan_pair(pair, &middle, &json);
        if (pair->failed || !mr_reserve(list, &capacity, *count + 1)) return mr_fail_memory(err);
        if (!is_pair) return mr_fail(err, MR_ERR_FORMAT, "merge %u is not a pair of tokens", rank);
        /* The heading of a merges.txt, which some conversions kept. */
        if (rank == 1 && mr_slice_starts(mr_slice_buffer(pair), mr_slice_of("#version"))) continue;
        mr_merge merge = {.rank = rank};
        MR_TRY(mr_bpe_resolve_pair(&merge, bpe, pair, middle, err));
        (*list)[(*count)++] = merge;
    }
    return MR_OK;
}

static mr_status index_merges(mr_bpe *bpe, const mr_merge *list, size_t count, mr_error *err)
{
    for (bpe->n_slots = 1; bpe->n_slots < 2 * count;) bpe->n_slots *= 2;
    bpe->merges = mr_alloc(bpe->n_slots, sizeof *bpe->merges);
    if (!bpe->merges) return mr_fail_memory(err);
    for (size_t i = 0; i < count; i++) *mr_bpe_slot(bpe, list[i].left, list[i].right) = list[i];
    return MR_OK;
}

static void index_characters(mr_bpe *bpe, mr_buffer *spelling, bool byte_fallback)
{
    for (int32_t code = 0; code < MR_BPE_DIRECT_CODES; code++) {
        mr_buffer_truncate(spelling, 0);
        mr_utf8_append(spelling, code);
        bpe->character_ids[code] = mr_vocab_find(&bpe->vocab, mr_slice_buffer(spelling));
    }
    for (unsigned byte = 0; byte < MR_COUNT(bpe->byte_ids); byte++) {
        char name[sizeof "<0xFF>"];
        snprintf(name, sizeof name, "<0x%02X>", byte);
        bpe->byte_ids[byte] = byte_fallback ? mr_vocab_find(&bpe->vocab, mr_slice_of(name)) : -1;
    }
    bpe->unknown_id = mr_vocab_find(&bpe->vocab, bpe->unknown);
}

mr_status mr_bpe_index(mr_bpe *bpe, const json_t *model, const mr_merge *merges, size_t n_merges,
                       mr_error *err)
{
    MR_TRY(index_merges(bpe, merges, n_merges, err));
    mr_buffer spelling = {0};
    index_characters(bpe, &spelling, mr_stage_flag(model, "byte_fallback", false));
    bool failed = spelling.failed;
    mr_buffer_release(&spelling);
    return failed ? mr_fail_memory(err) : MR_OK;
}

static mr_status check_settings(const json_t *model, const mr_tokenizer_file *file, mr_error *err)
{
    mr_slice type = mr_stage_text(model, "type"); /* the oldest files have none */
    if (type.length && !mr_stage_is(model, "BPE"))
        return mr_fail(err, MR_ERR_UNSUPPORTED, "%s is not supported, only BPE", type.data);
    if (!file->vocab.length) return mr_fail(err, MR_ERR_FORMAT, "there is no \"vocab\"");
    if (!file->merges.length)
        return mr_fail(err, MR_ERR_UNSUPPORTED, "there are no \"merges\"; only BPE is supported");
    if (json_number_value(json_object_get(model, "dropout")) > 0)
        return mr_fail(err, MR_ERR_UNSUPPORTED, "dropout is not supported; set it to null");
    return MR_OK;
}

void mr_bpe_configure(mr_bpe *bpe, const json_t *model)
{
    bpe->prefix = mr_stage_text(model, "continuing_subword_prefix");
    bpe->suffix = mr_stage_text(model, "end_of_word_suffix");
    bpe->unknown = mr_stage_text(model, "unk_token");
    bpe->fuse_unknown = mr_stage_flag(model, "fuse_unk", false);
    bpe->ignore_merges = mr_stage_flag(model, "ignore_merges", false);
}

mr_status mr_bpe_load(mr_bpe *bpe, const mr_tokenizer_file *file, mr_error *err)
{
    const json_t *model = json_object_get(file->settings, "model");
    MR_TRY(check_settings(model, file, err));
    mr_bpe_configure(bpe, model);

    mr_buffer scratch = {0};
    mr_merge *list = NULL;
    size_t count = 0;
    mr_status status = read_vocab(&bpe->vocab, &scratch, file->vocab, err);
    if (status == MR_OK) status = list_merges(&list, &count, bpe, &scratch, file->merges, err);
    if (status == MR_OK) status = mr_bpe_index(bpe, model, list, count, err);
    if (scratch.failed) status = mr_fail_memory(err);
    mr_free(list);
    mr_buffer_release(&scratch);
    return status;
}

void mr_bpe_release(mr_bpe *bpe)
{
    mr_vocab_release(&bpe->vocab);
    mr_free(bpe->merges);
}
