#include "text/reply/types.h"

#include <stdlib.h>

#include "base/memory.h"
#include "text/reply/converter.h"

enum { MAX_CONSTANT_BYTES = 64 }; /* more than this is a string, a container or many digits */

enum {
    STRING = 1 << JSON_STRING,
    BOOLEAN = 1 << JSON_TRUE | 1 << JSON_FALSE,
    NUMBER = 1 << JSON_INTEGER | 1 << JSON_REAL,
    CONTAINER = 1 << JSON_OBJECT | 1 << JSON_ARRAY,
};

/* ---- Schemas --------------------------------------------------------------------------------- */

static const json_t *follow_reference(const json_t *root, const json_t *schema)
{
    const char *path = json_string_value(json_object_get(schema, "$ref"));
    if (!path || *path++ != '#') return NULL;
    for (size_t length; *path == '/'; path += length) {
        length = strcspn(++path, "/");
        root = json_is_array(root) ? json_array_get(root, strtoul(path, NULL, 10))
                                   : json_object_getn(root, path, length);
    }
    return root;
}

static void add_schema(mr_alternatives *all, const json_t *schema)
{
    if (schema && all->count < MR_MAX_ALTERNATIVES) all->schemas[all->count++] = schema;
}

static void collect(mr_alternatives *all, const json_t *root, const json_t *const *schemas,
                    size_t count)
{
    static const char *const LISTS[] = {"anyOf", "oneOf", "allOf"};
    all->count = 0;
    for (size_t i = 0; i < count; i++) add_schema(all, schemas[i]);
    for (size_t at = 0; at < all->count; at++) {
        add_schema(all, follow_reference(root, all->schemas[at]));
        for (size_t list = 0; list < MR_COUNT(LISTS); list++) {
            const json_t *members = json_object_get(all->schemas[at], LISTS[list]);
            for (size_t i = 0; i < json_array_size(members) && all->count < MR_MAX_ALTERNATIVES;
                 i++)
                add_schema(all, json_array_get(members, i));
        }
    }
}

static unsigned named_type(const json_t *name)
{
    static const struct {
        const char *name;
        unsigned types;
    } NAMES[] = {
        {"object", 1 << JSON_OBJECT},   {"array", 1 << JSON_ARRAY}, {"string", STRING},
        {"integer", 1 << JSON_INTEGER}, {"number", NUMBER},         {"boolean", BOOLEAN},
        {"null", 1 << JSON_NULL},
    };
    for (size_t i = 0; i < MR_COUNT(NAMES); i++)
        if (mr_slice_is(mr_json_slice(name), NAMES[i].name)) return NAMES[i].types;
    return 0;
}

/* A listed string does not count where "type" rules it out. */
static unsigned own_types(const json_t *schema)
{
    const json_t *type = json_object_get(schema, "type");
    const json_t *choices = json_object_get(schema, "enum");
    const json_t *constant = json_object_get(schema, "const");
    unsigned named = named_type(type), listed = constant ? 1u << json_typeof(constant) : 0;
    for (size_t i = 0; i < json_array_size(type); i++) named |= named_type(json_array_get(type, i));
    for (size_t i = 0; i < json_array_size(choices); i++)
        listed |= 1u << json_typeof(json_array_get(choices, i));
    bool nullable = json_is_true(json_object_get(schema, "nullable")); /* OpenAPI */
    return named | (named ? listed & ~STRING : listed) | (nullable ? 1 << JSON_NULL : 0);
}

void mr_parameters_alternatives(mr_alternatives *out, const json_t *parameters)
{
    collect(out, parameters, &parameters, 1);
}

void mr_parameter_alternatives(mr_alternatives *out, const mr_parameter *parameter)
{
    collect(out, parameter->root, parameter->schemas, MR_COUNT(parameter->schemas));
}

mr_parameter mr_parameter_find(const json_t *parameters, mr_slice key)
{
    mr_parameter found = {.root = parameters};
    mr_alternatives all;
    mr_parameters_alternatives(&all, parameters);
    size_t count = 0;
    for (size_t i = 0; key.data && i < all.count && count < MR_COUNT(found.schemas); i++) {
        const json_t *properties = json_object_get(all.schemas[i], "properties");
        found.schemas[count] = json_object_getn(properties, key.data, key.length);
        count += found.schemas[count] != NULL;
    }
    found.declared = count;
    for (size_t i = 0; !found.declared && i < all.count && count < MR_COUNT(found.schemas); i++) {
        found.schemas[count] = json_object_get(all.schemas[i], "additionalProperties");
        count += found.schemas[count] != NULL;
    }
    mr_parameter_alternatives(&all, &found);
    for (size_t i = 0; i < all.count; i++) found.types |= own_types(all.schemas[i]);
    return found;
}

static bool is_text(const json_t *value, mr_slice text)
{
    return json_is_string(value) && mr_slice_equal(mr_json_slice(value), text);
}

/* Whether the schema names this very string, as in "enum": ["None", null]. */
static bool lists_string(const mr_parameter *parameter, mr_slice text)
{
    mr_alternatives all;
    mr_parameter_alternatives(&all, parameter);
    for (size_t at = 0; at < all.count; at++) {
        const json_t *choices = json_object_get(all.schemas[at], "enum");
        if (is_text(json_object_get(all.schemas[at], "const"), text)) return true;
        for (size_t i = 0; i < json_array_size(choices); i++)
            if (is_text(json_array_get(choices, i), text)) return true;
    }
    return false;
}

/* ---- Values ---------------------------------------------------------------------------------- */

static unsigned allowed_types(const mr_parameter *parameter)
{
    return parameter->types ? parameter->types : ~0u;
}

bool mr_parameter_may_be_string(const mr_parameter *parameter)
{
    return allowed_types(parameter) & STRING;
}

bool mr_parameter_reads(const mr_parameter *parameter, json_type type)
{
    return !mr_parameter_may_be_string(parameter) || allowed_types(parameter) & 1u << type;
}

static bool begins_number(mr_slice text)
{
    size_t length = 0;
    while (length < text.length && text.data[length] &&
           strchr("0123456789+-.eE", text.data[length]))
        length++;
    return length && length == text.length;
}

bool mr_parameter_is_string(const mr_parameter *parameter, mr_slice prefix)
{
    unsigned types = allowed_types(parameter);
    if (types == STRING) return true;
    if (!(types & STRING) || prefix.length <= MAX_CONSTANT_BYTES) return false;
    mr_slice start = mr_slice_trim(mr_slice_part(prefix, 0, MAX_CONSTANT_BYTES));
    if (types & NUMBER && begins_number(start)) return false;
    return !(types & CONTAINER) || (start.length && *start.data != '{' && *start.data != '[');
}

static unsigned type_of(mr_slice json)
{
    switch (*json.data) {
    case '{': return 1 << JSON_OBJECT;
    case '[': return 1 << JSON_ARRAY;
    case '"': return STRING;
    case 'n': return 1 << JSON_NULL;
    case 't':
    case 'f': return BOOLEAN;
    default: return strpbrk(json.data, ".eE") ? 1 << JSON_REAL : NUMBER;
    }
}

/* Whether `text` stands for the value `json`, rather than for itself. */
static bool means(const mr_parameter *parameter, mr_slice text, mr_slice json)
{
    unsigned type = type_of(json);
    if (type == STRING) return false;
    if (!mr_parameter_may_be_string(parameter)) return true;
    /* A string could be meant, so a container that needed mending is not certain enough. */
    if (type & CONTAINER && !mr_slice_equal(mr_slice_trim(text), json)) return false;
    return type & allowed_types(parameter) && !lists_string(parameter, text);
}

void mr_parameter_write(mr_buffer *out, const mr_parameter *parameter, mr_slice text)
{
    size_t start = out->length;
    if (mr_convert_value(out, text) && !out->failed &&
        means(parameter, text, (mr_slice){out->data + start, out->length - start}))
        return;
    mr_buffer_truncate(out, start);
    mr_json_append_string(out, text.data, text.length);
}
