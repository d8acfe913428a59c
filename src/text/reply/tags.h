/* Converts arguments between tags (MR_CALL_TAGS) to a JSON object while the model writes them.
 *
 * Nothing is escaped between tags, so a value may contain its own closing tag. The real one is
 * followed by another tag of the call. Where that tag is missing, the value ends at the next
 * parameter that the tool declares, or at the tags that close the call. */
#pragma once

#include "text/reply/markers.h"
#include "text/reply/types.h"

typedef struct mr_tag_reader {
    const mr_call_syntax *syntax;
    const json_t *parameters; /* the tool's schema, or NULL */
    json_t *keys;             /* those read so far, as a set */
    bool split_a_value;       /* at a key, for want of its closing tag */
    mr_buffer key;
    mr_buffer held; /* a value whose type is not yet known */
    struct mr_tagged_value {
        mr_parameter parameter;
        bool is_open;
        bool streams;      /* it is a string, and has been written as far as it was read */
        bool is_padded;    /* a newline followed its opening tag */
        bool has_text;     /* after that newline */
        bool has_quotes;   /* so there may be a string in it, whatever its type */
        bool holds_tags;   /* that might have been meant to end it */
        bool in_quotation; /* of a whole call, whose tags end nothing */
    } value;
} mr_tag_reader;

/* Prepares a zeroed or used reader for a call, and opens the object in `out`. */
void mr_tags_begin(mr_buffer *out, mr_tag_reader *reader, const mr_call_syntax *syntax,
                   const json_t *parameters);
void mr_tags_release(mr_tag_reader *reader);

/* Reads a little, and appends to `out`. Running out of memory sets out->failed. It is done before
 * the tags that close the call. */
mr_progress mr_tags_step(mr_buffer *out, mr_tag_reader *reader, mr_cursor *in);
