/* A call's arguments, from each syntax's style into JSON text. A reader that gives false may have
 * moved the cursor and written a part of its output. */
#pragma once

#include "text/reply/cursor.h"
#include "text/reply/syntax.h"

#define MR_GEMMA_QUOTE "<|\"|>"

/* NULL for text that is not JSON, or after marking `out` as failed for want of memory. Integers
 * come as reals, so that they need not fit. */
json_t *mr_decode_json(mr_buffer *out, mr_slice text);

/* Moves over one valid JSON value, after any whitespace, and gives its text. */
bool mr_read_json(mr_slice *value, mr_buffer *out, mr_cursor *in);

/* Copies a JSON object as it was written, so that its numbers keep their digits. */
bool mr_read_json_arguments(mr_buffer *out, mr_cursor *in);

bool mr_read_gemma_arguments(mr_buffer *out, mr_cursor *in);

/* `schema` is the tool's "parameters", or NULL. */
bool mr_read_tagged_arguments(mr_buffer *out, mr_cursor *in, const mr_call_syntax *syntax,
                              const json_t *schema);
