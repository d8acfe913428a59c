/* JSON as model files hold it. Requests are parsed strictly, with jansson itself. */
#pragma once

#include <jansson.h>

#include "millrace.h"

/* Parses a document, and also takes what Python writes but jansson refuses: a byte-order mark,
 * Infinity (the largest double), NaN (null), integers beyond 64 bits (reals) and \u0000, which
 * becomes U+10FFFF in a key. `name` is for messages. `flags` are jansson's. */
mr_status mr_json_parse(json_t **out, const char *text, size_t length, const char *name,
                        size_t flags, mr_error *err);

/* Reads a file that must hold an object. */
mr_status mr_json_load(json_t **out, const char *path, mr_error *err);

/* The same for folder/name, where a missing file gives NULL and is no failure. */
mr_status mr_json_load_optional(json_t **out, const char *folder, const char *name, mr_error *err);

/* Prints `value` for mr_free(), and releases it. NULL, a failed construction, is out of memory. */
mr_status mr_json_finish(char **text, json_t *value, mr_error *err);
