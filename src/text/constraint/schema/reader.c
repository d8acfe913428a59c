#include "text/constraint/schema/reader.h"

#include "text/constraint/schema/atoms.h"
#include "text/constraint/schema/document.h"
#include "text/constraint/schema/keywords.h"
#include "text/constraint/schema/number.h"

enum { MAX_DEPTH = 64, SCHEMA_STEPS = 64, KEYWORD_STEPS = 16 };

static const mr_formula *read_schema(mr_schema_compiler *compiler, const json_t *schema, int depth);

/* Refuses at once what is wrong whatever the value's type, and gives its stand-in. */
static const mr_formula *refused(mr_schema_compiler *compiler, const mr_formula *unenforceable)
{
    mr_formula_refuse(compiler, unenforceable);
    return unenforceable;
}
#define MALFORMED(compiler, ...)                                                                   \
    refused(compiler, mr_formula_unenforceable(compiler, MR_TYPE_ANY, MR_ERR_ARGUMENT, __VA_ARGS__))

/* A new object with the keywords of `schema` that assert something and have the right shape. For
 * each that has not, `parts` gets a stand-in. */
static json_t *sound_keywords(mr_formulas *parts, mr_schema_compiler *compiler, json_t *schema)
{
    /* Where a keyword is left out, one that covers "all the others" must not cover more. */
    static const struct {
        const char *keyword, *others;
    } RESTS[] = {{"properties", "additionalProperties"},
                 {"patternProperties", "additionalProperties"},
                 {"additionalProperties", "additionalProperties"},
                 {"prefixItems", "items"},
                 {"items", "items"},
                 {"additionalItems", "additionalItems"},
                 {"minContains", "contains"}};
    bool only_reference =
        json_object_get(schema, "$ref") && mr_document_is_before_2019(compiler->document);
    json_t *keywords = json_object(), *value;
    int failed = !keywords;
    const char *keyword;
    json_object_foreach(schema, keyword, value)
    {
        mr_grammar_count_steps(compiler->grammar, KEYWORD_STEPS + json_array_size(value));
        if (!mr_keyword_asserts(keyword) || (only_reference && strcmp(keyword, "$ref") != 0))
            continue;
        const char *expected = mr_keyword_expectation(keyword, value);
        if (expected)
            mr_formulas_add(
                parts, compiler,
                MALFORMED(compiler, "the schema keyword \"%s\" must be %s", keyword, expected));
        else
            failed |= json_object_set(keywords, keyword, value);
    }
    for (size_t i = 0; i < MR_COUNT(RESTS) && parts->count; i++)
        if (json_object_get(schema, RESTS[i].keyword) &&
            !json_object_get(keywords, RESTS[i].keyword))
            failed |= json_object_set(keywords, RESTS[i].others, json_true());
    if (failed) mr_grammar_fail_memory(compiler->grammar);
    return keywords;
}

static const mr_formula *read_type(mr_schema_compiler *compiler, const json_t *type)
{
    const char *unknown;
    int types = type ? mr_keyword_types(&unknown, type) : MR_TYPE_ANY;
    return types < 0
               ? MALFORMED(compiler, "the schema has the unknown \"type\" \"%.100s\"", unknown)
               : mr_formula_of_types(compiler, types);
}

static const mr_formula *read_reference(mr_schema_compiler *compiler, const json_t *schema,
                                        int depth)
{
    const char *reference = json_string_value(json_object_get(schema, "$ref"));
    if (!reference) return &MR_ALWAYS;
    bool remote;
    const json_t *target = mr_document_resolve(&remote, compiler->document, schema);
    if (target) return read_schema(compiler, target, depth + 1);
    if (!remote) return MALFORMED(compiler, "\"$ref\" \"%.200s\" points to nothing", reference);
    return mr_formula_unenforceable(compiler, MR_TYPE_ANY, MR_ERR_UNSUPPORTED,
                                    "\"$ref\" must point into the schema itself, as "
                                    "\"#/$defs/name\" does, but is \"%.200s\"",
                                    reference);
}

/* The constants to which a formula plainly limits a value, or NULL. */
static const json_t *constants_of(const mr_formula *formula)
{
    for (size_t i = 0; formula->kind == MR_ALL_OF && i < formula->count; i++)
        if (formula->parts[i]->kind == MR_ENUM) return formula->parts[i]->value;
    return formula->kind == MR_ENUM ? formula->value : NULL;
}

/* Whether `constant` is a scalar that is new to `seen`. */
static bool is_new_scalar(mr_interner *seen, mr_grammar *grammar, const json_t *constant)
{
    if (json_is_array(constant) || json_is_object(constant)) return false;
    mr_buffer key = {0};
    if (json_is_number(constant)) /* adding 0 makes -0 positive */
        mr_buffer_printf(&key, "n%La", mr_number_of(constant) + 0);
    else
        mr_buffer_append_byte(&key, json_typeof(constant));
    mr_slice_append(&key, mr_json_slice(constant));
    size_t known = seen->count;
    if (key.failed || mr_intern(seen, key.data, key.length) < 0) mr_grammar_fail_memory(grammar);
    bool going = mr_grammar_count_steps(grammar, KEYWORD_STEPS + key.length);
    mr_buffer_release(&key);
    return going && seen->count > known;
}

/* Finds in linear time the "oneOf" that is a list of titled constants, which may be long. */
static bool are_distinct_constants(mr_grammar *grammar, const mr_formulas *branches)
{
    mr_interner seen = {0};
    bool distinct = true;
    for (size_t i = 0; i < branches->count && distinct; i++) {
        const json_t *constants = constants_of(branches->items[i]);
        distinct = constants;
        for (size_t j = 0; j < json_array_size(constants) && distinct; j++)
            distinct = is_new_scalar(&seen, grammar, json_array_get(constants, j));
    }
    mr_interner_release(&seen);
    return distinct;
}

static const mr_formula *read_list(mr_schema_compiler *compiler, mr_formula_kind kind,
                                   const json_t *schemas, int depth)
{
    if (!schemas) return &MR_ALWAYS;
    mr_formulas parts = {0};
    for (size_t i = 0; i < json_array_size(schemas); i++)
        mr_formulas_add(&parts, compiler,
                        read_schema(compiler, json_array_get(schemas, i), depth + 1));
    if (kind == MR_ONE_OF && are_distinct_constants(compiler->grammar, &parts)) kind = MR_ANY_OF;
    return mr_formula_join(compiler, kind, &parts);
}

static const mr_formula *conditional(mr_schema_compiler *compiler, const mr_formula *condition,
                                     const mr_formula *then, const mr_formula *otherwise)
{
    if (then == otherwise) return then;
    const mr_formula *fails = mr_formula_not(compiler, condition);
    return mr_formula_pair(compiler, MR_ANY_OF,
                           mr_formula_pair(compiler, MR_ALL_OF, condition, then),
                           mr_formula_pair(compiler, MR_ALL_OF, fails, otherwise));
}

static const mr_formula *read_if(mr_schema_compiler *compiler, const json_t *keywords, int depth)
{
    const json_t *condition = json_object_get(keywords, "if");
    if (!condition) return &MR_ALWAYS;
    const mr_formula *then = read_schema(compiler, json_object_get(keywords, "then"), depth + 1);
    const mr_formula *otherwise =
        read_schema(compiler, json_object_get(keywords, "else"), depth + 1);
    return conditional(compiler, read_schema(compiler, condition, depth + 1), then, otherwise);
}

/* "a requires b" is read as "not an object with a and without b". The writer of objects follows
 * such negations key by key, whereas choices would multiply. */
static const mr_formula *read_dependencies(mr_schema_compiler *compiler, json_t *map, int depth)
{
    if (!map) return &MR_ALWAYS;
    mr_formulas parts = {0};
    const char *name;
    json_t *dependency;
    json_object_foreach(map, name, dependency)
    {
        for (size_t i = 0; i < json_array_size(dependency); i++) {
            const char *other = json_string_value(json_array_get(dependency, i));
            const mr_formula *broken = mr_atom_of_dependency(
                compiler, json_pack("{s[s]s{sb}}", "required", name, "properties", other, false));
            mr_formulas_add(&parts, compiler, mr_formula_not(compiler, broken));
        }
        if (json_is_array(dependency)) continue;
        const mr_formula *present =
            mr_atom_of_dependency(compiler, json_pack("{s[s]}", "required", name));
        const mr_formula *then = read_schema(compiler, dependency, depth + 1);
        mr_formulas_add(&parts, compiler, conditional(compiler, present, then, &MR_ALWAYS));
    }
    return conditional(compiler, mr_formula_of_types(compiler, MR_TYPE_OBJECT),
                       mr_formula_join(compiler, MR_ALL_OF, &parts), &MR_ALWAYS);
}

/* The order of the parts is the order in which their properties are written. */
static const mr_formula *read_object(mr_schema_compiler *compiler, const json_t *schema, int depth)
{
    static const char *const DEPENDENCIES[] = {"dependencies", "dependentRequired",
                                               "dependentSchemas"};
    static const char *const DYNAMIC[] = {"$dynamicRef", "$recursiveRef"};
    mr_formulas parts = {0};
    json_t *keywords = sound_keywords(&parts, compiler, (json_t *)schema);
    const json_t *negated = json_object_get(keywords, "not");
    mr_formulas_add(&parts, compiler, read_type(compiler, json_object_get(keywords, "type")));
    mr_formulas_add(&parts, compiler, read_reference(compiler, schema, depth));
    mr_formulas_add(&parts, compiler,
                    read_list(compiler, MR_ALL_OF, json_object_get(keywords, "allOf"), depth));
    mr_atoms_read(&parts, compiler, keywords);
    mr_formulas_add(&parts, compiler,
                    read_list(compiler, MR_ANY_OF, json_object_get(keywords, "anyOf"), depth));
    mr_formulas_add(&parts, compiler,
                    read_list(compiler, MR_ONE_OF, json_object_get(keywords, "oneOf"), depth));
    mr_formulas_add(&parts, compiler, read_if(compiler, keywords, depth));
    if (negated)
        mr_formulas_add(&parts, compiler,
                        mr_formula_not(compiler, read_schema(compiler, negated, depth + 1)));
    for (size_t i = 0; i < MR_COUNT(DEPENDENCIES); i++)
        mr_formulas_add(
            &parts, compiler,
            read_dependencies(compiler, json_object_get(keywords, DEPENDENCIES[i]), depth));
    for (size_t i = 0; i < MR_COUNT(DYNAMIC); i++)
        if (json_object_get(keywords, DYNAMIC[i]))
            mr_formulas_add(&parts, compiler,
                            mr_formula_unenforceable(compiler, MR_TYPE_ANY, MR_ERR_UNSUPPORTED,
                                                     "\"%s\" cannot be enforced", DYNAMIC[i]));
    json_decref(keywords);
    return mr_formula_join(compiler, MR_ALL_OF, &parts);
}

static const mr_formula *read_schema(mr_schema_compiler *compiler, const json_t *schema, int depth)
{
    mr_document *document = compiler->document;
    if (!schema || json_is_true(schema)) return &MR_ALWAYS;
    if (json_is_false(schema) || !mr_grammar_count_steps(compiler->grammar, 2)) return &MR_NEVER;
    if (!json_is_object(schema))
        return MALFORMED(compiler, "a schema must be an object or a boolean");

    size_t known = document->seen.count;
    int32_t number = mr_intern(&document->seen, &schema, sizeof schema);
    if (number < 0 || !mr_reserve(&document->formulas, &document->capacity, known + 1)) {
        mr_grammar_fail_memory(compiler->grammar);
        return &MR_NEVER;
    }
    if ((size_t)number == known) {
        document->formulas[number] = NULL; /* while it is being read */
        mr_grammar_count_steps(compiler->grammar, SCHEMA_STEPS);
        const mr_formula *formula = depth < MAX_DEPTH ? read_object(compiler, schema, depth) : NULL;
        document->formulas[number] = formula;
    }
    if (document->formulas[number]) return document->formulas[number];
    return MALFORMED(compiler,
                     "a \"$ref\" leads back to itself, or more than %d schemas nest on one value",
                     MAX_DEPTH);
}

const mr_formula *mr_schema_read(mr_schema_compiler *compiler, const json_t *schema)
{
    return read_schema(compiler, schema, 0);
}
