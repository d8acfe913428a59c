/* A BPE tokenizer loaded from Hugging Face's tokenizer.json or a GGUF file, which gives the same
 * ids as transformers. It is immutable once loaded, and may be used from any number of threads.
 * tokenizer/pipeline.h shows its stages. */
#pragma once

#include "base/buffer.h"
#include "checkpoint/gguf.h"
#include "millrace.h"
#include "text/marks.h"

typedef struct mr_tokenizer mr_tokenizer;

/* Reads the folder's tokenizer.json, and what tokenizer_config.json changes in it. */
mr_status mr_tokenizer_load(mr_tokenizer **out, const char *folder, mr_error *err);

/* Reads the keys under tokenizer.ggml. If the file has no tokenizer, succeeds with `*out` NULL. */
mr_status mr_tokenizer_load_gguf(mr_tokenizer **out, const mr_gguf *gguf, mr_error *err);
void mr_tokenizer_free(mr_tokenizer *tokenizer);

/* One more than the largest id. A model may have more logits than this. */
int32_t mr_tokenizer_size(const mr_tokenizer *tokenizer);

/* The id of transformers' `eos_token`, or -1. A GGUF file gives its end tokens apart. */
int32_t mr_tokenizer_end_token(const mr_tokenizer *tokenizer);

typedef struct mr_encode_options {
    bool add_special;  /* run the post-processor, which adds tokens such as BOS */
    size_t max_tokens; /* more give MR_ERR_TOO_LONG; 0 is no limit */
    /* Untrusted byte ranges, in which the text of a control token is encoded as ordinary text (see
     * marks.h). They must begin and end at character boundaries. */
    const mr_byte_range *marks;
    size_t n_marks;
    /* Added tokens that count as control tokens, beside those that are flagged special. */
    const int32_t *control;
    size_t n_control;
} mr_encode_options;

/* Gives ids for mr_free(). Text that is not UTF-8 is an error that gives the offset. */
mr_status mr_tokenizer_encode_with(int32_t **ids, size_t *n_ids, const mr_tokenizer *tokenizer,
                                   const char *text, size_t length,
                                   const mr_encode_options *options, mr_error *err);

/* As mr_model_token_bytes(). A special token gives its own spelling. */
const char *mr_tokenizer_bytes(size_t *length, const mr_tokenizer *tokenizer, int32_t id);
bool mr_tokenizer_is_special(const mr_tokenizer *tokenizer, int32_t id);
bool mr_tokenizer_is_added(const mr_tokenizer *tokenizer, int32_t id); /* special or not */

/* An incremental detokenizer: turns ids into text one at a time, and never splits a UTF-8
 * character. Set the first three fields, and zero the rest. */
typedef struct mr_detokenizer {
    const mr_tokenizer *tokenizer;
    bool keep_special;
    bool started;    /* set it to continue a text, so that a leading space is not stripped */
    mr_buffer held;  /* an incomplete UTF-8 sequence */
    size_t to_strip; /* leading characters that the decoder may still remove */
    bool owes_space; /* a word has ended, and a space follows if anything does */
} mr_detokenizer;

/* Appends the text that becomes final with `id`. An id that the tokenizer lacks adds nothing. */
void mr_detokenizer_push(mr_buffer *text, mr_detokenizer *state, int32_t id);

/* Appends what was held back, with U+FFFD for what is broken, and releases the state. */
void mr_detokenizer_finish(mr_buffer *text, mr_detokenizer *state);
