/* Converts a tool call's arguments from each syntax's native style to JSON text. A function that
 * returns false may have moved the cursor and written partial output. */
#pragma once

#include "text/reply/cursor.h"
#include "text/reply/syntax.h"

#define MR_GEMMA_QUOTE "<|\"|>"

/* Parses JSON. Gives NULL if the text is invalid, or if memory ran out, which also sets
 * out->failed. Integers are read as reals, so that large ones do not overflow. */
json_t *mr_decode_json(mr_buffer *out, mr_slice text);

/* Moves over one valid JSON value, after any whitespace, and gives its text. */
bool mr_read_json(mr_slice *value, mr_buffer *out, mr_cursor *in);

/* Copies a JSON object as it was written, so that its numbers keep their digits. */
bool mr_read_json_arguments(mr_buffer *out, mr_cursor *in);

bool mr_read_gemma_arguments(mr_buffer *out, mr_cursor *in);

/* `schema` is the tool's "parameters", or NULL. */
bool mr_read_tagged_arguments(mr_buffer *out, mr_cursor *in, const mr_call_syntax *syntax,
                              const json_t *schema);
