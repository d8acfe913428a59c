#include "text/tokenizer/normalizer.h"

#include "base/error.h"
#include "base/utf8.h"
#include "text/tokenizer/unicode.h"

static mr_status read_step(void *stage, const json_t *json, mr_error *err)
{
    mr_normalizer *normalizer = stage;
    mr_normalizer_step *step = &normalizer->steps[normalizer->n_steps++];
    step->compatible = mr_stage_is(json, "NFKC") || mr_stage_is(json, "NFKD");
    step->compose = mr_stage_is(json, "NFKC") || mr_stage_is(json, "NFC");
    if (step->compatible || step->compose || mr_stage_is(json, "NFD")) {
        step->kind = MR_NORM_FORM;
    } else if (mr_stage_is(json, "Lowercase")) {
        step->kind = MR_NORM_LOWERCASE;
    } else if (mr_stage_is(json, "Prepend")) {
        step->kind = MR_NORM_PREPEND;
        step->content = mr_stage_text(json, "prepend");
    } else if (mr_stage_is(json, "Strip")) {
        step->kind = MR_NORM_STRIP;
        step->left = mr_stage_flag(json, "strip_left", true);
        step->right = mr_stage_flag(json, "strip_right", true);
    } else if (mr_stage_is(json, "Replace")) {
        step->kind = MR_NORM_REPLACE;
        step->content = mr_stage_text(json, "content");
        return mr_regex_from_step(&step->regex, json, err);
    } else if (mr_stage_is(json, "StripAccents")) {
        step->kind = MR_NORM_REPLACE;
        step->content = mr_slice_of("");
        return mr_regex_compile(&step->regex, mr_slice_of("\\p{M}"), err);
    } else {
        return mr_stage_refuse(err);
    }
    return MR_OK;
}

mr_status mr_normalizer_load(mr_normalizer *normalizer, const json_t *settings, mr_error *err)
{
    return mr_stage_read(normalizer, read_step, settings, "normalizers", err);
}

void mr_normalizer_release(mr_normalizer *normalizer)
{
    for (int i = 0; i < normalizer->n_steps; i++) mr_regex_release(&normalizer->steps[i].regex);
}

static mr_text_piece strip(const mr_normalizer_step *step, mr_text_piece piece)
{
    if (step->right) piece.text.length -= mr_unicode_trailing_space(piece.text);
    size_t start = step->left ? mr_unicode_leading_space(piece.text) : 0;
    return mr_text_piece_part(piece, start, piece.text.length);
}

/* A replacement takes the position of the last character that it replaces. */
static bool replaces_start(const mr_normalizer_step *step, mr_match_scratch *scratch, mr_slice text)
{
    mr_segments first = {.regex = &step->regex, .scratch = scratch, .text = text};
    if (!mr_segments_next(&first) || !first.is_match || !first.end) return false;
    int32_t code;
    return !step->content.length || first.end > mr_utf8_read(&code, text.data, text.length);
}

static mr_text_piece apply(mr_buffer *out, const mr_normalizer_step *step,
                           mr_match_scratch *scratch, mr_text_piece piece)
{
    mr_buffer_truncate(out, 0);
    if (!mr_match_afford(scratch, piece.text, step->content))
        return (mr_text_piece){.text = {"", 0}};
    switch (step->kind) {
    case MR_NORM_FORM:
        mr_unicode_normalize(out, piece.text, step->compose, step->compatible);
        break;
    case MR_NORM_LOWERCASE: mr_unicode_lowercase(out, piece.text); break;
    case MR_NORM_PREPEND:
        mr_slice_append(out, step->content);
        mr_slice_append(out, piece.text);
        break;
    case MR_NORM_REPLACE:
        piece.is_first = piece.is_first && !replaces_start(step, scratch, piece.text);
        mr_regex_replace(out, &step->regex, scratch, piece.text, step->content);
        break;
    case MR_NORM_STRIP:
        piece = strip(step, piece);
        mr_slice_append(out, piece.text);
        break;
    }
    return (mr_text_piece){mr_slice_buffer(out), piece.is_first};
}

mr_text_piece mr_normalize(const mr_normalizer *normalizer, mr_buffer buffers[2],
                           mr_match_scratch *scratch, mr_text_piece piece)
{
    for (int i = 0; i < normalizer->n_steps && piece.text.length; i++)
        piece = apply(&buffers[i % 2], &normalizer->steps[i], scratch, piece);
    return piece;
}
