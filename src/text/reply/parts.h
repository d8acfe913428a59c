/* The parts of a reply that wait to be taken, and the whitespace between them.
 *
 * Whitespace that only sets a marker off from the text belongs to the syntax, so whitespace is held
 * until what follows it is known. A reply without markers comes out exactly as it went in. */
#pragma once

#include "base/buffer.h"
#include "millrace.h"
#include "text/slice.h"

typedef struct mr_queued_part {
    mr_part_kind kind;
    size_t offset, length;
} mr_queued_part;

/* A zeroed one is empty. */
typedef struct mr_parts {
    mr_queued_part *queue;
    size_t count, capacity, taken;
    mr_buffer text;    /* of all parts, each terminated */
    mr_buffer space;   /* held */
    size_t gap;        /* of `space`, what stood between content and a call, for content to come */
    bool after_marker; /* only whitespace has come since one */
    bool has_content, failed;
} mr_parts;

void mr_parts_add_text(mr_parts *parts, mr_part_kind kind, mr_slice text);
void mr_parts_add_call(mr_parts *parts, mr_slice name, mr_slice arguments);

/* Notes a marker: the held whitespace goes, and so do the empty lines that follow. */
void mr_parts_break(mr_parts *parts);

/* Gives the content the whitespace at its end. */
void mr_parts_finish(mr_parts *parts);

mr_part_kind mr_parts_take(mr_slice *text, mr_parts *parts);

/* Whether memory ran out. */
bool mr_parts_failed(const mr_parts *parts);
void mr_parts_release(mr_parts *parts);
