#include "text/constraint/scalars.h"

#include <string.h>

#include "base/buffer.h"
#include "text/constraint/spelling.h"

static const mr_range ANY_LENGTH = {0, MR_UNBOUNDED};

/* Where the rule that `key` describes is kept; it is negative at first. Releases the key. Schemas
 * repeat the same few formats and ranges, each of which takes up to thousands of nodes. */
static int32_t *recall(mr_schema_compiler *compiler, mr_buffer *key)
{
    int32_t number = key->failed ? -1 : mr_intern(&compiler->scalars, key->data, key->length);
    mr_buffer_release(key);
    if (number >= 0) return &compiler->scalars.items[number].value;
    mr_grammar_fail_memory(compiler->grammar);
    return NULL;
}

int32_t mr_scalar_number(mr_schema_compiler *compiler, mr_number_limits limits)
{
    mr_buffer key = {0};
    mr_buffer_printf(&key, "%La %La %La %d", limits.low, limits.high, limits.multiple,
                     limits.integer);
    int32_t *rule = recall(compiler, &key);
    if (rule && *rule < 0) *rule = mr_number_rule(compiler->grammar, limits);
    return rule ? *rule : MR_DEAD;
}

/* Patterns may be absent, which is -1. */
static int32_t both(mr_patterns *patterns, int32_t first, int32_t second)
{
    return first < 0 ? second : mr_pattern_intersect(patterns, first, second, ANY_LENGTH);
}

static int32_t write_string(mr_schema_compiler *compiler, const mr_conjunction *all,
                            const mr_notation *notation, int32_t pattern)
{
    mr_patterns *patterns = &compiler->patterns;
    for (int i = 0; i < all->count; i++) {
        const json_t *regex = json_object_get(all->schemas[i], "pattern");
        const char *format = json_string_value(json_object_get(all->schemas[i], "format"));
        if (regex)
            pattern = both(patterns, pattern,
                           mr_pattern_from_regex(patterns, json_string_value(regex),
                                                 json_string_length(regex)));
        if (format) pattern = both(patterns, pattern, mr_pattern_from_format(patterns, format));
    }
    if (notation->raw_strings)
        pattern = both(patterns, pattern, mr_pattern_without(patterns, notation->terminator));

    mr_range length = mr_conjunction_range(all, "minLength", "maxLength");
    int32_t close = mr_notation_quote(compiler->grammar, notation, MR_RETURN);
    int32_t text = pattern < 0
                       ? mr_spell_any_text(patterns, length, close)
                       : mr_spell_pattern(patterns, pattern, length, !notation->raw_strings, close);
    return mr_notation_quote(compiler->grammar, notation, text);
}

int32_t mr_scalar_string(mr_schema_compiler *compiler, const mr_conjunction *all,
                         const mr_notation *notation)
{
    mr_range length = mr_conjunction_range(all, "minLength", "maxLength");
    mr_buffer key = {0};
    mr_buffer_printf(&key, "%p %d %d", (const void *)notation, length.low, length.high);
    for (int i = 0; i < 2 * all->count; i++) {
        const json_t *text = json_object_get(all->schemas[i / 2], i % 2 ? "format" : "pattern");
        if (!text) continue;
        mr_buffer_printf(&key, " %d %zu ", i % 2, json_string_length(text));
        mr_buffer_append(&key, json_string_value(text), json_string_length(text));
    }
    int32_t *rule = recall(compiler, &key);
    if (rule && *rule < 0) *rule = write_string(compiler, all, notation, -1);
    return rule ? *rule : MR_DEAD;
}

int32_t mr_scalar_member(mr_schema_compiler *compiler, const mr_notation *notation, int32_t key,
                         int32_t rule, int32_t next)
{
    mr_grammar *g = compiler->grammar;
    next = mr_grammar_call(g, rule, mr_grammar_text(g, notation->after_value, next));
    if (notation->spaced) next = mr_grammar_call(g, compiler->space, next);
    next = mr_grammar_call(g, key, mr_grammar_text(g, notation->after_key, next));
    return mr_grammar_text(g, notation->before_key, next);
}

static int32_t write_literal(mr_schema_compiler *compiler, const mr_notation *notation,
                             const json_t *value);

/* An array or object. It goes front to back, as jansson's objects do, through labels. */
static int32_t write_container(mr_schema_compiler *compiler, const mr_notation *notation,
                               json_t *value)
{
    mr_grammar *g = compiler->grammar;
    bool object = json_is_object(value);
    int32_t space = !object || notation->spaced ? compiler->space : MR_RETURN;
    int32_t at = mr_grammar_label(g), start = mr_grammar_text(g, object ? notation->open : "[", at);
    void *entry = json_object_iter(value);
    for (size_t i = 0; entry || i < json_array_size(value); i++) {
        int32_t after = mr_grammar_label(g), part;
        if (object) {
            const char *name = json_object_iter_key(entry);
            int32_t key = mr_spell_literal(g, name, strlen(name), !notation->raw_keys, MR_RETURN);
            int32_t rule = write_literal(compiler, notation->inner, json_object_iter_value(entry));
            part = mr_scalar_member(compiler, notation, key, rule, after);
            entry = json_object_iter_next(value, entry);
        } else {
            int32_t rule = write_literal(compiler, notation->inner, json_array_get(value, i));
            part = mr_grammar_call(g, rule, after);
        }
        const char *comma = !i ? "" : object ? notation->comma : ",";
        mr_grammar_link(g, at, mr_grammar_text(g, comma, mr_grammar_call(g, space, part)));
        at = after;
    }
    int32_t close = mr_grammar_text(g, object ? notation->close : "]", MR_RETURN);
    mr_grammar_link(g, at, mr_grammar_call(g, space, close));
    return start;
}

static int32_t write_literal(mr_schema_compiler *compiler, const mr_notation *notation,
                             const json_t *value)
{
    mr_grammar *g = compiler->grammar;
    if (json_is_object(value) || json_is_array(value))
        return write_container(compiler, notation, (json_t *)value);
    if (json_is_string(value)) {
        const char *text = json_string_value(value);
        if (notation->raw_strings && strstr(text, notation->terminator)) return MR_DEAD;
        int32_t close = mr_notation_quote(g, notation, MR_RETURN);
        return mr_notation_quote(
            g, notation,
            mr_spell_literal(g, text, json_string_length(value), !notation->raw_strings, close));
    }
    if (json_is_number(value)) {
        char digits[32];
        mr_number_print(digits, mr_number_of(value));
        return mr_grammar_text(g, digits, MR_RETURN);
    }
    const char *word = json_is_null(value) ? "null" : json_is_true(value) ? "true" : "false";
    return mr_grammar_text(g, word, MR_RETURN);
}

static const char *find_any(const mr_conjunction *all, const char *const *keywords)
{
    while (*keywords && !mr_conjunction_find(all, *keywords)) keywords++;
    return *keywords;
}

int32_t mr_scalar_constant(mr_schema_compiler *compiler, const mr_conjunction *all,
                           const mr_notation *notation, const json_t *value)
{
    static const char *const OF_STRINGS[] = {"pattern", "format", "minLength", "maxLength", NULL};
    static const char *const OF_ARRAYS[] = {"items", "prefixItems", "minItems", "maxItems", NULL};
    static const char *const OF_OBJECTS[] = {"properties", "required", "additionalProperties",
                                             NULL};

    if (json_is_string(value) && find_any(all, OF_STRINGS))
        return write_string(compiler, all, notation,
                            mr_pattern_literal(&compiler->patterns, json_string_value(value),
                                               json_string_length(value)));
    if (json_is_number(value)) {
        mr_number_limits limits = mr_conjunction_limits(all);
        long double number = mr_number_of(value);
        if (number < limits.low || number > limits.high) return MR_DEAD;
        limits.low = limits.high = number;
        if (limits.multiple) return mr_scalar_number(compiler, limits);
    }
    const char *sibling = json_is_array(value)    ? find_any(all, OF_ARRAYS)
                          : json_is_object(value) ? find_any(all, OF_OBJECTS)
                                                  : NULL;
    if (sibling)
        return mr_grammar_fail(compiler->grammar, MR_ERR_UNSUPPORTED,
                               "\"%s\" cannot be enforced on the values of \"const\" or \"enum\"",
                               sibling);
    return write_literal(compiler, notation, value);
}
