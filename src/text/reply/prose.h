/* Follows text as it passes, to tell whether the next byte is in Markdown code, or begins a word or
 * a sentence. That decides whether something that looks like a call is one. */
#pragma once

#include "text/slice.h"

/* A zeroed one is at the start of a text. */
typedef struct mr_prose {
    char last;  /* the last byte, */
    size_t run; /* and how many times it has come in a row */
    bool run_begins_line;
    bool in_line, in_sentence; /* more than whitespace has come since the start of each */
    char fence;                /* the byte of the open code fence, or 0, */
    size_t fence_length;       /* and its length */
    bool in_span;              /* between single backticks, on this line */
    bool span_has_call; /* which makes the span last until its closing backtick, on whatever line */
} mr_prose;

void mr_prose_add(mr_prose *prose, mr_slice text);

/* Whether the next byte is in a code fence, or is the first of a code span. */
bool mr_prose_is_code(const mr_prose *prose);

/* Says that the next text is the opener of a call, which was not taken for one. */
void mr_prose_quote_call(mr_prose *prose);

bool mr_prose_in_word(const mr_prose *prose);
