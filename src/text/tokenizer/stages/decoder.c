#include "text/tokenizer/stages/decoder.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/numbers.h"
#include "text/tokenizer/unicode.h"

typedef struct step {
    enum { BYTE_LEVEL, BYTE_FALLBACK, REPLACE, METASPACE, WORD_SUFFIX, SPACE_BETWEEN } kind;
    mr_regex regex; /* REPLACE */
    mr_slice text;  /* REPLACE's content, or the text that becomes a space */
    bool prepends;  /* METASPACE */
} step;

typedef struct builder {
    mr_token_decoder *decoder;
    step steps[MR_MAX_STAGE_STEPS];
    int n_steps;
    bool fused;           /* later steps would see the whole text, not tokens */
    bool opening_differs; /* some step treats the first token apart */
    mr_buffer buffers[2];
    mr_match_scratch scratch;
} builder;

/* ---- Settings ---- */

static mr_status read_strip(builder *b, const json_t *json, mr_error *err)
{
    mr_slice content = mr_stage_text(json, "content");
    json_int_t start = json_integer_value(json_object_get(json, "start"));
    if (!b->fused || b->decoder->n_strip || content.length != 1 || start < 0 ||
        json_integer_value(json_object_get(json, "stop")))
        return mr_fail(err, MR_ERR_UNSUPPORTED,
                       "only stripping an ASCII character from the start of fused text is "
                       "supported");
    b->decoder->strip = content.data[0];
    b->decoder->n_strip = start;
    return MR_OK;
}

static mr_status read_step(void *stage, const json_t *json, mr_error *err)
{
    builder *b = stage;
    if (mr_stage_is(json, "Strip")) return read_strip(b, json, err);
    if (mr_stage_is(json, "Fuse")) {
        b->fused = true;
        return MR_OK;
    }
    if (b->fused)
        return mr_fail(err, MR_ERR_UNSUPPORTED, "this type is not supported on fused tokens");

    step *next = &b->steps[b->n_steps++];
    if (mr_stage_is(json, "ByteLevel")) {
        next->kind = BYTE_LEVEL;
        b->fused = true;
    } else if (mr_stage_is(json, "ByteFallback")) {
        next->kind = BYTE_FALLBACK;
        b->decoder->byte_fallback = true;
    } else if (mr_stage_is(json, "Replace")) {
        *next = (step){.kind = REPLACE, .text = mr_stage_text(json, "content")};
        return mr_regex_from_step(&next->regex, json, err);
    } else if (mr_stage_is(json, "Metaspace")) {
        mr_prepend prepend;
        next->kind = METASPACE;
        MR_TRY(mr_stage_metaspace(&next->text, &prepend, json, err));
        next->prepends = prepend != MR_PREPEND_NEVER;
        b->opening_differs = true;
    } else if (mr_stage_is(json, "BPEDecoder")) {
        next->kind = WORD_SUFFIX;
        return mr_stage_require(&next->text, json, "suffix", err);
    } else {
        return mr_stage_refuse(err);
    }
    return MR_OK;
}

/* ---- One token ---- */

/* The byte that <0xNN> stands for, or -1. */
static int fallback_byte(mr_slice token)
{
    const char *t = token.data;
    bool is_byte = token.length == 6 && mr_slice_starts(token, mr_slice_of("<0x")) &&
                   isxdigit((uint8_t)t[3]) && isxdigit((uint8_t)t[4]) && t[5] == '>';
    return is_byte ? (int)strtol(t + 3, NULL, 16) : -1;
}

static mr_slice decode(builder *b, mr_token_text *token, mr_slice text, bool opening)
{
    for (int i = 0; i < b->n_steps; i++) {
        const step *s = &b->steps[i];
        mr_buffer *out = &b->buffers[i % 2];
        mr_buffer_truncate(out, 0);
        if (!mr_match_charge(&b->scratch, text, s->text)) return mr_slice_of("");
        switch (s->kind) {
        case BYTE_LEVEL: /* added tokens need not be in the alphabet */
            if (!mr_byte_level_decode(out, text)) mr_slice_append(out, text);
            break;
        case BYTE_FALLBACK:
            if (fallback_byte(text) < 0) {
                mr_slice_append(out, text);
                break;
            }
            mr_buffer_append_byte(out, fallback_byte(text));
            return mr_slice_buffer(out); /* later steps work on characters, which this is not */
        case REPLACE: mr_regex_replace(out, &s->regex, &b->scratch, text, s->text); break;
        case METASPACE:
            mr_slice_append_replacing(out, text, s->text,
                                      mr_slice_of(opening && s->prepends ? "" : " "));
            break;
        case WORD_SUFFIX:
            token->ends_word = i == b->n_steps - 1 && mr_slice_ends(text, s->text);
            mr_slice_append_replacing(out, text, s->text, mr_slice_of(" "));
            break;
        case SPACE_BETWEEN:
            mr_buffer_append_string(out, opening ? "" : " ");
            mr_slice_append(out, text);
            break;
        }
        text = mr_slice_buffer(out);
    }
    return text;
}

static mr_token_span store(mr_token_decoder *decoder, mr_slice bytes)
{
    mr_token_span span = {decoder->text.length, bytes.length};
    mr_slice_append(&decoder->text, bytes);
    mr_buffer_append_byte(&decoder->text, '\0');
    return span;
}

static void define(builder *b, int32_t id, mr_slice spelling, const mr_added_token *added)
{
    mr_token_text *token = &b->decoder->tokens[id];
    token->defined = true;
    token->added = added != NULL;
    token->special |= added && added->special;
    token->opening = token->middle = store(b->decoder, decode(b, token, spelling, false));
    if (b->opening_differs) token->opening = store(b->decoder, decode(b, token, spelling, true));
}

/* ---- The table ---- */

static mr_status build(builder *b, const json_t *settings, const mr_vocab *vocab,
                       const mr_added_tokens *added, mr_error *err)
{
    MR_TRY(mr_stage_read(b, read_step, settings, "decoders", err));
    if (!json_is_object(settings)) {
        b->steps[b->n_steps++].kind = SPACE_BETWEEN;
        b->opening_differs = true;
    }
    mr_token_decoder *decoder = b->decoder;
    decoder->n_tokens = MR_MAX(vocab->end_id, added->by_content.end_id);
    decoder->tokens = mr_alloc(decoder->n_tokens, sizeof *decoder->tokens);
    if (!decoder->tokens) return mr_fail_memory(err);

    for (size_t i = 0; i < vocab->count; i++)
        define(b, vocab->entries[i].id, mr_vocab_spelling(vocab, &vocab->entries[i]), NULL);
    for (size_t i = 0; i < added->count; i++)
        define(b, added->tokens[i].id, added->tokens[i].spelling, &added->tokens[i]);
    bool failed = decoder->text.failed || decoder->text.length > UINT32_MAX ||
                  b->buffers[0].failed || b->buffers[1].failed;
    return failed ? mr_fail_memory(err) : MR_OK;
}

mr_status mr_token_decoder_load(mr_token_decoder *decoder, const json_t *settings,
                                const mr_vocab *vocab, const mr_added_tokens *added, mr_error *err)
{
    builder b = {.decoder = decoder,
                 .scratch.job_bytes = vocab->text.length + added->by_content.text.length};
    mr_status status = build(&b, settings, vocab, added, err);
    mr_status matching = mr_match_scratch_finish(&b.scratch, err);
    for (int i = 0; i < b.n_steps; i++) mr_regex_release(&b.steps[i].regex);
    mr_buffer_release(&b.buffers[0]);
    mr_buffer_release(&b.buffers[1]);
    return matching != MR_OK ? matching : status;
}

void mr_token_decoder_release(mr_token_decoder *decoder)
{
    mr_free(decoder->tokens);
    mr_buffer_release(&decoder->text);
}
