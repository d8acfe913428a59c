/* The parser's output queue: parts of content, reasoning and tool calls, waiting to be read.
 *
 * Whitespace next to a marker belongs to the syntax and is dropped, so whitespace is held until the
 * text after it is known. A reply without markers comes out exactly as it went in. Stop strings are
 * matched after that, against the content as the caller would receive it. */
#pragma once

#include "text/stops.h"

typedef struct mr_queued_part {
    mr_part_kind kind;
    size_t offset, length;
} mr_queued_part;

/* A zeroed one is empty. */
typedef struct mr_parts {
    mr_queued_part *queue;
    size_t count, capacity, taken;
    mr_buffer text;    /* of all parts, each terminated */
    mr_buffer space;   /* whitespace being held */
    size_t gap;        /* bytes of `space` from before a call, kept for any later content */
    bool after_marker; /* only whitespace has come since the last marker */
    bool has_content, failed;

    mr_stops stops;
    mr_buffer filtered; /* content passing through `stops` */
    mr_buffer hidden;   /* for each byte in `stops`, whether it is from a special token */
    mr_slice pending;   /* a stop string that matched a marker: any more text stops the reply */
    bool stopped;
} mr_parts;

void mr_parts_add_text(mr_parts *parts, mr_part_kind kind, mr_slice text);
void mr_parts_add_call(mr_parts *parts, mr_slice name);
void mr_parts_add_arguments(mr_parts *parts, mr_slice json);

/* Records a marker: drops the held whitespace, and any blank lines that follow. */
void mr_parts_break(mr_parts *parts);

/* Keeps the whitespace that follows the last marker, after all. */
void mr_parts_resume(mr_parts *parts);

/* Emits the held whitespace as content. Called once no marker can follow it. */
void mr_parts_keep_space(mr_parts *parts);

/* A special token inside the content. It is not emitted, but a stop string that contains it can
 * still match. */
void mr_parts_add_special(mr_parts *parts, mr_slice token);

/* Records the marker that closes reasoning, a call or a message. If that marker is a stop string,
 * no more text is emitted: the reply stops at once or, if it `may_call`, after any calls that
 * follow. */
void mr_parts_close(mr_parts *parts, mr_slice marker, bool may_call);

/* Disables the stop strings, and emits the content that they were withholding. */
void mr_parts_drop_stops(mr_parts *parts);

mr_part_kind mr_parts_take(mr_slice *text, mr_parts *parts);

/* Whether memory ran out. */
bool mr_parts_failed(const mr_parts *parts);
void mr_parts_release(mr_parts *parts);
