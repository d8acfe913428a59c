/* JSON parsing and printing with jansson's value type. Parsing has limits on depth and size, and
 * reports running out of memory separately from bad syntax. */
#pragma once

#include <jansson.h>

#include "base/buffer.h"
#include "base/json_reader.h"
#include "millrace.h"

/* A value costs up to 240 bytes of memory, and code that walks a document recurses. */
enum { MR_JSON_MAX_DEPTH = 128, MR_JSON_MAX_VALUES = 1 << 22 };

/* Parses strictly. Bad text gives MR_ERR_ARGUMENT. `name` is for messages. `flags` are those of
 * mr_json_read(). A string may hold \u0000. */
mr_status mr_json_decode(json_t **out, const char *text, size_t length, const char *name,
                         size_t flags, mr_error *err);

/* The flags for what a client or a caller sends. */
enum { MR_JSON_REQUEST = JSON_DECODE_ANY | MR_JSON_ROUND_INTEGERS };

/* The same for a string argument of the public API, as MR_JSON_REQUEST. NULL is an error. */
mr_status mr_json_argument(json_t **out, const char *text, const char *name, mr_error *err);

/* Parses a model's file, and also takes what Python writes but JSON lacks: a byte-order mark,
 * Infinity and NaN (reals beyond any float), integers beyond 64 bits (reals) and \u0000, which
 * becomes U+10FFFF in a key. Bad text gives MR_ERR_FORMAT. */
mr_status mr_json_parse(json_t **out, const char *text, size_t length, const char *name,
                        size_t flags, mr_error *err);

/* Reads a file that must hold an object. */
mr_status mr_json_load(json_t **out, const char *path, mr_error *err);

/* The same for folder/name, where a missing file gives NULL and is no failure. */
mr_status mr_json_load_optional(json_t **out, const char *folder, const char *name, mr_error *err);

/* A member of an object, or NULL if it is absent or null. */
static inline json_t *mr_json_field(const json_t *object, const char *name)
{
    json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
}

/* Appends `text` as a JSON string. Broken characters become U+FFFD. */
void mr_json_append_string(mr_buffer *out, const char *text, size_t length);

/* json_dumps() for any value, but giving NULL rather than damaged text when memory runs out. */
char *mr_json_print(const json_t *value, size_t flags);

/* Prints a value from a model's file for a message, with NaN and Infinity by name; or gives NULL.
 */
char *mr_json_quote(const json_t *value);

/* Prints `value` for mr_free(), and releases it. NULL, a failed construction, is out of memory. */
mr_status mr_json_finish(char **text, json_t *value, mr_error *err);
