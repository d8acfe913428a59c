/* Converts a value to JSON text while the model writes it.
 *
 * Valid JSON passes as it was written, so its numbers keep their digits. Beyond JSON, this reads
 * what has only one meaning: Python's constants and single quotes, bare keys, a trailing comma, a
 * missing one before a key, control characters in a string, and a backslash that escapes nothing.
 * An unescaped quote inside a string has two meanings, and fails.
 *
 * A comma or a key is written only once its value begins, so the output always becomes valid JSON
 * by closing its open string and brackets. */
#pragma once

#include "base/json.h"
#include "text/reply/cursor.h"

#define MR_GEMMA_QUOTE "<|\"|>"

typedef enum mr_notation {
    MR_NOTATION_JSON,
    MR_NOTATION_GEMMA,    /* {key:<|"|>text<|"|>} */
    MR_NOTATION_KEYWORDS, /* (key="text"), as in a Python call */
} mr_notation;

/* A zeroed one is ready for a value in JSON. */
typedef struct mr_converter {
    mr_notation notation;
    enum { MR_EXPECT_VALUE, MR_EXPECT_KEY, MR_EXPECT_COLON, MR_EXPECT_COMMA } expected;
    const char *quote;                   /* that closes the string being read; NULL outside one */
    char closers[MR_JSON_MAX_DEPTH - 1]; /* of the open brackets; a level is left for a parent */
    size_t depth;
    mr_buffer pending; /* the JSON since the last value: whitespace, a comma, a key and a colon */
} mr_converter;

/* Prepares for another value. */
void mr_converter_begin(mr_converter *converter, mr_notation notation);
void mr_converter_release(mr_converter *converter);

/* Reads a little, and appends to `out`. Running out of memory sets out->failed. */
mr_progress mr_converter_step(mr_buffer *out, mr_converter *converter, mr_cursor *in);

/* Supplies the closing brackets, if they are all that the value lacks. */
bool mr_converter_close(mr_buffer *out, mr_converter *converter);

/* Converts a text that is one whole value. If it is not, appends nothing and returns false. */
bool mr_convert_value(mr_buffer *out, mr_slice text);

/* Appends `text` as it is written between the quotes of a JSON string. */
void mr_append_escaped(mr_buffer *out, mr_slice text);

/* Parses JSON. Gives NULL if the text is invalid, or if memory ran out, which also sets
 * out->failed. Integers are read as reals, so that large ones do not overflow. */
json_t *mr_decode_json(mr_buffer *out, mr_slice text);
