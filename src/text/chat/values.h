/* Small things that the files of this folder do with JSON values. */
#pragma once

#include "base/json.h"
#include "text/slice.h"

/* Whether it is true, or a string, array or object that is not empty. */
bool mr_json_is_set(const json_t *value);

/* Appends a string as it is, and any other value as a template's `tojson` would write it. */
void mr_json_append(mr_buffer *out, const json_t *value);

/* These give NULL for want of memory. The first releases the buffer. */
json_t *mr_json_take_string(mr_buffer *buffer);
json_t *mr_json_copy_object(json_t *object); /* shallow */
