/* The "pre_tokenizer" of tokenizer.json. It splits normalised text into words, which BPE encodes
 * independently. Each Hugging Face type, such as ByteLevel or Metaspace, is lowered to at most
 * three primitive steps, of the four kinds below. */
#pragma once

#include "text/tokenizer/stages/normalizer.h"

/* What a split does with its matches. */
typedef enum mr_split_behavior {
    MR_SPLIT_ISOLATED,
    MR_SPLIT_REMOVED,
    MR_SPLIT_MERGED_WITH_PREVIOUS,
    MR_SPLIT_MERGED_WITH_NEXT,
    MR_SPLIT_CONTIGUOUS,
} mr_split_behavior;

typedef struct mr_pre_step {
    enum {
        MR_PRE_SPLIT,
        MR_PRE_PREPEND,        /* `replacement`, unless the piece starts with it */
        MR_PRE_REPLACE_SPACES, /* `replacement` for each space */
        MR_PRE_BYTE_LEVEL,     /* maps bytes to GPT-2's byte-level alphabet */
    } kind;
    mr_regex regex; /* SPLIT */
    mr_split_behavior behavior;
    bool invert;
    mr_slice replacement;
    bool first_only; /* PREPEND */
} mr_pre_step;

enum { MR_MAX_PRE_STEPS = 3 * MR_MAX_STAGE_STEPS };

/* It starts zeroed, and is released even after a failure. */
typedef struct mr_pre_tokenizer {
    mr_pre_step steps[MR_MAX_PRE_STEPS];
    int n_steps;
} mr_pre_tokenizer;

mr_status mr_pre_tokenizer_load(mr_pre_tokenizer *pre, const json_t *settings, mr_error *err);
void mr_pre_tokenizer_release(mr_pre_tokenizer *pre);

/* Whether some step drops text. */
bool mr_pre_tokenizer_removes(const mr_pre_tokenizer *pre);

/* One thread's working state for running a pre-tokenizer. */
typedef struct mr_word_splitter {
    const mr_pre_tokenizer *pre;
    mr_match_scratch *scratch;
    bool (*on_word)(void *context, mr_slice word); /* gives whether it wants more */
    void *context;
    bool stopped;
    mr_buffer buffers[MR_MAX_PRE_STEPS]; /* each step's output */
} mr_word_splitter;

/* Calls on_word() for each word, in order. None is empty. */
void mr_pre_tokenize(mr_word_splitter *splitter, mr_text_piece piece);

/* Applies only the steps that map characters, without splitting or prepending. The result is empty
 * after a failure. */
mr_slice mr_pre_tokenize_unsplit(mr_word_splitter *splitter, mr_slice text);

/* False if it had run out of memory. */
bool mr_word_splitter_release(mr_word_splitter *splitter);
