/* How values are written. Besides JSON, some models write a tool's arguments in a form of their
 * own, which differs only in punctuation and in how strings are quoted. */
#pragma once

#include <jansson.h>

#include "text/constraint/pattern.h"

typedef struct mr_notation {
    bool raw_strings, raw_keys; /* without escapes */
    const char *quote;          /* around a string */
    const char *terminator;     /* what a raw string cannot hold */
    const char *open, *before_key, *after_key, *after_value, *comma, *close; /* of an object */
    bool spaced;                     /* white space may go between an object's parts */
    const struct mr_notation *inner; /* for the values in an object or array */
} mr_notation;

extern const mr_notation MR_JSON_NOTATION;

/* The rule for white space: none, a space, or a new line and a bounded indentation. */
int32_t mr_notation_space_rule(mr_grammar *grammar);

/* Puts the notation's quote before `next`. */
int32_t mr_notation_quote(mr_grammar *grammar, const mr_notation *notation, int32_t next);
