/* Tracks which bytes of a string are the template's own text. All others are marked as the
 * request's (see text/marks.h).
 *
 * It is the own bytes that are recorded, so that whatever loses track of a byte leaves it marked.
 * A byte is own in two cases only:
 *   - it is a copy of an own byte, made by py_span() or mr_py_write();
 *   - an operator or a built-in function made it from inputs that were all own. */
#pragma once

#include "text/jinja/run.h"

/* The own bytes of one piece of memory, shared by all the texts that lie in it. */
typedef struct py_trusted_ranges {
    uintptr_t base;        /* the address that the ranges count from */
    mr_byte_range *ranges; /* in order; none touches the next */
    size_t count, capacity;
} py_trusted_ranges;

/* The same text, with every byte own. */
py_text mr_py_trust_text(py_text text);
bool mr_py_text_is_trusted(py_text text);

/* Records the own bytes of `times` copies of `text`, which are about to be written to `out`. */
void mr_py_copy_trusted_ranges(py_writer *out, py_text text, size_t times);

/* Called when the writer's bytes have been copied to larger memory. */
void mr_py_rebase_trusted_ranges(py_writer *out);

/* Fills an empty `out` with what was written. False if memory ran out. */
bool mr_py_export_marked(mr_marked_text *out, const py_writer *written);
