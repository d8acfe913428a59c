#include "text/constraint/schema/keywords.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"

typedef enum shape {
    TEXT,
    NUMBER,
    POSITIVE,
    BOUND,
    COUNT,
    LIST,
    NAMES,
    TYPES,
    MAP,
    SCHEMA,
    SCHEMAS,
    ITEMS,
    /* These keywords cannot be enforced, and are accepted only with a value that constrains
     * nothing: */
    NEVER,
    UNLESS_FALSE,
    UNLESS_TRUE,
    UNLESS_ZERO,
    UNLESS_ANY_STRING,
} shape;

static const char *const EXPECTED[] = {
    [TEXT] = "a string",
    [NUMBER] = "a number",
    [POSITIVE] = "a number above 0",
    [BOUND] = "a number",
    [COUNT] = "a whole number that is not negative",
    [LIST] = "an array",
    [NAMES] = "an array of strings",
    [TYPES] = "a string or an array of strings",
    [MAP] = "an object",
    [SCHEMA] = "a schema",
    [SCHEMAS] = "an array of schemas that is not empty",
    [ITEMS] = "a schema",
};

static const struct {
    const char *name;
    shape shape;
} KEYWORDS[] = {
    {"type", TYPES},
    {"enum", LIST},
    {"$ref", TEXT},
    {"allOf", SCHEMAS},
    {"anyOf", SCHEMAS},
    {"oneOf", SCHEMAS},
    {"minLength", COUNT},
    {"maxLength", COUNT},
    {"pattern", TEXT},
    {"format", TEXT},
    {"minimum", NUMBER},
    {"maximum", NUMBER},
    {"exclusiveMinimum", BOUND},
    {"exclusiveMaximum", BOUND},
    {"multipleOf", POSITIVE},
    {"items", ITEMS},
    {"prefixItems", LIST},
    {"additionalItems", SCHEMA},
    {"minItems", COUNT},
    {"maxItems", COUNT},
    {"properties", MAP},
    {"required", NAMES},
    {"additionalProperties", SCHEMA},
    {"uniqueItems", UNLESS_FALSE},
    {"minProperties", UNLESS_ZERO},
    {"propertyNames", UNLESS_ANY_STRING},
    {"unevaluatedItems", UNLESS_TRUE},
    {"unevaluatedProperties", UNLESS_TRUE},
    {"maxProperties", NEVER},
    {"patternProperties", NEVER},
    {"dependencies", NEVER},
    {"dependentRequired", NEVER},
    {"dependentSchemas", NEVER},
    {"contains", NEVER},
    {"minContains", NEVER},
    {"maxContains", NEVER},
    {"not", NEVER},
    {"if", NEVER},
    {"then", NEVER},
    {"else", NEVER},
    {"$dynamicRef", NEVER},
    {"$recursiveRef", NEVER},
};

static bool is_array_of_strings(const json_t *value)
{
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!json_is_string(json_array_get(value, i))) return false;
    return json_is_array(value);
}

static bool has_shape(const json_t *value, shape wanted)
{
    double number = json_is_number(value) ? json_number_value(value) : NAN;
    const char *type = json_string_value(json_object_get(value, "type"));
    bool is_schema = json_is_object(value) || json_is_boolean(value);
    switch (wanted) {
    case TEXT: return json_is_string(value);
    case NUMBER: return json_is_number(value);
    case POSITIVE: return number > 0;
    case BOUND: return json_is_number(value) || json_is_boolean(value); /* as in draft 4 */
    case COUNT: return number >= 0 && number == floor(number);
    case LIST: return json_is_array(value);
    case NAMES: return is_array_of_strings(value);
    case TYPES: return json_is_string(value) || is_array_of_strings(value);
    case MAP: return json_is_object(value);
    case SCHEMA: return is_schema;
    case SCHEMAS: return json_array_size(value) > 0;
    case ITEMS: return is_schema || json_is_array(value); /* a tuple, before draft 2020 */
    case UNLESS_FALSE: return json_is_false(value);
    case UNLESS_TRUE: return json_is_true(value);
    case UNLESS_ZERO: return number == 0;
    case UNLESS_ANY_STRING: return json_object_size(value) == 1 && type && !strcmp(type, "string");
    case NEVER: break;
    }
    return false;
}

void mr_keywords_check(mr_grammar *grammar, const json_t *schema)
{
    for (size_t i = 0; i < MR_COUNT(KEYWORDS); i++) {
        const json_t *value = json_object_get(schema, KEYWORDS[i].name);
        if (!value || has_shape(value, KEYWORDS[i].shape)) continue;
        if (KEYWORDS[i].shape >= NEVER)
            mr_grammar_fail(grammar, MR_ERR_UNSUPPORTED,
                            "the schema keyword \"%s\" cannot be enforced", KEYWORDS[i].name);
        else
            mr_grammar_fail(grammar, MR_ERR_ARGUMENT, "the schema keyword \"%s\" must be %s",
                            KEYWORDS[i].name, EXPECTED[KEYWORDS[i].shape]);
    }
}

/* Reads and unescapes one segment of a JSON Pointer in a URI fragment, and returns the rest. */
static const char *read_step(mr_buffer *step, const char *at)
{
    for (; *at && *at != '/'; at++) {
        char byte = *at;
        if (byte == '~' && (at[1] == '0' || at[1] == '1')) {
            byte = *++at == '0' ? '~' : '/';
        } else if (byte == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            byte = strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
            at += 2;
        }
        mr_buffer_append_byte(step, byte);
    }
    return at;
}

const json_t *mr_keywords_resolve(mr_grammar *grammar, const json_t *root, const char *reference)
{
    if (reference[0] != '#' || (reference[1] && reference[1] != '/')) {
        mr_grammar_fail(grammar, MR_ERR_UNSUPPORTED,
                        "\"$ref\" must point into the schema itself, as \"#/$defs/name\" does, "
                        "but is \"%.200s\"",
                        reference);
        return NULL;
    }
    const json_t *target = root;
    for (const char *at = reference + 1; *at && target;) {
        mr_buffer step = {0};
        at = read_step(&step, at + 1);
        const char *name = step.data ? step.data : "";
        if (step.failed) mr_grammar_fail_memory(grammar);
        target = json_is_array(target) && isdigit((uint8_t)name[0])
                     ? json_array_get(target, strtoul(name, NULL, 10))
                     : json_object_get(target, name);
        mr_buffer_release(&step);
    }
    if (!target)
        mr_grammar_fail(grammar, MR_ERR_ARGUMENT, "\"$ref\" \"%.200s\" points to nothing",
                        reference);
    return target;
}
