#include "text/constraint/schema/atoms.h"

#include <math.h>

#include "text/constraint/schema/formats.h"
#include "text/constraint/schema/number.h"

enum { MAX_ENUM = 10000 };

typedef struct reading {
    mr_schema_compiler *compiler;
    const json_t *keywords;
    mr_formulas *atoms;
} reading;

static json_t *get(const reading *r, const char *keyword)
{
    return json_object_get(r->keywords, keyword);
}

static void add(const reading *r, const mr_formula *formula)
{
    mr_formulas_add(r->atoms, r->compiler, formula);
}

/* Adds an atom for a keyword's value, if there is one. */
static void add_shared(const reading *r, mr_formula_kind kind, int types, int32_t number,
                       json_t *value)
{
    if (value)
        add(r, mr_formula_atom(r->compiler, kind, types, number,
                               mr_schema_share(r->compiler, json_incref(value))));
}

static void add_unenforceable(const reading *r, int types, const char *what)
{
    add(r, mr_formula_unenforceable(r->compiler, types, MR_ERR_UNSUPPORTED, "%s cannot be enforced",
                                    what));
}

static void read_constants(const reading *r)
{
    if (get(r, "const"))
        add(r, mr_formula_atom(r->compiler, MR_ENUM, MR_TYPE_ANY, 0,
                               mr_schema_share(r->compiler, json_pack("[O]", get(r, "const")))));
    if (json_array_size(get(r, "enum")) > MAX_ENUM)
        add(r, mr_formula_unenforceable(r->compiler, MR_TYPE_ANY, MR_ERR_UNSUPPORTED,
                                        "an \"enum\" has more than %d values", MAX_ENUM));
    else
        add_shared(r, MR_ENUM, MR_TYPE_ANY, 0, get(r, "enum"));
}

static void read_size(const reading *r, int type, const char *least, const char *most)
{
    double low = fmin(json_number_value(get(r, least)), MR_UNBOUNDED - 1);
    double high = get(r, most) ? json_number_value(get(r, most)) : INFINITY;
    if (low > 0) add(r, mr_formula_atom(r->compiler, MR_MIN_SIZE, type, low, NULL));
    if (high < MR_UNBOUNDED - 1)
        add(r, mr_formula_atom(r->compiler, MR_MAX_SIZE, type, high, NULL));
}

static void read_bound(const reading *r, mr_formula_kind kind, const char *inclusive,
                       const char *exclusive)
{
    json_t *open = get(r, exclusive); /* in draft 4, a flag on the other keyword */
    add_shared(r, kind, MR_TYPE_NUMBER, json_is_true(open), get(r, inclusive));
    if (json_is_number(open)) add_shared(r, kind, MR_TYPE_NUMBER, true, open);
}

static void read_number(const reading *r)
{
    read_bound(r, MR_MINIMUM, "minimum", "exclusiveMinimum");
    read_bound(r, MR_MAXIMUM, "maximum", "exclusiveMaximum");
    json_t *multiple = get(r, "multipleOf");
    if (multiple && !mr_number_can_divide(mr_number_of(multiple)))
        add(r, mr_formula_unenforceable(r->compiler, MR_TYPE_NUMBER, MR_ERR_UNSUPPORTED,
                                        "\"multipleOf\" can be enforced only for a whole number up "
                                        "to %d times a power of ten",
                                        MR_MAX_MODULUS));
    else
        add_shared(r, MR_MULTIPLE_OF, MR_TYPE_NUMBER, 0, multiple);
}

/* An MR_PATTERN; or for a regex that cannot be enforced, its stand-in for a value of `type`. */
static const mr_formula *read_regex(mr_schema_compiler *compiler, mr_slice regex, int type)
{
    mr_error err;
    if (mr_regex_check(&compiler->patterns, regex, &err) != MR_OK)
        return mr_formula_unenforceable(compiler, type, err.status, "%s%s",
                                        type == MR_TYPE_OBJECT ? "\"patternProperties\": " : "",
                                        err.message);
    return mr_formula_atom(compiler, MR_PATTERN, MR_TYPE_STRING, 0,
                           mr_schema_share(compiler, json_stringn(regex.data, regex.length)));
}

static void read_string(const reading *r)
{
    read_size(r, MR_TYPE_STRING, "minLength", "maxLength");
    if (get(r, "pattern"))
        add(r, read_regex(r->compiler, mr_json_slice(get(r, "pattern")), MR_TYPE_STRING));
    const char *name = json_string_value(get(r, "format"));
    const mr_string_format *format = name ? mr_string_format_find(name) : NULL;
    if (name && !format)
        add(r,
            mr_formula_unenforceable(r->compiler, MR_TYPE_STRING, MR_ERR_UNSUPPORTED,
                                     "the string \"format\" \"%.100s\" cannot be enforced", name));
    else if (format && format->subset)
        add_shared(r, MR_FORMAT, MR_TYPE_STRING, 0, get(r, "format"));
}

/* The schema of "unevaluatedItems" or "unevaluatedProperties". It means the same as "items" or
 * "additionalProperties" if no other schema applies to the same value, and is enforced only then.
 */
static json_t *read_unevaluated(const reading *r, int type, const char *keyword)
{
    static const char *const APPLICATORS[] = {
        "$ref", "allOf", "anyOf", "oneOf", "if", "contains", "dependencies", "dependentSchemas"};
    json_t *schema = get(r, keyword);
    for (size_t i = 0; schema && !json_is_true(schema) && i < MR_COUNT(APPLICATORS); i++) {
        if (!get(r, APPLICATORS[i])) continue;
        add(r, mr_formula_unenforceable(r->compiler, type, MR_ERR_UNSUPPORTED,
                                        "\"%s\" cannot be enforced beside \"%s\"", keyword,
                                        APPLICATORS[i]));
        return NULL;
    }
    return schema;
}

static void read_contains(const reading *r)
{
    double least = get(r, "minContains") ? json_number_value(get(r, "minContains")) : 1;
    if (!get(r, "contains")) return;
    if (least > 0)
        add(r, mr_formula_atom(r->compiler, MR_CONTAINS, MR_TYPE_ARRAY, 0, get(r, "contains")));
    if (least > 1) add_unenforceable(r, MR_TYPE_ARRAY, "\"minContains\" above 1");
    if (get(r, "maxContains")) add_unenforceable(r, MR_TYPE_ARRAY, "\"maxContains\"");
}

static void read_array(const reading *r)
{
    read_size(r, MR_TYPE_ARRAY, "minItems", "maxItems");
    read_contains(r);
    if (json_is_true(get(r, "uniqueItems")))
        add(r, mr_formula_atom(r->compiler, MR_UNIQUE_ITEMS, MR_TYPE_ARRAY, 0, NULL));

    bool tuple = json_is_array(get(r, "items")); /* before draft 2020 */
    json_t *prefix = get(r, tuple ? "items" : "prefixItems");
    json_t *rest = get(r, tuple ? "additionalItems" : "items");
    if (!rest) rest = read_unevaluated(r, MR_TYPE_ARRAY, "unevaluatedItems");
    if (!prefix && !rest) return;
    json_t *value = json_pack("{sO*sO*}", "prefixItems", prefix, "items", rest);
    add(r, mr_formula_atom(r->compiler, MR_ITEMS, MR_TYPE_ARRAY, 0,
                           mr_schema_keep(r->compiler, value)));
}

const mr_formula *mr_atom_of_dependency(mr_schema_compiler *compiler, json_t *value)
{
    return mr_formula_atom(compiler, MR_PROPERTIES, MR_TYPE_OBJECT, 1,
                           mr_schema_keep(compiler, value));
}

static void read_object(const reading *r)
{
    mr_schema_compiler *compiler = r->compiler;
    read_size(r, MR_TYPE_OBJECT, "minProperties", "maxProperties");
    if (get(r, "propertyNames"))
        add(r, mr_formula_atom(compiler, MR_PROPERTY_NAMES, MR_TYPE_OBJECT, 0,
                               get(r, "propertyNames")));

    json_t *additional = get(r, "additionalProperties"), *schema;
    if (!additional) additional = read_unevaluated(r, MR_TYPE_OBJECT, "unevaluatedProperties");
    mr_formulas tests = {0};
    const char *regex;
    json_object_foreach(get(r, "patternProperties"), regex, schema)
    {
        const mr_formula *test = read_regex(compiler, mr_slice_of(regex), MR_TYPE_OBJECT);
        mr_formulas_add(&tests, compiler, test);
        if (test->kind != MR_UNENFORCEABLE) continue;
        add(r, test);
        additional = json_true(); /* since any key might match */
    }
    if (!additional && !tests.count && !get(r, "properties") && !get(r, "required")) {
        mr_free(tests.items);
        return;
    }
    json_t *value = json_pack("{sO*sO*sO*sO*}", "properties", get(r, "properties"),
                              "patternProperties", get(r, "patternProperties"),
                              "additionalProperties", additional, "required", get(r, "required"));
    mr_formula head = {MR_PROPERTIES, MR_TYPE_OBJECT, .value = mr_schema_keep(compiler, value)};
    add(r, mr_formula_create(compiler, &head, &tests));
}

void mr_atoms_read(mr_formulas *atoms, mr_schema_compiler *compiler, const json_t *keywords)
{
    reading r = {compiler, keywords, atoms};
    read_constants(&r);
    read_number(&r);
    read_string(&r);
    read_array(&r);
    read_object(&r);
}
