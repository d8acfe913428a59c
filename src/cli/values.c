#include "cli/values.h"

#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"

void cli_require_memory(bool succeeded)
{
    if (succeeded) return;
    fputs("millrace: out of host memory\n", stderr);
    exit(CLI_FAILURE);
}

/* ---- Numbers and words ----------------------------------------------------------------------- */

static double upper_limit(const cli_option *option)
{
    return option->max != 0 ? option->max : option->integer ? (double)INT32_MAX : FLT_MAX;
}

/* As in vLLM, 4k is 4,000 and 4K is 4,096; and so for m and M. */
static double read_tokens(const char *text, char **end)
{
    static const char UNITS[] = "kKmM";
    static const double FACTORS[] = {1e3, 0x1p10, 1e6, 0x1p20};
    size_t length = strspn(text, "0123456789.");
    const char *unit = text[length] ? strchr(UNITS, text[length]) : NULL;
    if (!unit) return (double)strtoll(text, end, 10);
    double number = strtod(text, end);
    if (length && *end == text + length) ++*end;
    return round(number * FACTORS[unit - UNITS]);
}

static bool read_number(const cli_option *option, const char *text)
{
    char *end;
    if (option->integer && option->zero && cli_read_choice(&(int){0}, option->zero, text)) {
        *option->integer = 0;
        return true;
    }
    double number = option->tokens    ? read_tokens(text, &end)
                    : option->integer ? (double)strtoll(text, &end, 10)
                                      : strtod(text, &end);
    if (end == text || *end || !(number >= option->min && number <= upper_limit(option)))
        return false;
    if (option->integer)
        *option->integer = (int32_t)number;
    else
        *option->real = (float)number;
    return true;
}

int32_t cli_read_numbers(int32_t *numbers, int32_t capacity, const char *text, int32_t min,
                         int32_t max)
{
    for (int32_t count = 0; count < capacity;) {
        char *end;
        long long number = strtoll(text, &end, 10);
        if (end == text || number < min || number > max || (*end && *end != ',')) break;
        numbers[count++] = (int32_t)number;
        if (!*end) return count;
        text = end + 1;
    }
    return 0;
}

static bool read_seed(uint64_t *seed, const char *text)
{
    char *end;
    errno = 0;
    *seed = strtoull(text, &end, 10); /* a negative one wraps round */
    return end != text && !*end && errno == 0;
}

static bool read_bytes(uint64_t *bytes, const char *text)
{
    static const char units[] = "KMGT";
    char *end;
    double number = strtod(text, &end);
    if (!isdigit((unsigned char)*text) && *text != '.') return false;
    end += strspn(end, " ");
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) {
        number *= (double)((uint64_t)1 << 10 * (unit - units + 1));
        end += 1 + (end[1] == 'i' || end[1] == 'I');
    }
    end += *end == 'B' || *end == 'b';
    if (*end || !(number >= 1 && number < 0x1p62)) return false;
    *bytes = (uint64_t)number;
    return true;
}

bool cli_read_choice(int *choice, const char *words, const char *text)
{
    for (int place = 0; *words; place++) {
        size_t length = strcspn(words, "|");
        if (strlen(text) == length && !strncasecmp(words, text, length)) {
            *choice = place;
            return true;
        }
        words += length + (words[length] == '|');
    }
    return false;
}

/* ---- JSON ------------------------------------------------------------------------------------ */

/* NULL if it is not JSON. */
static json_t *parse(const char *text)
{
    json_t *value;
    cli_require_memory(mr_json_argument(&value, text, "", NULL) != MR_ERR_MEMORY);
    return value;
}

bool cli_read_member(const cli_option *option, const char *keys, size_t length, const char *text)
{
    json_t *value = parse(text);
    if (!value && !strchr("{[", *text)) value = json_string(text);
    for (int depth = 0; value; depth++) { /* from the innermost key outwards */
        const char *dot = memrchr(keys, '.', length), *key = dot ? dot + 1 : keys;
        size_t key_length = keys + length - key;
        json_t *inner = value;
        value = key_length && depth < MR_JSON_MAX_DEPTH ? json_pack("{s%O}", key, key_length, inner)
                                                        : NULL;
        json_decref(inner);
        if (!dot) break;
        length = dot - keys;
    }
    if (value) cli_require_memory(!json_object_update_recursive(*option->json, value));
    bool valid = value;
    json_decref(value);
    return valid;
}

static bool read_object(const cli_option *option, const char *text)
{
    json_t *value = parse(text);
    bool valid = json_is_object(value);
    if (valid) cli_require_memory(!json_object_update_recursive(*option->json, value));
    json_decref(value);
    return valid;
}

/* ---- Any option ------------------------------------------------------------------------------ */

bool cli_read_value(const cli_option *option, const char *text)
{
    if (option->integer || option->real) return read_number(option, text);
    if (option->seed) return read_seed(option->seed, text);
    if (option->bytes) return read_bytes(option->bytes, text);
    if (option->choice) return cli_read_choice(option->choice, option->value, text);
    if (option->member)
        return cli_read_member(option, option->member, strlen(option->member), text);
    if (option->json) return read_object(option, text);
    if (option->text) *option->text = text;
    cli_list *list = option->list;
    if (list) {
        cli_require_memory(mr_reserve(&list->items, &list->capacity, list->count + 1));
        list->items[list->count++] = text;
    }
    return true;
}

void cli_describe_value(char *words, size_t size, const cli_option *option)
{
    const char *number = option->integer ? "a whole number" : "a number";
    if (option->choice)
        snprintf(words, size, "one of %s", option->value);
    else if (option->json)
        snprintf(words, size, "a JSON object such as '{\"key\": false}', in quotes");
    else if (option->bytes)
        snprintf(words, size, "a size such as 8G or 512M");
    else if (option->seed)
        snprintf(words, size, "a whole number of at most 64 bits");
    else if (option->real && option->max == 0)
        snprintf(words, size, "%s of at least %.10g", number, option->min);
    else
        snprintf(words, size, "%s from %.10g to %.10g", number, option->min, upper_limit(option));
}
