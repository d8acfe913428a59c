#include "text/constraint/schema/parameters.h"

#include "text/constraint/ambiguity.h"
#include "text/constraint/schema/document.h"
#include "text/constraint/schema/rules.h"
#include "text/reply/converter.h"
#include "text/reply/types.h"

enum { LOOKUP_STEPS = 64 };

mr_conjunction mr_parameter_value(const mr_conjunction *object, mr_key key)
{
    mr_schema_compiler *compiler = object->compiler;
    mr_conjunction value = mr_conjunction_property(object, key);
    if (value.form != MR_FORM_PARAMETER) return value;
    mr_grammar_count_steps(compiler->grammar, LOOKUP_STEPS);
    mr_parameter found = mr_parameter_find(compiler->document->root,
                                           key.name ? mr_slice_of(key.name) : (mr_slice){0});
    int32_t number = mr_intern(&compiler->parameters, &found, sizeof found);
    if (number < 0)
        mr_grammar_fail_memory(compiler->grammar);
    else
        value.parameter = compiler->parameters.items[number].key;
    return value;
}

/* The types other than strings whose text the parser takes for them. */
static int types_read(const mr_parameter *parameter)
{
    static const int TYPES[] = {
        [JSON_OBJECT] = MR_TYPE_OBJECT,   [JSON_ARRAY] = MR_TYPE_ARRAY,
        [JSON_INTEGER] = MR_TYPE_INTEGER, [JSON_REAL] = MR_TYPE_NUMBER,
        [JSON_TRUE] = MR_TYPE_BOOLEAN,    [JSON_FALSE] = MR_TYPE_BOOLEAN,
        [JSON_NULL] = MR_TYPE_NULL,
    };
    int types = 0;
    for (size_t type = 0; type < MR_COUNT(TYPES); type++)
        if (mr_parameter_reads(parameter, type)) types |= TYPES[type];
    return types;
}

/* Whether every value of `types` is sure to satisfy `all`. */
static bool takes_all(const mr_conjunction *all, int types)
{
    mr_conjunction any = mr_conjunction_of_anything(all->compiler);
    any.types = types;
    bool takes = (all->types & types) == types;
    for (int i = 0; takes && i < all->count; i++)
        takes = mr_conjunction_excludes(&any, mr_formula_not(all->compiler, all->terms[i]));
    return takes;
}

/* The types that a string must not look like, since the value that it became could be invalid. */
static int find_mistakable(const mr_conjunction *all)
{
    int read = types_read(all->parameter), mistakable = 0;
    for (int type = 1; type < MR_TYPE_ANY; type <<= 1) {
        int values = type == MR_TYPE_FRACTION ? MR_TYPE_NUMBER : type; /* 1.0 is an integer */
        if (read & type && !takes_all(all, values)) mistakable |= type;
    }
    return mistakable;
}

/* The parser takes the text of a string that the schema lists for that string. If the string is not
 * valid here, then a value with the same text cannot be written. */
static void exclude_if_shadowed(mr_conjunction *others, const mr_conjunction *all,
                                const json_t *listed)
{
    mr_schema_compiler *compiler = all->compiler;
    if (!json_is_string(listed) || !mr_grammar_count_steps(compiler->grammar, LOOKUP_STEPS)) return;
    mr_buffer json = {0};
    const mr_formula *doubt;
    if (mr_convert_value(&json, mr_json_slice(listed)) && !json.failed && *json.data != '"' &&
        mr_conjunction_evaluate(&doubt, all, listed, NULL) != MR_YES) {
        json_t *value = mr_decode_json(&json, mr_slice_buffer(&json));
        const json_t *list = value ? mr_schema_keep(compiler, json_pack("[o]", value)) : NULL;
        const mr_formula *same = mr_formula_atom(compiler, MR_ENUM, MR_TYPE_ANY, 0, list);
        if (list) mr_conjunction_add(others, mr_formula_not(compiler, same));
    }
    if (json.failed) mr_grammar_fail_memory(compiler->grammar);
    mr_buffer_release(&json);
}

static mr_conjunction without_strings(const mr_conjunction *all)
{
    mr_conjunction others = *all;
    others.form = MR_FORM_JSON_IN_TAGS;
    others.parameter = NULL;
    others.types &= types_read(all->parameter);
    if (!others.types || !mr_parameter_may_be_string(all->parameter)) return others;
    mr_alternatives listing;
    mr_parameter_alternatives(&listing, all->parameter);
    for (size_t at = 0; at < listing.count; at++) {
        const json_t *choices = json_object_get(listing.schemas[at], "enum");
        exclude_if_shadowed(&others, all, json_object_get(listing.schemas[at], "const"));
        for (size_t i = 0; i < json_array_size(choices); i++)
            exclude_if_shadowed(&others, all, json_array_get(choices, i));
    }
    return others;
}

static int32_t write_python_constants(const mr_conjunction *all, int32_t next)
{
    const struct {
        const char *word;
        const json_t *value;
    } constants[] = {{"None", json_null()}, {"True", json_true()}, {"False", json_false()}};
    mr_grammar *g = all->compiler->grammar;
    int32_t start = MR_DEAD;
    for (size_t i = 0; i < MR_COUNT(constants); i++) {
        const mr_formula *doubt;
        mr_truth verdict = mr_conjunction_evaluate(&doubt, all, constants[i].value, NULL);
        if (verdict >= (all->best_effort ? MR_MAYBE : MR_YES))
            start = mr_grammar_either(g, start, mr_grammar_text(g, constants[i].word, next));
    }
    return start;
}

static int32_t write_string(const mr_conjunction *all, int32_t padding)
{
    if (!(all->types & MR_TYPE_STRING)) return MR_DEAD;
    mr_conjunction strings = *all;
    strings.form = MR_FORM_RAW;
    strings.types = MR_TYPE_STRING;
    strings.mistakable = find_mistakable(all);
    if (!strings.mistakable) strings.parameter = NULL; /* so that parameters share the rule */
    /* A model that leaves out the padding has ended the value all the same. The parser would drop a
     * last newline of the text in its place, which matters only if the text is held to something.
     */
    if (padding != MR_RETURN && takes_all(all, MR_TYPE_STRING))
        padding = mr_grammar_either(all->compiler->grammar, padding, MR_RETURN);
    return mr_rule_call(&strings, padding);
}

int32_t mr_parameter_rule(const mr_conjunction *all)
{
    mr_grammar *g = all->compiler->grammar;
    const mr_call_syntax *syntax = all->compiler->syntax;
    int32_t padding = mr_grammar_text(g, syntax->padded_values ? "\n" : "", MR_RETURN);
    mr_conjunction others = without_strings(all);
    int32_t start = mr_rule_call(&others, padding);
    if (syntax->python_constants)
        start = mr_grammar_either(g, start, write_python_constants(&others, padding));
    return mr_ambiguity_either(g, start, write_string(all, padding));
}

int32_t mr_parameters_as_json(const mr_conjunction *all)
{
    mr_conjunction json = *all;
    json.form = MR_FORM_JSON_IN_CALL;
    return mr_rule_call(&json, mr_grammar_text(all->compiler->grammar, "\n", MR_RETURN));
}
