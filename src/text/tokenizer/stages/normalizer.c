#include "text/tokenizer/stages/normalizer.h"

#include "base/error.h"
#include "base/utf8.h"
#include "text/tokenizer/unicode.h"

static size_t count_characters(mr_slice text)
{
    return mr_utf8_count(text.data, text.length);
}

static mr_status read_step(void *stage, const json_t *json, mr_error *err)
{
    mr_normalizer *normalizer = stage;
    mr_normalizer_step *step = &normalizer->steps[normalizer->n_steps++];
    step->is_local = true;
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
        step->is_local =
            count_characters(mr_stage_text(json_object_get(json, "pattern"), "String")) == 1;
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

bool mr_normalizer_is_local(const mr_normalizer *normalizer)
{
    for (int i = 0; i < normalizer->n_steps; i++)
        if (!normalizer->steps[i].is_local || count_characters(normalizer->steps[i].content) > 1)
            return false;
    return true;
}

static mr_text_piece strip(const mr_normalizer_step *step, mr_text_piece piece)
{
    if (step->right) piece.text.length -= mr_unicode_trailing_space(piece.text);
    size_t start = step->left ? mr_unicode_leading_space(piece.text) : 0;
    return mr_text_piece_part(piece, start, piece.text.length);
}

/* Whether a Replace step makes the piece lose `is_first`. In Hugging Face's offsets, a replacement
 * takes the position of the last character that it replaces. */
static bool replaces_start(const mr_normalizer_step *step, mr_match_scratch *scratch, mr_slice text)
{
    mr_segments first = {.regex = &step->regex, .scratch = scratch, .text = text};
    if (!mr_segments_next(&first) || !first.is_match || !first.end) return false;
    int32_t code;
    return !step->content.length || first.end > mr_utf8_read(&code, text.data, text.length);
}

/* Marks what has been appended from `start` on. */
static void mark_from(mr_marked_text *out, size_t start)
{
    if (start == out->text.length) return;
    if (out->n_marks && out->marks[out->n_marks - 1].end == start)
        out->marks[out->n_marks - 1].end = out->text.length;
    else if (mr_reserve(&out->marks, &out->capacity, out->n_marks + 1))
        out->marks[out->n_marks++] = (mr_byte_range){start, out->text.length};
    else
        out->text.failed = true;
}

static void convert_run(mr_buffer *out, const mr_normalizer_step *step, mr_slice text)
{
    if (step->kind == MR_NORM_FORM)
        mr_unicode_normalize(out, text, step->compose, step->compatible);
    else if (step->kind == MR_NORM_LOWERCASE)
        mr_unicode_lowercase(out, text);
    else
        mr_slice_append(out, text);
}

/* Appends the characters that a step keeps, in their new form and with their marks. */
static void convert(mr_marked_text *out, const mr_normalizer_step *step, mr_slice text,
                    mr_text_marks marks)
{
    while (text.length) {
        mr_slice marked = mr_text_marks_find(marks, text);
        size_t n_unmarked = marked.data - text.data;
        convert_run(&out->text, step, mr_slice_part(text, 0, n_unmarked));
        size_t start = out->text.length;
        convert_run(&out->text, step, marked);
        mark_from(out, start);
        text = mr_slice_part(text, n_unmarked + marked.length, text.length);
    }
}

static void replace(mr_marked_text *out, const mr_normalizer_step *step, mr_match_scratch *scratch,
                    mr_slice text, mr_text_marks marks)
{
    mr_segments s = {.regex = &step->regex, .scratch = scratch, .text = text};
    while (mr_segments_next(&s)) {
        mr_slice segment = mr_slice_part(text, s.start, s.end);
        size_t start = out->text.length;
        if (s.is_match) {
            mr_slice_append(&out->text, step->content);
            if (mr_text_marks_find(marks, segment).length) mark_from(out, start);
        } else {
            convert(out, step, segment, marks);
        }
    }
}

static mr_text_piece apply(mr_marked_text *out, const mr_normalizer_step *step,
                           mr_match_scratch *scratch, mr_text_piece piece, mr_text_marks marks)
{
    mr_buffer_truncate(&out->text, 0);
    out->n_marks = 0;
    if (!mr_match_charge(scratch, piece.text, step->content))
        return (mr_text_piece){.text = {"", 0}};
    if (step->kind == MR_NORM_REPLACE) {
        piece.is_first = piece.is_first && !replaces_start(step, scratch, piece.text);
        replace(out, step, scratch, piece.text, marks);
    } else {
        if (step->kind == MR_NORM_PREPEND) mr_slice_append(&out->text, step->content);
        if (step->kind == MR_NORM_STRIP) piece = strip(step, piece);
        convert(out, step, piece.text, marks);
    }
    return (mr_text_piece){mr_slice_buffer(&out->text), piece.is_first};
}

mr_text_piece mr_normalize(const mr_normalizer *normalizer, mr_marked_text buffers[2],
                           mr_match_scratch *scratch, mr_text_piece piece, mr_text_marks *marks)
{
    for (int i = 0; i < normalizer->n_steps && piece.text.length; i++) {
        mr_marked_text *out = &buffers[i % 2];
        piece = apply(out, &normalizer->steps[i], scratch, piece, *marks);
        *marks = (mr_text_marks){piece.text.data, out->marks, out->n_marks};
    }
    return piece;
}

bool mr_normalized_release(mr_marked_text buffers[2])
{
    bool failed = buffers[0].text.failed || buffers[1].text.failed;
    mr_marked_text_release(&buffers[0]);
    mr_marked_text_release(&buffers[1]);
    return !failed;
}
