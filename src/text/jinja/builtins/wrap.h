/* Python's textwrap.wrap(), with tabs and other whitespace left as they are. */
#pragma once

#include "text/jinja/values/value.h"

typedef struct py_wrapping {
    int64_t width; /* in characters */
    bool break_long_words, break_on_hyphens;
} py_wrapping;

/* The lines, as strings. */
py_list mr_py_wrap(jinja_run *run, py_text source, const py_wrapping *rules);
