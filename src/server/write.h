/* JSON written straight into a buffer. A chunk goes out for every token, and building a tree for
 * each would cost more than sending it. */
#pragma once

#include <stdint.h>

#include "base/json.h"

void api_write_text(mr_buffer *out, const char *text); /* in quotes; NULL is null */

/* A comma, unless nothing, or only an opening bracket, comes before. */
void api_write_comma(mr_buffer *out);

/* Any comma, and "key": */
void api_write_key(mr_buffer *out, const char *key);

/* These write a key with what has gathered in a buffer, as a string or as the items of an array,
 * and empty that buffer. */
void api_flush_string(mr_buffer *out, const char *key, mr_buffer *text);
void api_flush_array(mr_buffer *out, const char *key, mr_buffer *items);

void api_write_ids(mr_buffer *out, const int32_t *ids, size_t count);
