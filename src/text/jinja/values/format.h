/* Python's string formatting, and a cursor for parsing format strings. */
#pragma once

#include "text/jinja/values/value.h"

#define PY_MAX_WIDTH 1000000

typedef struct py_cursor {
    jinja_run *run;
    py_text text;
    size_t at;
} py_cursor;

/* Takes the next byte if it is one of `choices`; else gives 0. */
static inline char py_take(py_cursor *in, const char *choices)
{
    if (in->at == in->text.length || !in->text.data[in->at]) return 0;
    return strchr(choices, in->text.data[in->at]) ? in->text.data[in->at++] : 0;
}

static inline py_text py_take_until(py_cursor *in, const char *stops)
{
    size_t start = in->at;
    while (in->at < in->text.length &&
           !(in->text.data[in->at] && strchr(stops, in->text.data[in->at])))
        in->at++;
    return py_span(in->text, start, in->at);
}

static inline int64_t py_check_width(jinja_run *run, int64_t width)
{
    if (width > PY_MAX_WIDTH || width < -PY_MAX_WIDTH)
        jinja_raise(run, "a format's width is beyond the limit of %d", PY_MAX_WIDTH);
    return width;
}

static inline int64_t py_take_number(py_cursor *in)
{
    int64_t number = 0;
    for (char digit; (digit = py_take(in, "0123456789"));)
        number = py_check_width(in->run, number * 10 + digit - '0');
    return number;
}

/* The operator `format % values`. */
py_value mr_py_percent(jinja_run *run, py_value format, py_value values);

/* Python's format(value, spec): writes one field of str.format(), whose spec follows the colon. */
void mr_py_write_formatted(py_writer *out, py_value value, py_text spec_text);
