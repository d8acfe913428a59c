/* Helpers for adapters that write JSON straight into a buffer. A stream sends a chunk for every
 * token, and building a JSON tree for each would cost more than sending it. */
#pragma once

#include "base/json.h"

/* Writes a comma, unless the buffer is empty or ends with an opening bracket. */
void api_write_comma(mr_buffer *out);

/* Writes any comma, and "key": for a key that needs no escaping. The rest begin with this too. */
void api_write_key(mr_buffer *out, const char *key);

/* "key":"text", or "key":null if `text` is NULL. */
void api_write_field(mr_buffer *out, const char *key, const char *text);

void api_write_text(mr_buffer *out, const char *key, const char *text, size_t length);
void api_write_int(mr_buffer *out, const char *key, int64_t number);
void api_write_value(mr_buffer *out, const char *key, const json_t *value);

/* "key":"text" and "key":[items]. Both empty their source, and if it ran out of memory they mark
 * `out` as failed too. */
void api_flush_string(mr_buffer *out, const char *key, mr_buffer *text);
void api_flush_array(mr_buffer *out, const char *key, mr_buffer *items);

/* Around the other fields of a named SSE event, whose data repeats the name as its "type". */
void api_begin_event(mr_buffer *out, const char *type);
void api_end_event(mr_buffer *out);
