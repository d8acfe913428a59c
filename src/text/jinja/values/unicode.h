/* Python's str operations on UTF-8: indexing, search, character classes and case mapping. Offsets
 * are in bytes, and indices in characters. A function that takes `run` is charged steps for the
 * text that it reads. */
#pragma once

#include "text/jinja/run.h"

#define PY_NOT_FOUND SIZE_MAX

/* Reads the character after, or before, `*offset`, and moves over it. */
int32_t mr_py_next(py_text text, size_t *offset);
int32_t mr_py_previous(py_text text, size_t *offset);

size_t mr_py_characters(py_text text);
size_t mr_py_offset(py_text text, size_t index); /* the end, for an index beyond it */

/* The offset of the first match at or after `from`, or of the last match; or PY_NOT_FOUND. */
size_t mr_py_find(jinja_run *run, py_text text, py_text part, size_t from);
size_t mr_py_find_last(jinja_run *run, py_text text, py_text part);

typedef enum py_class {
    PY_SPACE,
    PY_LINE_BREAK,
    PY_ALPHA,
    PY_DECIMAL,
    PY_DIGIT,
    PY_NUMERIC,
    PY_ALNUM,
    PY_WORD, /* a regular expression's \w */
    PY_ASCII,
    PY_PRINTABLE,
    PY_LOWERCASE,
    PY_UPPERCASE,
    PY_CASED,
} py_class;

bool mr_py_in_class(int32_t code, py_class class);

/* The offset of the first character at or after `from` that is not in the class. */
size_t mr_py_skip(jinja_run *run, py_text text, size_t from, py_class class);

typedef enum py_side { PY_LEFT = 1, PY_RIGHT = 2, PY_BOTH = 3 } py_side;

/* Removes any of `characters`, or whitespace if that is NULL. */
py_text mr_py_strip(jinja_run *run, py_text text, py_side side, const py_text *characters);

typedef enum py_case { PY_LOWER, PY_UPPER, PY_TITLE, PY_CAPITALIZE, PY_SWAP, PY_FOLD } py_case;

py_text mr_py_change_case(jinja_run *run, py_text text, py_case change);
