/* Typed getters for the fields of a JSON request body, for any adapter.
 *
 * A field that is absent or null gives the fallback. So does an invalid one, after a 400 that names
 * it has been recorded. The error keeps the name, so names must be static strings. */
#pragma once

#include "base/json.h"
#include "server/http/error.h"

typedef struct api_fields {
    json_t *object;
    http_error *error;
} api_fields;

/* The body as a JSON object for json_decref(); or NULL, with an error. */
json_t *api_parse_body(const mr_buffer *body, http_error *error);

json_t *api_get(api_fields fields, const char *name); /* of any type, or NULL */
bool api_get_bool(api_fields fields, const char *name, bool fallback);
double api_get_number(api_fields fields, const char *name, double fallback, double least,
                      double most);
int64_t api_get_int(api_fields fields, const char *name, int64_t fallback, int64_t least,
                    int64_t most);
const char *api_get_string(api_fields fields, const char *name); /* or NULL */
api_fields api_get_object(api_fields fields, const char *name);  /* with no fields, if absent */

/* `array`, which is the field `name` or an item of it, as token ids for mr_free(); or NULL. */
int32_t *api_token_ids(size_t *count, const json_t *array, const char *name, http_error *error);
