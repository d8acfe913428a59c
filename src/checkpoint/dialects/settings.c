#include "checkpoint/dialects/settings.h"

#include <stdio.h>
#include <strings.h>

#include "base/error.h"
#include "base/memory.h"

const char *mr_setting_text(const json_t *settings, const char *key, const char *absent)
{
    const json_t *value = mr_json_field(settings, key);
    return !value ? absent : json_is_string(value) ? json_string_value(value) : "";
}

static int32_t small_integer(const json_t *value)
{
    json_int_t integer = json_integer_value(value);
    return integer > -(1 << 30) && integer < 1 << 30 ? integer : 0;
}

int32_t mr_setting_integer(const json_t *settings, const char *key, int32_t absent)
{
    const json_t *value = mr_json_field(settings, key);
    return value ? small_integer(value) : absent;
}

bool mr_setting_flag(const json_t *settings, const char *key, bool absent)
{
    const json_t *value = mr_json_field(settings, key);
    return value ? json_is_true(value) : absent;
}

bool mr_setting_block(int32_t *rows, int32_t *columns, const json_t *settings, const char *key)
{
    const json_t *pair = mr_json_field(settings, key);
    int32_t first = small_integer(json_array_get(pair, 0));
    int32_t second = small_integer(json_array_get(pair, 1));
    if (json_array_size(pair) != 2 || first <= 0 || second <= 0) return false;
    *rows = first;
    *columns = second;
    return true;
}

bool mr_is_one_of(const char *word, const char *words)
{
    while (*words) {
        size_t length = strcspn(words, ",");
        if (strlen(word) == length && strncasecmp(word, words, length) == 0) return true;
        words += length + strspn(words + length, ", ");
    }
    return false;
}

mr_status mr_refuse_setting(const json_t *settings, const char *key, const char *supported,
                            mr_error *err)
{
    char *value = mr_json_print(json_object_get(settings, key), 0);
    mr_error_set(err, MR_ERR_UNSUPPORTED, "%s %.200s is not supported (supported: %s)", key,
                 value ? value : "null", supported);
    mr_free(value);
    return MR_ERR_UNSUPPORTED;
}

mr_status mr_check_choice(const json_t *settings, const char *key, const char *choices,
                          mr_error *err)
{
    const json_t *value = mr_json_field(settings, key);
    char number[16];
    snprintf(number, sizeof number, "%d", small_integer(value));
    /* Numbers and words never share a list, and "4" is not 4. */
    bool numeric = *choices >= '0' && *choices <= '9';
    if (!value || mr_is_one_of(numeric ? number : mr_setting_text(settings, key, ""), choices))
        return MR_OK;
    return mr_refuse_setting(settings, key, choices, err);
}

mr_status mr_check_group_size(const json_t *settings, const char *key, mr_error *err)
{
    int32_t size = mr_setting_integer(settings, key, -1);
    if (size > 0 || size == -1) return MR_OK;
    return mr_refuse_setting(settings, key, "a positive integer, or -1 for a whole row", err);
}
