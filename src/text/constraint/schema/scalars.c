#include "text/constraint/schema/scalars.h"

#include <string.h>

#include "base/buffer.h"
#include "base/numbers.h"
#include "text/constraint/ambiguity.h"
#include "text/constraint/schema/quoted.h"

/* The memo slot for the rule that `key` describes; negative until it is set. Releases the key.
 * Schemas repeat the same few formats and ranges, and each takes up to thousands of nodes. */
static int32_t *memo_slot(mr_schema_compiler *compiler, mr_buffer *key)
{
    int32_t number = key->failed ? -1 : mr_intern(&compiler->scalars, key->data, key->length);
    mr_buffer_release(key);
    if (number >= 0) return &compiler->scalars.items[number].value;
    mr_grammar_fail_memory(compiler->grammar);
    return NULL;
}

int32_t mr_scalar_number(mr_schema_compiler *compiler, mr_number_limits limits)
{
    mr_grammar *g = compiler->grammar;
    mr_buffer key = {0};
    mr_buffer_printf(&key, "%La %La %La %d", limits.low, limits.high, limits.multiple,
                     limits.integer);
    int32_t *rule = memo_slot(compiler, &key);
    if (rule && *rule < 0)
        *rule = mr_ambiguity_add_cost(g, MR_COST_NUMBER, mr_number_rule(g, limits));
    return rule ? mr_grammar_call(g, *rule, MR_RETURN) : MR_DEAD;
}

static mr_pattern both(mr_patterns *patterns, mr_pattern first, mr_pattern second)
{
    return first.start < 0 ? second : mr_pattern_intersect(patterns, first, second, MR_ANY_LENGTH);
}

/* The intersection of every "pattern" and "format", or MR_ANY_TEXT. `length` is not applied here;
 * it only affects the choice between a DFA and an NFA. */
static mr_pattern pattern_of(mr_patterns *patterns, const mr_conjunction *all, mr_range length)
{
    mr_pattern pattern = MR_ANY_TEXT;
    int32_t copies = MR_MAX(length.high == MR_UNBOUNDED ? length.low : length.high, 1);
    for (int i = 0; i < all->count; i++) {
        const json_t *regex = json_object_get(all->schemas[i], "pattern");
        const char *format = json_string_value(json_object_get(all->schemas[i], "format"));
        mr_slice text = mr_json_slice(regex);
        if (regex) pattern = both(patterns, pattern, mr_pattern_from_regex(patterns, text, copies));
        if (format)
            pattern = both(patterns, pattern, mr_pattern_from_format(patterns, format, copies));
    }
    return pattern;
}

int32_t mr_scalar_string(mr_schema_compiler *compiler, const mr_conjunction *all)
{
    mr_range length = mr_conjunction_range(all, "minLength", "maxLength");
    mr_buffer key = {0};
    mr_buffer_printf(&key, "%d %d", length.low, length.high);
    for (int i = 0; i < 2 * all->count; i++) {
        const json_t *text = json_object_get(all->schemas[i / 2], i % 2 ? "format" : "pattern");
        if (!text) continue;
        mr_buffer_printf(&key, " %d %zu ", i % 2, json_string_length(text));
        mr_slice_append(&key, mr_json_slice(text));
    }
    mr_grammar_count_steps(compiler->grammar, key.length / 16);
    int32_t *rule = memo_slot(compiler, &key);
    if (!rule) return MR_DEAD;
    if (*rule < 0) {
        mr_patterns *patterns = &compiler->patterns;
        mr_pattern pattern = pattern_of(patterns, all, length);
        *rule = pattern.start < 0 ? mr_quoted_any_text(patterns, length, MR_RETURN)
                                  : mr_quoted_pattern(patterns, pattern, length, MR_RETURN);
    }
    return mr_grammar_call(compiler->grammar, *rule, MR_RETURN);
}

static int32_t write_literal(mr_schema_compiler *compiler, const json_t *value);

/* A constant array or object. jansson iterates only forwards, so this builds forwards, using
 * labels. */
static int32_t write_container(mr_schema_compiler *compiler, json_t *value)
{
    mr_grammar *g = compiler->grammar;
    bool object = json_is_object(value);
    int32_t at = mr_grammar_label(g), start = mr_grammar_text(g, object ? "{" : "[", at);
    void *entry = json_object_iter(value);
    for (size_t i = 0; entry || i < json_array_size(value); i++) {
        const json_t *item = object ? json_object_iter_value(entry) : json_array_get(value, i);
        int32_t after = mr_grammar_label(g);
        int32_t part =
            mr_schema_space(compiler, mr_grammar_call(g, write_literal(compiler, item), after));
        if (object) {
            const char *name = json_object_iter_key(entry);
            part = mr_quoted_literal(g, name, strlen(name), mr_grammar_text(g, ":", part));
            part = mr_schema_space(compiler, part);
            entry = json_object_iter_next(value, entry);
        }
        mr_grammar_link(g, at, mr_grammar_text(g, i ? "," : "", part));
        at = after;
    }
    mr_grammar_link(g, at,
                    mr_schema_space(compiler, mr_grammar_text(g, object ? "}" : "]", MR_RETURN)));
    return start;
}

static int32_t write_literal(mr_schema_compiler *compiler, const json_t *value)
{
    mr_grammar *g = compiler->grammar;
    if (json_is_object(value) || json_is_array(value))
        return write_container(compiler, (json_t *)value);
    if (json_is_string(value))
        return mr_quoted_literal(g, json_string_value(value), json_string_length(value), MR_RETURN);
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
                           const json_t *value)
{
    static const char *const OF_STRINGS[] = {"pattern", "format", "minLength", "maxLength", NULL};
    static const char *const OF_ARRAYS[] = {"items", "prefixItems", "minItems", "maxItems", NULL};
    static const char *const OF_OBJECTS[] = {"properties", "required", "additionalProperties",
                                             NULL};

    if (json_is_string(value) && find_any(all, OF_STRINGS) &&
        !mr_pattern_matches(
            &compiler->patterns, pattern_of(&compiler->patterns, all, MR_ANY_LENGTH),
            mr_conjunction_range(all, "minLength", "maxLength"), mr_json_slice(value)))
        return MR_DEAD;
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
    return write_literal(compiler, value);
}
