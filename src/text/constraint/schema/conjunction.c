#include "text/constraint/schema/conjunction.h"

#include <math.h>

#include "base/numbers.h"
#include "text/constraint/schema/keywords.h"

enum { SCHEMA_STEPS = 64, NAME_STEPS = 8 }; /* to check a schema; to list a property */

static int type_of(const json_t *value)
{
    if (json_is_null(value)) return MR_TYPE_NULL;
    if (json_is_boolean(value)) return MR_TYPE_BOOLEAN;
    if (json_is_string(value)) return MR_TYPE_STRING;
    if (json_is_array(value)) return MR_TYPE_ARRAY;
    if (json_is_object(value)) return MR_TYPE_OBJECT;
    double number = json_number_value(value);
    return number == floor(number) ? MR_TYPE_INTEGER : MR_TYPE_FRACTION;
}

long double mr_number_of(const json_t *number)
{
    if (json_is_integer(number)) return json_integer_value(number);
    return json_real_value(number);
}

static int types_named(mr_grammar *grammar, const json_t *type)
{
    static const struct {
        const char *name;
        int types;
    } NAMES[] = {{"null", MR_TYPE_NULL},       {"boolean", MR_TYPE_BOOLEAN},
                 {"integer", MR_TYPE_INTEGER}, {"number", MR_TYPE_INTEGER | MR_TYPE_FRACTION},
                 {"string", MR_TYPE_STRING},   {"array", MR_TYPE_ARRAY},
                 {"object", MR_TYPE_OBJECT}};
    if (!type) return MR_TYPE_ANY;
    int types = 0;
    for (size_t i = 0; i < json_array_size(type); i++)
        types |= types_named(grammar, json_array_get(type, i));
    if (json_is_array(type)) return types;
    for (size_t i = 0; i < MR_COUNT(NAMES); i++)
        if (!strcmp(json_string_value(type), NAMES[i].name)) return NAMES[i].types;
    mr_grammar_fail(grammar, MR_ERR_ARGUMENT, "the schema has the unknown \"type\" \"%.100s\"",
                    json_string_value(type));
    return 0;
}

/* The empty conjunction, which any value satisfies, in the same document as `like`. */
static mr_conjunction anything(const mr_conjunction *like)
{
    return (mr_conjunction){.grammar = like->grammar, .root = like->root, .types = MR_TYPE_ANY};
}

static void add(mr_conjunction *all, const json_t *schema, int depth)
{
    mr_grammar *grammar = all->grammar;
    if (!schema || !mr_grammar_count_steps(grammar, 1) || json_is_true(schema)) return;
    if (json_is_false(schema)) {
        all->types = 0;
        return;
    }
    for (int i = 0; i < all->count; i++)
        if (all->schemas[i] == schema) return;

    if (!json_is_object(schema))
        mr_grammar_fail(grammar, MR_ERR_ARGUMENT, "a schema must be an object or a boolean");
    if (depth == MR_MAX_CONJUNCTS)
        mr_grammar_fail(grammar, MR_ERR_ARGUMENT,
                        "a \"$ref\" leads back to itself, or through more than %d others",
                        MR_MAX_CONJUNCTS);
    mr_keywords_check(grammar, schema);
    const json_t *link = json_object_get(schema, "$ref");
    size_t listed = json_array_size(json_object_get(schema, "required")) +
                    json_array_size(json_object_get(schema, "type")) + json_string_length(link);
    if (!mr_grammar_count_steps(grammar, SCHEMA_STEPS + listed)) return;

    const char *reference = json_string_value(link);
    if (reference) add(all, mr_keywords_resolve(grammar, all->root, reference), depth + 1);
    const json_t *parts = json_object_get(schema, "allOf");
    for (size_t i = 0; i < json_array_size(parts); i++)
        add(all, json_array_get(parts, i), depth + 1);
    if (reference && json_object_size(schema) == 1)
        return; /* so its users share the target's rule */

    all->types &= types_named(grammar, json_object_get(schema, "type"));
    if (all->count < MR_MAX_CONJUNCTS)
        all->schemas[all->count++] = schema;
    else
        mr_grammar_fail(grammar, MR_ERR_UNSUPPORTED,
                        "\"allOf\", \"anyOf\" and \"$ref\" put more than %d schemas on one value",
                        MR_MAX_CONJUNCTS);
}

void mr_conjunction_add(mr_conjunction *all, const json_t *schema)
{
    add(all, schema, 0);
}

const json_t *mr_conjunction_find(const mr_conjunction *all, const char *keyword)
{
    const json_t *value = NULL;
    for (int i = 0; i < all->count && !value; i++)
        value = json_object_get(all->schemas[i], keyword);
    return value;
}

mr_conjunction mr_conjunction_property(const mr_conjunction *all, const char *name)
{
    mr_conjunction part = anything(all);
    for (int i = 0; i < all->count; i++) {
        const json_t *named = json_object_get(json_object_get(all->schemas[i], "properties"), name);
        add(&part, named ? named : json_object_get(all->schemas[i], "additionalProperties"), 0);
    }
    return part;
}

static const json_t *prefix_of(const json_t **rest, const json_t *schema)
{
    const json_t *items = json_object_get(schema, "items");
    *rest = json_is_array(items) ? json_object_get(schema, "additionalItems") : items;
    return json_is_array(items) ? items : json_object_get(schema, "prefixItems");
}

mr_conjunction mr_conjunction_item(const mr_conjunction *all, size_t index)
{
    mr_conjunction part = anything(all);
    for (int i = 0; i < all->count; i++) {
        const json_t *rest, *prefix = prefix_of(&rest, all->schemas[i]);
        add(&part, index < json_array_size(prefix) ? json_array_get(prefix, index) : rest, 0);
    }
    return part;
}

size_t mr_conjunction_prefix_length(const mr_conjunction *all)
{
    size_t longest = 0;
    for (int i = 0; i < all->count; i++) {
        const json_t *rest;
        size_t length = json_array_size(prefix_of(&rest, all->schemas[i]));
        longest = MR_MAX(longest, length);
    }
    return longest;
}

json_t *mr_conjunction_names(const mr_conjunction *all)
{
    json_t *names = json_object(), *value;
    int failed = !names;
    for (int i = 0; i < all->count; i++) {
        const char *name;
        json_t *properties = json_object_get(all->schemas[i], "properties");
        json_object_foreach(properties, name, value)
        {
            failed |= json_object_set_new(names, name, json_false());
        }
    }
    for (int i = 0; i < all->count; i++) {
        size_t index;
        json_t *required = json_object_get(all->schemas[i], "required");
        json_array_foreach(required, index, value)
        {
            failed |= json_object_set_new(names, json_string_value(value), json_true());
        }
    }
    mr_grammar_count_steps(all->grammar, NAME_STEPS * json_object_size(names));
    if (!failed) return names;
    json_decref(names);
    mr_grammar_fail_memory(all->grammar);
    return NULL;
}

static bool same_value(mr_grammar *grammar, const json_t *a, const json_t *b)
{
    if (!mr_grammar_count_steps(grammar, 1 + json_array_size(a) + json_object_size(a)))
        return false;
    if (json_is_number(a) && json_is_number(b)) return mr_number_of(a) == mr_number_of(b);
    return json_equal(a, b);
}

static bool is_listed(mr_grammar *grammar, const json_t *list, const json_t *value)
{
    for (size_t i = 0; i < json_array_size(list) && !mr_grammar_failed(grammar); i++)
        if (same_value(grammar, json_array_get(list, i), value)) return true;
    return false;
}

/* `source` is the list that the value came from, which need not be searched. */
static bool allows_constant(const mr_conjunction *all, const json_t *value, const json_t *source)
{
    for (int i = 0; i < all->count; i++) {
        const json_t *constant = json_object_get(all->schemas[i], "const");
        const json_t *list = json_object_get(all->schemas[i], "enum");
        if (constant && !same_value(all->grammar, constant, value)) return false;
        if (list && list != source && !is_listed(all->grammar, list, value)) return false;
    }
    return all->types & type_of(value);
}

json_t *mr_conjunction_constants(const mr_conjunction *all)
{
    enum { MAX_ENUM = 10000 };
    const json_t *constant = mr_conjunction_find(all, "const");
    const json_t *list = constant ? NULL : mr_conjunction_find(all, "enum");
    if (!constant && !list) return NULL;
    size_t count = constant ? 1 : json_array_size(list);
    if (count > MAX_ENUM)
        mr_grammar_fail(all->grammar, MR_ERR_UNSUPPORTED, "an \"enum\" has more than %d values",
                        MAX_ENUM);

    json_t *kept = json_array();
    if (!kept) mr_grammar_fail_memory(all->grammar);
    for (size_t i = 0; i < count && mr_grammar_count_steps(all->grammar, all->count); i++) {
        json_t *value = constant ? (json_t *)constant : json_array_get(list, i);
        if (allows_constant(all, value, list) && json_array_append(kept, value))
            mr_grammar_fail_memory(all->grammar);
    }
    return kept;
}

mr_range mr_conjunction_range(const mr_conjunction *all, const char *least, const char *most)
{
    double low = 0, high = MR_UNBOUNDED;
    for (int i = 0; i < all->count; i++) {
        const json_t *limit = json_object_get(all->schemas[i], most);
        if (limit) high = fmin(high, json_number_value(limit));
        low = fmax(low, json_number_value(json_object_get(all->schemas[i], least)));
    }
    return (mr_range){fmin(low, MR_UNBOUNDED - 1), high};
}

/* The least number above `bound` that is still above it for a reader who uses doubles. */
static long double just_above(long double bound, bool integer)
{
    return integer && fabsl(bound) < 0x1p63L ? floorl(bound) + 1 : nextafter(bound, INFINITY);
}

/* The lowest value allowed; or with `sign` -1 and the other keywords, minus the highest. */
static long double lowest(const json_t *schema, const char *inclusive, const char *exclusive,
                          int sign, bool integer)
{
    const json_t *closed = json_object_get(schema, inclusive),
                 *open = json_object_get(schema, exclusive);
    if (json_is_true(open)) open = closed;
    long double low = closed ? sign * mr_number_of(closed) : -INFINITY;
    return json_is_number(open) ? fmaxl(low, just_above(sign * mr_number_of(open), integer)) : low;
}

mr_number_limits mr_conjunction_limits(const mr_conjunction *all)
{
    bool integer = !(all->types & MR_TYPE_FRACTION);
    mr_number_limits limits = {-INFINITY, INFINITY, 0, integer};
    for (int i = 0; i < all->count; i++) {
        const json_t *schema = all->schemas[i], *multiple = json_object_get(schema, "multipleOf");
        limits.low = fmaxl(limits.low, lowest(schema, "minimum", "exclusiveMinimum", 1, integer));
        limits.high =
            fminl(limits.high, -lowest(schema, "maximum", "exclusiveMaximum", -1, integer));
        if (multiple && limits.multiple && limits.multiple != mr_number_of(multiple))
            mr_grammar_fail(all->grammar, MR_ERR_UNSUPPORTED,
                            "two different \"multipleOf\" on one value cannot be enforced");
        if (multiple) limits.multiple = mr_number_of(multiple);
    }
    return limits;
}

static bool values_differ(const mr_conjunction *a, const mr_conjunction *b)
{
    if (!(a->types & b->types)) return true;
    json_t *constants = mr_conjunction_constants(a);
    bool differ = constants;
    for (size_t i = 0; i < json_array_size(constants) && differ; i++)
        differ = !allows_constant(b, json_array_get(constants, i), NULL);
    json_decref(constants);
    return differ;
}

bool mr_conjunction_disjoint(const mr_conjunction *a, const mr_conjunction *b)
{
    if (values_differ(a, b) || values_differ(b, a)) return true;
    if ((a->types & b->types) != MR_TYPE_OBJECT) return false;

    json_t *names = mr_conjunction_names(a), *required;
    const char *name;
    bool disjoint = false;
    json_object_foreach(names, name, required)
    {
        if (disjoint || !json_is_true(required)) continue;
        mr_conjunction in_a = mr_conjunction_property(a, name),
                       in_b = mr_conjunction_property(b, name);
        disjoint = values_differ(&in_a, &in_b);
    }
    json_decref(names);
    return disjoint;
}
