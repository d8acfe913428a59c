/* Incremental detokenization. Decoding a whole list is this in a loop, so the two cannot differ. */
#include "text/tokenizer/pipeline.h"

#include "base/utf8.h"

/* With byte fallback, Hugging Face tokenizers turns a whole run of byte tokens into U+FFFD if any
 * of it is invalid UTF-8. We keep the run's valid characters, which a stream has already
 * delivered. */
static void append_text(mr_buffer *text, const mr_token_decoder *decoder, mr_slice bytes)
{
    if (!decoder->byte_fallback) {
        mr_utf8_append_repaired(text, bytes.data, bytes.length);
        return;
    }
    while (bytes.length) {
        size_t valid = mr_utf8_valid_length(bytes.data, bytes.length);
        mr_buffer_append(text, bytes.data, valid);
        if (valid == bytes.length) break;
        mr_utf8_append(text, 0xFFFD);
        bytes = mr_slice_part(bytes, valid + 1, bytes.length);
    }
}

static mr_slice strip_start(mr_detokenizer *state, mr_slice bytes)
{
    for (; state->to_strip && bytes.length; state->to_strip--) {
        if (bytes.data[0] != state->tokenizer->decoder.strip) {
            state->to_strip = 0;
            break;
        }
        bytes = mr_slice_part(bytes, 1, bytes.length);
    }
    return bytes;
}

void mr_detokenizer_push(mr_buffer *text, mr_detokenizer *state, int32_t id)
{
    const mr_token_decoder *decoder = &state->tokenizer->decoder;
    const mr_token_text *token = mr_token_decoder_find(decoder, id);
    if (!token || (token->special && !state->keep_special)) return;

    mr_token_span span = state->started ? token->middle : token->opening;
    if (!state->started) state->to_strip = decoder->n_strip;
    state->started = true;

    if (state->owes_space) mr_slice_append(&state->held, strip_start(state, mr_slice_of(" ")));
    state->owes_space = token->ends_word;
    span.length -= token->ends_word;
    mr_slice_append(&state->held, strip_start(state, mr_token_decoder_bytes(decoder, span)));

    mr_slice settled = mr_slice_buffer(&state->held);
    settled.length -= mr_utf8_unfinished(settled.data, settled.length);
    append_text(text, decoder, settled);
    mr_buffer_drop_front(&state->held, settled.length);
    text->failed |= state->held.failed;
}

void mr_detokenizer_finish(mr_buffer *text, mr_detokenizer *state)
{
    if (state->held.length)
        append_text(text, &state->tokenizer->decoder, mr_slice_buffer(&state->held));
    mr_buffer_release(&state->held);
}
