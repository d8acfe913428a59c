/* Splits a template into tokens. Whitespace control is applied here, and comments are dropped. */
#pragma once

#include "text/jinja/values/value.h"

typedef enum jinja_token_kind {
    TOKEN_END, /* of the template */
    TOKEN_TEXT,
    TOKEN_PRINT,     /* {{ */
    TOKEN_STATEMENT, /* {% */
    TOKEN_CLOSE,     /* }} or %} */
    TOKEN_NAME,
    TOKEN_SYMBOL,
    TOKEN_LITERAL,
} jinja_token_kind;

typedef struct jinja_token {
    jinja_token_kind kind;
    int line;
    py_text text;
    py_value value; /* TOKEN_LITERAL */
} jinja_token;

/* The tokens end with TOKEN_END, and do not point into `source`. */
const jinja_token *mr_jinja_lex(jinja_run *run, py_text source);
