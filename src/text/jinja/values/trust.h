/* Taint tracking: which bytes of a string are trusted, because they are the template's own text.
 * All other bytes are marked as coming from the request (see text/marks.h).
 *
 * The trusted ranges are recorded rather than the untrusted ones, so code that loses track of a
 * byte fails safe. A byte is trusted in only two cases:
 *   - it is a copy of a trusted byte, made by py_span() or mr_py_write();
 *   - an operator or a built-in function made it from inputs that were all trusted. */
#pragma once

#include "text/jinja/run.h"

/* The trusted ranges of one buffer, shared by every py_text that points into it. */
typedef struct py_trusted_ranges {
    uintptr_t base;        /* the address that the ranges count from */
    mr_byte_range *ranges; /* sorted, with adjacent ranges merged */
    size_t count, capacity;
} py_trusted_ranges;

/* The same text, with every byte trusted. */
py_text mr_py_trust_text(py_text text);
bool mr_py_text_is_trusted(py_text text);

/* Records the trusted ranges of `times` copies of `text`, which are about to be written to
 * `out`. */
void mr_py_copy_trusted_ranges(py_writer *out, py_text text, size_t times);

/* Called when the writer's bytes have been copied to larger memory. */
void mr_py_rebase_trusted_ranges(py_writer *out);

/* Fills an empty `out` with what was written. False if memory ran out. */
bool mr_py_export_marked(mr_marked_text *out, const py_writer *written);
