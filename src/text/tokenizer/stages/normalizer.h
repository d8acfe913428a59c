/* The "normalizer" of tokenizer.json: Unicode normal forms, lowercasing, Replace and so on. It runs
 * on the text between added tokens. */
#pragma once

#include "text/tokenizer/control.h"
#include "text/tokenizer/regex.h"
#include "text/tokenizer/stages/stage.h"

typedef struct mr_normalizer_step {
    enum { MR_NORM_FORM, MR_NORM_LOWERCASE, MR_NORM_PREPEND, MR_NORM_REPLACE, MR_NORM_STRIP } kind;
    bool compose, compatible; /* FORM */
    bool left, right;         /* STRIP */
    mr_slice content;         /* PREPEND, REPLACE */
    mr_regex regex;           /* REPLACE */
    bool is_local;            /* what becomes of a character depends only on those next to it */
} mr_normalizer_step;

/* It starts zeroed, and is released even after a failure. */
typedef struct mr_normalizer {
    mr_normalizer_step steps[MR_MAX_STAGE_STEPS];
    int n_steps;
} mr_normalizer;

mr_status mr_normalizer_load(mr_normalizer *normalizer, const json_t *settings, mr_error *err);
void mr_normalizer_release(mr_normalizer *normalizer);

/* Whether a text may be normalised in chunks, with a difference only at their ends. */
bool mr_normalizer_is_local(const mr_normalizer *normalizer);

/* A piece of the input, as it passes through the normaliser and the pre-tokenizer. */
typedef struct mr_text_piece {
    mr_slice text;
    bool is_first; /* it is at the start of the input, for Metaspace's "first" scheme */
} mr_text_piece;

static inline mr_text_piece mr_text_piece_part(mr_text_piece piece, size_t start, size_t end)
{
    return (mr_text_piece){mr_slice_part(piece.text, start, end), piece.is_first && start == 0};
}

/* The result points into `piece` or one of the two buffers, and `marks` is updated to describe it.
 * Marked characters never compose with unmarked ones. */
mr_text_piece mr_normalize(const mr_normalizer *normalizer, mr_marked_text buffers[2],
                           mr_match_scratch *scratch, mr_text_piece piece, mr_text_marks *marks);

/* False if either buffer had run out of memory. */
bool mr_normalized_release(mr_marked_text buffers[2]);
