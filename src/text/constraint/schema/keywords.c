#include "text/constraint/schema/keywords.h"

#include <math.h>

#include "text/constraint/schema/formula.h"

typedef enum shape {
    ANNOTATION,
    CONSTANT,
    CONSTANTS,
    BOOLEAN,
    TEXT,
    NUMBER,
    POSITIVE,
    BOUND,
    COUNT,
    LIST,
    NAMES,
    TYPES,
    MAP,
    DEPENDENCIES,
    SCHEMA,
    SCHEMAS,
    ITEMS,
} shape;

static const char *const EXPECTED[] = {
    [CONSTANT] = "a value whose numbers are smaller than 2^63",
    [CONSTANTS] = "an array whose numbers are smaller than 2^63",
    [BOOLEAN] = "true or false",
    [TEXT] = "a string",
    [NUMBER] = "a number",
    [POSITIVE] = "a number above 0",
    [BOUND] = "a number",
    [COUNT] = "a whole number that is not negative",
    [LIST] = "an array",
    [NAMES] = "an array of strings without U+0000",
    [TYPES] = "a string or an array of strings",
    [MAP] = "an object",
    [DEPENDENCIES] = "an object of schemas or of arrays of strings",
    [SCHEMA] = "a schema",
    [SCHEMAS] = "an array of schemas that is not empty",
    [ITEMS] = "a schema",
};

static const struct {
    const char *name;
    shape shape;
} KEYWORDS[] = {
    {"type", TYPES},
    {"const", CONSTANT},
    {"enum", CONSTANTS},
    {"$ref", TEXT},
    {"$dynamicRef", TEXT},
    {"$recursiveRef", TEXT},
    {"allOf", SCHEMAS},
    {"anyOf", SCHEMAS},
    {"oneOf", SCHEMAS},
    {"not", SCHEMA},
    {"if", SCHEMA},
    {"then", SCHEMA},
    {"else", SCHEMA},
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
    {"unevaluatedItems", SCHEMA},
    {"minItems", COUNT},
    {"maxItems", COUNT},
    {"uniqueItems", BOOLEAN},
    {"contains", SCHEMA},
    {"minContains", COUNT},
    {"maxContains", COUNT},
    {"properties", MAP},
    {"patternProperties", MAP},
    {"additionalProperties", SCHEMA},
    {"unevaluatedProperties", SCHEMA},
    {"required", NAMES},
    {"propertyNames", SCHEMA},
    {"minProperties", COUNT},
    {"maxProperties", COUNT},
    {"dependencies", DEPENDENCIES},
    {"dependentRequired", DEPENDENCIES},
    {"dependentSchemas", DEPENDENCIES},
};

static shape shape_of(const char *keyword)
{
    for (size_t i = 0; i < MR_COUNT(KEYWORDS); i++)
        if (!strcmp(keyword, KEYWORDS[i].name)) return KEYWORDS[i].shape;
    return ANNOTATION;
}

static bool is_schema(const json_t *value)
{
    return json_is_object(value) || json_is_boolean(value);
}

static bool is_array_of_names(const json_t *value)
{
    for (size_t i = 0; i < json_array_size(value); i++) {
        const json_t *name = json_array_get(value, i);
        if (!json_is_string(name) || strlen(json_string_value(name)) < json_string_length(name))
            return false;
    }
    return json_is_array(value);
}

static bool is_map_of_dependencies(const json_t *value)
{
    const char *name;
    json_t *dependency;
    json_object_foreach((json_t *)value, name, dependency)
    {
        if (!is_schema(dependency) && !is_array_of_names(dependency)) return false;
    }
    return json_is_object(value);
}

/* A larger number may be an integer that was rounded when it was read. */
static bool is_exact(const json_t *value)
{
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!is_exact(json_array_get(value, i))) return false;
    const char *name;
    json_t *member;
    json_object_foreach((json_t *)value, name, member)
    {
        if (!is_exact(member)) return false;
    }
    return !json_is_real(value) || fabs(json_real_value(value)) < 0x1p63;
}

static bool has_shape(const json_t *value, shape wanted)
{
    double number = json_is_number(value) ? json_number_value(value) : NAN;
    switch (wanted) {
    case CONSTANT: return is_exact(value);
    case CONSTANTS: return json_is_array(value) && is_exact(value);
    case BOOLEAN: return json_is_boolean(value);
    case TEXT: return json_is_string(value);
    case NUMBER: return json_is_number(value);
    case POSITIVE: return number > 0;
    case BOUND: return json_is_number(value) || json_is_boolean(value); /* as in draft 4 */
    case COUNT: return number >= 0 && number == floor(number);
    case LIST: return json_is_array(value);
    case NAMES: return is_array_of_names(value);
    case TYPES: return json_is_string(value) || is_array_of_names(value);
    case MAP: return json_is_object(value);
    case DEPENDENCIES: return is_map_of_dependencies(value);
    case SCHEMA: return is_schema(value);
    case SCHEMAS: return json_array_size(value) > 0;
    case ITEMS: return is_schema(value) || json_is_array(value); /* a tuple, before draft 2020 */
    default: return true;
    }
}

const char *mr_keyword_expectation(const char *keyword, const json_t *value)
{
    shape wanted = shape_of(keyword);
    return has_shape(value, wanted) ? NULL : EXPECTED[wanted];
}

bool mr_keyword_asserts(const char *keyword)
{
    return shape_of(keyword) != ANNOTATION;
}

int mr_keyword_types(const char **unknown, const json_t *type)
{
    static const struct {
        const char *name;
        int types;
    } NAMED[] = {{"null", MR_TYPE_NULL},       {"boolean", MR_TYPE_BOOLEAN},
                 {"integer", MR_TYPE_INTEGER}, {"number", MR_TYPE_NUMBER},
                 {"string", MR_TYPE_STRING},   {"array", MR_TYPE_ARRAY},
                 {"object", MR_TYPE_OBJECT}};
    int types = 0;
    for (size_t i = 0; i < json_array_size(type) && types >= 0; i++)
        types |= mr_keyword_types(unknown, json_array_get(type, i));
    if (json_is_array(type)) return types;
    for (size_t i = 0; i < MR_COUNT(NAMED); i++)
        if (!strcmp(json_string_value(type), NAMED[i].name)) return NAMED[i].types;
    *unknown = json_string_value(type);
    return -1;
}
