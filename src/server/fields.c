#include "server/fields.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "base/utf8.h"

json_t *api_parse_body(const mr_buffer *body, http_error *error)
{
    const char *text = body->length ? body->data : "";
    size_t start = strncmp(text, "\xEF\xBB\xBF", 3) ? 0 : 3; /* a byte-order mark */
    json_t *value;
    mr_error err;
    mr_status status = mr_json_decode(&value, text + start, body->length - start, "the body",
                                      JSON_DECODE_ANY, &err);
    if (json_is_object(value)) return value;
    /* Compressed data and UTF-16 both stop being UTF-8 text within two bytes. */
    if (body->length >= 2 && mr_utf8_valid_length(text, strlen(text)) < 2)
        http_fail(
            error, 400, NULL,
            "the body is not UTF-8 text; it may be compressed with gzip, or UTF-16. Send plain "
            "JSON in UTF-8");
    if (http_check(error, status, NULL, &err))
        http_fail(error, 400, NULL, "the body must be a JSON object");
    json_decref(value);
    return NULL;
}

json_t *api_get(api_fields fields, const char *name)
{
    return mr_json_field(fields.object, name);
}

bool api_get_bool(api_fields fields, const char *name, bool fallback)
{
    json_t *value = api_get(fields, name);
    if (json_is_boolean(value)) return json_is_true(value);
    if (value) http_fail(fields.error, 400, name, "%s must be true or false", name);
    return fallback;
}

double api_get_number(api_fields fields, const char *name, double fallback, double least,
                      double most)
{
    json_t *value = api_get(fields, name);
    double number = json_number_value(value);
    if (json_is_number(value) && number >= least && number <= most) return number;
    if (value)
        http_fail(fields.error, 400, name, "%s must be a number from %g to %g", name, least, most);
    return fallback;
}

int64_t api_get_int(api_fields fields, const char *name, int64_t fallback, int64_t least,
                    int64_t most)
{
    json_t *value = api_get(fields, name);
    double real = json_real_value(value);
    bool whole = json_is_real(value) && real == floor(real) && fabs(real) <= 0x1p53; /* as 16.0 */
    int64_t number = whole ? (int64_t)real : json_integer_value(value);
    if ((whole || json_is_integer(value)) && number >= least && number <= most) return number;
    if (value && most == INT64_MAX && least == INT64_MIN)
        http_fail(fields.error, 400, name, "%s must be an integer", name);
    else if (value && most == INT64_MAX)
        http_fail(fields.error, 400, name, "%s must be an integer of at least %lld", name,
                  (long long)least);
    else if (value)
        http_fail(fields.error, 400, name, "%s must be an integer from %lld to %lld", name,
                  (long long)least, (long long)most);
    return fallback;
}

const char *api_get_string(api_fields fields, const char *name)
{
    const json_t *value = api_get(fields, name);
    const char *text = json_string_value(value);
    if (text && strlen(text) == json_string_length(value)) return text;
    if (value) http_fail(fields.error, 400, name, "%s must be a string without U+0000", name);
    return NULL;
}

api_fields api_get_object(api_fields fields, const char *name)
{
    json_t *value = api_get(fields, name);
    if (value && !json_is_object(value))
        http_fail(fields.error, 400, name, "%s must be an object", name);
    return (api_fields){json_is_object(value) ? value : NULL, fields.error};
}

int32_t *api_token_ids(size_t *count, const json_t *array, const char *name, http_error *error)
{
    *count = json_array_size(array);
    int32_t *ids = mr_alloc(*count, sizeof *ids);
    if (!ids) http_fail_memory(error);
    if (!json_is_array(array))
        http_fail(error, 400, name, "%s must be an array of token ids", name);
    for (size_t i = 0; ids && i < *count && !error->status; i++) {
        const json_t *id = json_array_get(array, i);
        ids[i] = json_integer_value(id);
        if (!json_is_integer(id) || ids[i] < 0 || ids[i] != json_integer_value(id))
            http_fail(error, 400, name, "item %zu of %s is not a token id", i, name);
    }
    if (!error->status) return ids;
    mr_free(ids);
    return NULL;
}
