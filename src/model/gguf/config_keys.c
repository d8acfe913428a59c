#include "model/gguf/config_keys.h"

#include <float.h>
#include <math.h>

#include "base/error.h"
#include "model/families/layers.h"

/* Longer values are valid for no key, and are cut so that they cost little. */
enum { MAX_STRING = 200, MAX_ELEMENTS = MR_MAX_LAYERS + 1 };

static void note_no_memory(mr_gguf_keys *keys)
{
    if (keys->fault.status == MR_OK) (void)mr_fail_memory(&keys->fault);
}

void mr_keys_set(mr_gguf_keys *keys, json_t *object, const char *name, json_t *value)
{
    if (json_object_set_new_nocheck(object, name, value) != 0) note_no_memory(keys);
}

void mr_keys_append(mr_gguf_keys *keys, json_t *array, json_t *value)
{
    if (json_array_append_new(array, value) != 0) note_no_memory(keys);
}

/* ---- Values as JSON -------------------------------------------------------------------------- */

static json_t *string_as_json(mr_gguf_string string)
{
    json_t *value = NULL;
    mr_buffer text = {0};
    mr_json_append_string(&text, string.data, MR_MIN(string.length, (size_t)MAX_STRING));
    if (!text.failed) (void)mr_json_argument(&value, text.data, "", NULL);
    mr_buffer_release(&text);
    return value;
}

static json_t *element_as_json(const mr_gguf_value *value, size_t index, const uint8_t **cursor)
{
    if (value->kind == MR_GGUF_STRING) return string_as_json(mr_gguf_next_string(cursor));
    double number = mr_gguf_number_at(value, index);
    if (value->kind == MR_GGUF_BOOL) return json_boolean(number != 0);
    if (value->kind == MR_GGUF_INTEGER && fabs(number) < 0x1p53)
        return json_integer((json_int_t)number);
    return json_real(isfinite(number) ? number : DBL_MAX);
}

mr_config mr_keys_fetch(mr_gguf_keys *keys, const char *name)
{
    const mr_gguf_value *value = mr_gguf_find(keys->gguf, name);
    if (value && !json_object_get(keys->read, name)) {
        const uint8_t *cursor = value->data;
        json_t *json = value->is_array ? json_array() : element_as_json(value, 0, &cursor);
        for (size_t i = 0; value->is_array && i < value->count && i < MAX_ELEMENTS; i++)
            mr_keys_append(keys, json, element_as_json(value, i, &cursor));
        mr_keys_set(keys, keys->read, name, json);
    }
    return (mr_config){keys->read, .fault = &keys->fault};
}

/* ---- Reading --------------------------------------------------------------------------------- */

mr_name mr_keys_name(const mr_gguf_keys *keys, const char *key)
{
    return mr_make_name("%s.%s", keys->architecture, key);
}

const json_t *mr_keys_get(mr_gguf_keys *keys, const char *key)
{
    mr_name name = mr_keys_name(keys, key);
    return mr_config_get(mr_keys_fetch(keys, name.text), name.text);
}

void mr_keys_reject(mr_gguf_keys *keys, const char *key, const char *expected)
{
    mr_name name = mr_keys_name(keys, key);
    mr_config_reject(mr_keys_fetch(keys, name.text), name.text, expected);
}

void mr_keys_refuse(mr_gguf_keys *keys, const char *key, const char *remedy)
{
    mr_name name = mr_keys_name(keys, key);
    mr_config_refuse(mr_keys_fetch(keys, name.text), name.text, remedy);
}

static double number_of(const json_t *value)
{
    if (json_is_boolean(value)) return json_is_true(value);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

int32_t mr_keys_of_layer(mr_gguf_keys *keys, const char *key, int32_t layer, int32_t fallback)
{
    const json_t *value = mr_keys_get(keys, key);
    if (!value && fallback != MR_REQUIRED) return fallback;
    if (json_is_array(value) && json_array_size(value) == (size_t)keys->n_blocks)
        value = json_array_get(value, layer);
    double number = number_of(value);
    if (number >= 0 && number <= INT32_MAX && number == floor(number)) return (int32_t)number;
    mr_keys_reject(keys, key, "a whole number that is not negative, or one for each layer");
    return 1;
}

int32_t mr_keys_size(mr_gguf_keys *keys, const char *key, int32_t fallback, int32_t least)
{
    if (!mr_keys_get(keys, key) && fallback != MR_REQUIRED) return fallback;
    int32_t size = mr_keys_of_layer(keys, key, 0, fallback);
    for (int32_t layer = 1; layer < keys->n_blocks; layer++)
        if (mr_keys_of_layer(keys, key, layer, fallback) != size)
            mr_keys_refuse(keys, key, "all layers must have the same");
    if (size < least) mr_keys_reject(keys, key, mr_make_name("at least %d", least).text);
    return MR_MAX(size, least);
}

double mr_keys_number(mr_gguf_keys *keys, const char *key, double fallback)
{
    mr_name name = mr_keys_name(keys, key);
    return mr_config_number(mr_keys_fetch(keys, name.text), name.text, fallback);
}

void mr_keys_expect(mr_gguf_keys *keys, const char *key, double value)
{
    const json_t *found = mr_keys_get(keys, key);
    if (!found || number_of(found) == value) return;
    mr_name remedy = json_is_boolean(found)
                         ? mr_make_name("it must be %s", value != 0 ? "true" : "false")
                         : mr_make_name("it must be %.9g", value);
    mr_keys_refuse(keys, key, remedy.text);
}

void mr_keys_refuse_unread(mr_gguf_keys *keys, const char *opening)
{
    size_t count;
    const mr_gguf_value *values = mr_gguf_values(keys->gguf, &count);
    for (size_t i = 0; i < count && keys->fault.status == MR_OK; i++) {
        const char *name = values[i].key;
        if (strncmp(name, opening, strlen(opening)) == 0 && !json_object_get(keys->read, name))
            mr_config_refuse(mr_keys_fetch(keys, name), name,
                             "the model may give other answers without it");
    }
}
