#include "server/fields.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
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
                                      MR_JSON_REQUEST, &err);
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

/* Paths are a few names deep, and only for messages, so one that is too long is cut. */
static void join_path(char *out, size_t size, const char *parent, const char *name)
{
    if (snprintf(out, size, "%s%s%s", parent, *parent && *name ? "." : "", name) < 0) *out = '\0';
}

bool api_refuse(api_fields fields, const char *name, const char *format, ...)
{
    http_error *error = fields.error;
    if (error->status) return false;
    char words[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(words, sizeof words, format, arguments);
    va_end(arguments);
    join_path(error->path, sizeof error->path, fields.path, name ? name : "");
    return http_fail(error, 400, error->path, "%s %s", error->path, words);
}

json_t *api_get(api_fields fields, const char *name)
{
    return mr_json_field(fields.object, name);
}

bool api_get_bool(api_fields fields, const char *name, bool fallback)
{
    json_t *value = api_get(fields, name);
    if (json_is_boolean(value)) return json_is_true(value);
    if (value) api_refuse(fields, name, "must be true or false");
    return fallback;
}

double api_get_number(api_fields fields, const char *name, double fallback, double least,
                      double most)
{
    json_t *value = api_get(fields, name);
    double number = json_number_value(value);
    if (json_is_number(value) && number >= least && number <= most) return number;
    if (value) api_refuse(fields, name, "must be a number from %g to %g", least, most);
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
        api_refuse(fields, name, "must be an integer");
    else if (value && most == INT64_MAX)
        api_refuse(fields, name, "must be an integer of at least %lld", (long long)least);
    else if (value)
        api_refuse(fields, name, "must be an integer from %lld to %lld", (long long)least,
                   (long long)most);
    return fallback;
}

const char *api_get_string(api_fields fields, const char *name)
{
    const json_t *value = api_get(fields, name);
    const char *text = json_string_value(value);
    if (text && strlen(text) == json_string_length(value)) return text;
    if (value) api_refuse(fields, name, "must be a string without U+0000");
    return NULL;
}

json_t *api_get_text(api_fields fields, const char *name)
{
    json_t *value = api_get(fields, name);
    if (json_is_string(value)) return value;
    if (value) api_refuse(fields, name, "must be a string");
    return NULL;
}

json_t *api_get_array(api_fields fields, const char *name)
{
    json_t *value = api_get(fields, name);
    if (json_is_array(value)) return value;
    if (value) api_refuse(fields, name, "must be an array");
    return NULL;
}

static api_fields enter(api_fields parent, const char *name, json_t *value)
{
    api_fields child = {.object = json_is_object(value) ? value : NULL, .error = parent.error};
    join_path(child.path, sizeof child.path, parent.path, name);
    if (value && !child.object) api_refuse(child, NULL, "must be an object");
    return child;
}

api_fields api_get_object(api_fields fields, const char *name)
{
    return enter(fields, name, api_get(fields, name));
}

int api_get_enum(api_fields fields, const char *name, const char *const *values, int fallback)
{
    const char *text = api_get_string(fields, name);
    if (!text) return fallback;
    for (int i = 0; values[i]; i++)
        if (!strcmp(text, values[i])) return i;

    mr_buffer list = {0};
    for (int i = 0; values[i]; i++)
        mr_buffer_printf(&list, "%s\"%s\"", !i ? "" : values[i + 1] ? ", " : " or ", values[i]);
    if (list.failed)
        http_fail_memory(fields.error);
    else
        api_refuse(fields, name, "must be %s, not \"%.60s\"", list.data, text);
    mr_buffer_release(&list);
    return fallback;
}

api_fields api_get_item(api_fields fields, const char *name, size_t index)
{
    char indexed[sizeof fields.path];
    snprintf(indexed, sizeof indexed, "%s[%zu]", name, index);
    return enter(fields, indexed, json_array_get(api_get(fields, name), index));
}

bool api_require(api_fields fields, const char *name)
{
    if (!api_get(fields, name)) api_refuse(fields, name, "is required");
    return !fields.error->status;
}

const char *api_require_string(api_fields fields, const char *name)
{
    const char *text = api_require(fields, name) ? api_get_string(fields, name) : NULL;
    return text ? text : "";
}

json_t *api_require_text(api_fields fields, const char *name)
{
    return api_require(fields, name) ? api_get_text(fields, name) : NULL;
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

bool api_set(api_fields fields, const char *name, json_t *value)
{
    if (json_object_set_new(fields.object, name, value)) http_fail_memory(fields.error);
    return !fields.error->status;
}

bool api_append(json_t *array, json_t *value, http_error *error)
{
    if (json_array_append_new(array, value)) http_fail_memory(error);
    return !error->status;
}

void api_remove(api_fields fields, const char *name)
{
    json_object_del(fields.object, name);
}
