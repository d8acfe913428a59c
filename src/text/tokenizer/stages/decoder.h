/* The "decoder" of tokenizer.json. Hugging Face tokenizers runs it over a whole list of tokens. We
 * run it once for each token at load time, and keep only the few rules that span tokens, so that
 * streaming detokenization is a table lookup. */
#pragma once

#include "text/tokenizer/added.h"

/* A range of the decoder's `text`. */
typedef struct mr_token_span {
    uint32_t offset, length;
} mr_token_span;

typedef struct mr_token_text {
    mr_token_span middle;  /* its bytes after other tokens */
    mr_token_span opening; /* its bytes as the first token of a text */
    bool defined, added, special;
    bool ends_word; /* its last byte is a space that the end of the text drops */
} mr_token_text;

/* It starts zeroed, and is released even after a failure. */
typedef struct mr_token_decoder {
    mr_token_text *tokens; /* by id */
    int32_t n_tokens;
    mr_buffer text;
    char strip; /* a text loses up to `n_strip` of these from its start */
    size_t n_strip;
    bool byte_fallback; /* a broken character gives one U+FFFD for each of its bytes */
} mr_token_decoder;

mr_status mr_token_decoder_load(mr_token_decoder *decoder, const json_t *settings,
                                const mr_vocab *vocab, const mr_added_tokens *added, mr_error *err);
void mr_token_decoder_release(mr_token_decoder *decoder);

/* NULL for an id that is not defined. */
static inline const mr_token_text *mr_token_decoder_find(const mr_token_decoder *decoder,
                                                         int32_t id)
{
    bool defined = id >= 0 && id < decoder->n_tokens && decoder->tokens[id].defined;
    return defined ? &decoder->tokens[id] : NULL;
}

static inline mr_slice mr_token_decoder_bytes(const mr_token_decoder *decoder, mr_token_span span)
{
    return (mr_slice){decoder->text.data + span.offset, span.length};
}
