#include "text/tokenizer/stages/pre_tokenizer.h"

#include "base/error.h"
#include "base/memory.h"
#include "text/tokenizer/unicode.h"

#define GPT2_WORDS                                                                                 \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define PUNCTUATION "[\\p{P}!-/:-@\\[-`{-~]" /* with every ASCII symbol */
#define WORDS_AND_SIGNS "[\\w\\x{200C}\\x{200D}]+|[^\\w\\x{200C}\\x{200D}\\s]+"

/* ---- Loading ---- */

static mr_pre_step *add(mr_pre_tokenizer *pre, mr_pre_step step)
{
    pre->steps[pre->n_steps] = step;
    return &pre->steps[pre->n_steps++];
}

static mr_regex *add_split(mr_pre_tokenizer *pre, mr_split_behavior behavior, bool invert)
{
    mr_pre_step step = {.kind = MR_PRE_SPLIT, .behavior = behavior, .invert = invert};
    return &add(pre, step)->regex;
}

static mr_status split_at(mr_pre_tokenizer *pre, const char *source, mr_split_behavior behavior,
                          mr_error *err)
{
    return mr_regex_compile(add_split(pre, behavior, false), mr_slice_of(source), err);
}

static mr_status read_byte_level(mr_pre_tokenizer *pre, const json_t *json, mr_error *err)
{
    if (mr_stage_flag(json, "add_prefix_space", true))
        add(pre, (mr_pre_step){.kind = MR_PRE_PREPEND, .replacement = mr_slice_of(" ")});
    if (mr_stage_flag(json, "use_regex", true))
        MR_TRY(split_at(pre, GPT2_WORDS, MR_SPLIT_ISOLATED, err));
    add(pre, (mr_pre_step){.kind = MR_PRE_BYTE_LEVEL});
    return MR_OK;
}

static mr_status read_metaspace(mr_pre_tokenizer *pre, const json_t *json, mr_error *err)
{
    mr_slice replacement;
    mr_prepend prepend;
    MR_TRY(mr_stage_metaspace(&replacement, &prepend, json, err));
    add(pre, (mr_pre_step){.kind = MR_PRE_REPLACE_SPACES, .replacement = replacement});
    if (prepend != MR_PREPEND_NEVER)
        add(pre, (mr_pre_step){.kind = MR_PRE_PREPEND, .replacement = replacement})->first_only =
            prepend == MR_PREPEND_FIRST;
    if (!mr_stage_flag(json, "split", true)) return MR_OK;
    return mr_regex_literal(add_split(pre, MR_SPLIT_MERGED_WITH_NEXT, false), replacement, err);
}

static mr_status read_step(void *stage, const json_t *json, mr_error *err)
{
    static const char *const BEHAVIORS[] = {"Isolated", "Removed", "MergedWithPrevious",
                                            "MergedWithNext", "Contiguous"};
    mr_pre_tokenizer *pre = stage;
    int behavior = MR_SPLIT_ISOLATED;
    MR_TRY(mr_stage_choice(&behavior, json, "behavior", BEHAVIORS, MR_COUNT(BEHAVIORS), err));

    if (mr_stage_is(json, "ByteLevel")) return read_byte_level(pre, json, err);
    if (mr_stage_is(json, "Metaspace")) return read_metaspace(pre, json, err);
    if (mr_stage_is(json, "Punctuation")) return split_at(pre, PUNCTUATION, behavior, err);
    if (mr_stage_is(json, "WhitespaceSplit")) return split_at(pre, "\\s+", MR_SPLIT_REMOVED, err);
    if (mr_stage_is(json, "Split")) {
        bool invert = mr_stage_flag(json, "invert", false);
        return mr_regex_from_step(add_split(pre, behavior, invert), json, err);
    }
    if (mr_stage_is(json, "Digits")) {
        bool singly = mr_stage_flag(json, "individual_digits", false);
        return split_at(pre, singly ? "\\p{N}" : "\\p{N}+", MR_SPLIT_ISOLATED, err);
    }
    if (mr_stage_is(json, "Whitespace"))
        return mr_regex_compile(add_split(pre, MR_SPLIT_REMOVED, true),
                                mr_slice_of(WORDS_AND_SIGNS), err);
    if (mr_stage_is(json, "BertPreTokenizer")) {
        MR_TRY(split_at(pre, "\\s+", MR_SPLIT_REMOVED, err));
        return split_at(pre, PUNCTUATION, MR_SPLIT_ISOLATED, err);
    }
    if (mr_stage_is(json, "CharDelimiterSplit")) {
        mr_slice delimiter;
        MR_TRY(mr_stage_require(&delimiter, json, "delimiter", err));
        return mr_regex_literal(add_split(pre, MR_SPLIT_REMOVED, false), delimiter, err);
    }
    return mr_stage_refuse(err);
}

mr_status mr_pre_tokenizer_load(mr_pre_tokenizer *pre, const json_t *settings, mr_error *err)
{
    return mr_stage_read(pre, read_step, settings, "pretokenizers", err);
}

void mr_pre_tokenizer_release(mr_pre_tokenizer *pre)
{
    for (int i = 0; i < pre->n_steps; i++) mr_regex_release(&pre->steps[i].regex);
}

bool mr_pre_tokenizer_removes(const mr_pre_tokenizer *pre)
{
    for (int i = 0; i < pre->n_steps; i++)
        if (pre->steps[i].behavior == MR_SPLIT_REMOVED) return true;
    return false;
}

/* ---- Splitting ----
 * Depth first: each piece goes through all later steps before the next piece is split off, so no
 * list of pieces is kept. */

static void run_from(mr_word_splitter *splitter, int index, mr_text_piece piece);

/* Whether a segment stays in one piece with the segment before it. */
static bool joins(mr_split_behavior behavior, bool after_match, bool is_match)
{
    switch (behavior) {
    case MR_SPLIT_MERGED_WITH_PREVIOUS: return is_match && !after_match;
    case MR_SPLIT_MERGED_WITH_NEXT: return after_match && !is_match;
    case MR_SPLIT_CONTIGUOUS: return is_match == after_match;
    default: return false;
    }
}

static void split(mr_word_splitter *splitter, int index, mr_text_piece piece)
{
    const mr_pre_step *step = &splitter->pre->steps[index];
    mr_segments s = {.regex = &step->regex, .scratch = splitter->scratch, .text = piece.text};
    size_t start = 0;
    bool after_match = false;
    while (!splitter->stopped && mr_segments_next(&s)) {
        bool is_match = s.is_match != step->invert;
        if (!joins(step->behavior, after_match, is_match)) {
            run_from(splitter, index + 1, mr_text_piece_part(piece, start, s.start));
            start = is_match && step->behavior == MR_SPLIT_REMOVED ? s.end : s.start;
        }
        after_match = is_match;
    }
    run_from(splitter, index + 1, mr_text_piece_part(piece, start, piece.text.length));
}

static mr_slice rewrite(mr_buffer *out, const mr_pre_step *step, mr_text_piece piece)
{
    mr_buffer_truncate(out, 0);
    if (step->kind == MR_PRE_BYTE_LEVEL) {
        mr_byte_level_encode(out, piece.text);
    } else if (step->kind == MR_PRE_REPLACE_SPACES) {
        mr_slice_append_replacing(out, piece.text, mr_slice_of(" "), step->replacement);
    } else {
        if (mr_slice_starts(piece.text, step->replacement) || (step->first_only && !piece.is_first))
            return piece.text;
        mr_slice_append(out, step->replacement);
        mr_slice_append(out, piece.text);
    }
    return mr_slice_buffer(out);
}

static void run_from(mr_word_splitter *splitter, int index, mr_text_piece piece)
{
    const mr_pre_tokenizer *pre = splitter->pre;
    if (!piece.text.length || splitter->stopped) return;
    for (; index < pre->n_steps && pre->steps[index].kind != MR_PRE_SPLIT; index++) {
        if (!mr_match_charge(splitter->scratch, piece.text, pre->steps[index].replacement)) return;
        piece.text = rewrite(&splitter->buffers[index], &pre->steps[index], piece);
    }
    if (index < pre->n_steps)
        split(splitter, index, piece);
    else
        splitter->stopped = !splitter->on_word(splitter->context, piece.text);
}

void mr_pre_tokenize(mr_word_splitter *splitter, mr_text_piece piece)
{
    run_from(splitter, 0, piece);
}

mr_slice mr_pre_tokenize_unsplit(mr_word_splitter *splitter, mr_slice text)
{
    for (int i = 0; i < splitter->pre->n_steps; i++) {
        const mr_pre_step *step = &splitter->pre->steps[i];
        if (step->kind == MR_PRE_SPLIT || step->kind == MR_PRE_PREPEND) continue;
        if (!mr_match_charge(splitter->scratch, text, step->replacement)) return mr_slice_of("");
        text = rewrite(&splitter->buffers[i], step, (mr_text_piece){.text = text});
        if (splitter->buffers[i].failed) return mr_slice_of("");
    }
    return text;
}

bool mr_word_splitter_release(mr_word_splitter *splitter)
{
    bool failed = false;
    for (int i = 0; i < splitter->pre->n_steps; i++) {
        failed |= splitter->buffers[i].failed;
        mr_buffer_release(&splitter->buffers[i]);
    }
    return !failed;
}
