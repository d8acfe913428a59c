/* JSON helpers for the chat-template code. */
#pragma once

#include "base/json.h"
#include "text/slice.h"

/* Whether the value is true, or a non-empty string, array or object. */
bool mr_json_is_set(const json_t *value);

/* Appends a string as it is, and any other value as a template's `tojson` would write it. */
void mr_json_append(mr_buffer *out, const json_t *value);

/* These give NULL when memory runs out. The first releases the buffer. */
json_t *mr_json_take_string(mr_buffer *buffer);
json_t *mr_json_copy_object(json_t *object); /* shallow */

/* A copy of a tool or a call, and of its "function", with that wrapper and "type" if it lacks them.
 */
json_t *mr_tool_wrap(json_t *tool);
