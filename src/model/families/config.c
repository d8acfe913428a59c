#include "model/families/config.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"

/* The key as this config spells it, or would. */
static const char *own_key(mr_config config, const char *key)
{
    for (const mr_spelling *next = config.keys; next && next->usual; next++)
        if (strcmp(key, next->usual) == 0 &&
            (mr_json_field(config.values, next->stored) || !mr_json_field(config.values, key)))
            return next->stored;
    return key;
}

static void record(mr_config config, mr_status status, const char *key, const char *joint,
                   const char *detail)
{
    if (config.fault->status != MR_OK) return;
    key = own_key(config, key);
    const json_t *value = json_object_get(config.values, key);
    char *text = mr_json_quote(value);
    if (value && !text)
        (void)mr_fail_memory(config.fault);
    else
        mr_error_set(config.fault, status, "%s is %.200s%s%s", key, text ? text : "missing", joint,
                     detail);
    mr_free(text);
}

void mr_config_reject(mr_config config, const char *key, const char *expected)
{
    record(config, MR_ERR_FORMAT, key, ", but should be ", expected);
}

void mr_config_refuse(mr_config config, const char *key, const char *remedy)
{
    record(config, MR_ERR_UNSUPPORTED, key, ", which is not supported; ", remedy);
}

const json_t *mr_config_get(mr_config config, const char *key)
{
    return mr_json_field(config.values, own_key(config, key));
}

bool mr_config_flag(mr_config config, const char *key, bool fallback)
{
    const json_t *value = mr_config_get(config, key);
    if (json_is_boolean(value)) return json_is_true(value);
    if (value) mr_config_reject(config, key, "true or false");
    return fallback;
}

const char *mr_config_string(mr_config config, const char *key, const char *fallback)
{
    const json_t *value = mr_config_get(config, key);
    if (json_is_string(value)) return json_string_value(value);
    if (value) mr_config_reject(config, key, "a string");
    return fallback;
}

mr_config mr_config_section(mr_config config, const char *key)
{
    const json_t *value = mr_config_get(config, key);
    if (value && !json_is_object(value)) mr_config_reject(config, key, "an object");
    return (mr_config){value, config.fault, NULL};
}

int32_t mr_config_integer(mr_config config, const char *key, int32_t fallback, int32_t least,
                          int32_t most)
{
    const json_t *value = mr_config_get(config, key);
    if (!value && fallback != MR_REQUIRED) return fallback;
    double number = json_number_value(value);
    if (json_is_number(value) && number == floor(number) && number >= least && number <= most)
        return (int32_t)number;
    char expected[64];
    snprintf(expected, sizeof expected, "a whole number from %d to %d", least, most);
    mr_config_reject(config, key, expected);
    return least;
}

static double read_number(mr_config config, const char *key, double fallback, double least,
                          const char *expected)
{
    const json_t *value = mr_config_get(config, key);
    if (!value && fallback != MR_REQUIRED) return fallback;
    double number = json_number_value(value);
    if (json_is_number(value) && number >= least && number <= FLT_MAX) return number;
    mr_config_reject(config, key, expected);
    return 1;
}

double mr_config_number(mr_config config, const char *key, double fallback)
{
    return read_number(config, key, fallback, 0, "a finite number that is not negative");
}

double mr_config_positive(mr_config config, const char *key, double fallback)
{
    return read_number(config, key, fallback, FLT_MIN, "a finite number above zero");
}

const char *mr_config_name_at(mr_config config, const char *key, int32_t layer)
{
    const char *name = json_string_value(json_array_get(mr_config_get(config, key), layer));
    if (!name) mr_config_reject(config, key, "a list with a name for each layer");
    return name ? name : "";
}

double mr_config_number_at(mr_config config, const char *key, int32_t layer)
{
    const json_t *item = json_array_get(mr_config_get(config, key), layer);
    if (json_is_number(item) && fabs(json_number_value(item)) <= FLT_MAX)
        return json_number_value(item);
    mr_config_reject(config, key, "a list with a number for each layer");
    return 1;
}

bool mr_config_lists(mr_config config, const char *key, int32_t layer, bool fallback)
{
    const json_t *list = mr_config_get(config, key);
    bool valid = json_is_array(list), found = false;
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        valid &= json_is_integer(item);
        found |= json_integer_value(item) == layer;
    }
    if (list && !valid) mr_config_reject(config, key, "a list of layers");
    return list ? found : fallback;
}
