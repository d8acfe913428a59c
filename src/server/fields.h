/* Typed getters for the fields of a JSON request body, for any adapter.
 *
 * A field that is absent or null gives the fallback. So does an invalid one, after a 400 has been
 * recorded that names it by its path, such as input[3].content[0].text. */
#pragma once

#include "base/json.h"
#include "server/http/error.h"

/* The body, or an object within it. */
typedef struct api_fields {
    json_t *object;
    http_error *error;
    char path[112]; /* empty for the body */
} api_fields;

/* The body as a JSON object for json_decref(); or NULL, with an error. */
json_t *api_parse_body(const mr_buffer *body, http_error *error);

/* Records the 400 "PATH WORDS" for a field, or for the object itself if `name` is NULL. Returns
 * false. */
bool api_refuse(api_fields fields, const char *name, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

json_t *api_get(api_fields fields, const char *name); /* of any type, or NULL */
bool api_get_bool(api_fields fields, const char *name, bool fallback);
double api_get_number(api_fields fields, const char *name, double fallback, double least,
                      double most);
int64_t api_get_int(api_fields fields, const char *name, int64_t fallback, int64_t least,
                    int64_t most);
const char *api_get_string(api_fields fields, const char *name); /* or NULL */
json_t *api_get_text(api_fields fields, const char *name); /* a string, even with U+0000; or NULL */
json_t *api_get_array(api_fields fields, const char *name);     /* or NULL */
api_fields api_get_object(api_fields fields, const char *name); /* with no fields, if absent */

/* The index of a string in `values`, which ends with NULL. */
int api_get_enum(api_fields fields, const char *name, const char *const *values, int fallback);

/* An item of the array `name`, which must be an object. */
api_fields api_get_item(api_fields fields, const char *name, size_t index);

/* Refuses a field that is absent or null. Returns whether there is no error. */
bool api_require(api_fields fields, const char *name);

/* For fields that are required. After an error they give "" and NULL. */
const char *api_require_string(api_fields fields, const char *name);
json_t *api_require_text(api_fields fields, const char *name);

/* `array`, which is the field `name` or an item of it, as token ids for mr_free(); or NULL. */
int32_t *api_token_ids(size_t *count, const json_t *array, const char *name, http_error *error);

/* ---- For adapters that translate a request --------------------------------------------------- */

/* Both take over the reference to `value`. NULL, a failed construction, is out of memory, unless
 * there is an error already. They return whether there is no error. */
bool api_set(api_fields fields, const char *name, json_t *value);
bool api_append(json_t *array, json_t *value, http_error *error);

/* Removes a field, and so frees what the getters gave for it. */
void api_remove(api_fields fields, const char *name);
