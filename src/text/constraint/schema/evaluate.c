#include "text/constraint/schema/evaluate.h"

#include <math.h>

#include "base/numbers.h"
#include "text/constraint/schema/formats.h"
#include "text/constraint/schema/number.h"
#include "text/constraint/schema/reader.h"

enum { MAX_RECURSION = 512, LOOKUP_STEPS = 4 };

int mr_type_of(const json_t *value)
{
    if (json_is_null(value)) return MR_TYPE_NULL;
    if (json_is_boolean(value)) return MR_TYPE_BOOLEAN;
    if (json_is_string(value)) return MR_TYPE_STRING;
    if (json_is_array(value)) return MR_TYPE_ARRAY;
    if (json_is_object(value)) return MR_TYPE_OBJECT;
    double number = json_number_value(value);
    return number == floor(number) ? MR_TYPE_INTEGER : MR_TYPE_FRACTION;
}

/* As json_equal(), except that 1 equals 1.0. */
static bool same_value(mr_grammar *grammar, const json_t *a, const json_t *b)
{
    if (!b || !mr_grammar_count_steps(grammar, 1 + json_string_length(a) / 64)) return false;
    if (json_is_number(a) && json_is_number(b)) return mr_number_of(a) == mr_number_of(b);
    if (json_typeof(a) != json_typeof(b) || json_array_size(a) != json_array_size(b) ||
        json_object_size(a) != json_object_size(b))
        return false;
    for (size_t i = 0; i < json_array_size(a); i++)
        if (!same_value(grammar, json_array_get(a, i), json_array_get(b, i))) return false;
    const char *name;
    json_t *part;
    json_object_foreach((json_t *)a, name, part)
    {
        if (!same_value(grammar, part, json_object_get(b, name))) return false;
    }
    return mr_slice_equal(mr_json_slice(a), mr_json_slice(b));
}

static bool is_among_first(mr_grammar *grammar, const json_t *value, const json_t *list,
                           size_t count)
{
    for (size_t i = 0; i < count && !mr_grammar_failed(grammar); i++)
        if (same_value(grammar, value, json_array_get(list, i))) return true;
    return false;
}

bool mr_is_listed(mr_grammar *grammar, const json_t *value, const json_t *list)
{
    return is_among_first(grammar, value, list, json_array_size(list));
}

static mr_truth truth(bool holds)
{
    return holds ? MR_YES : MR_NO;
}

static mr_truth both(mr_truth a, mr_truth b)
{
    return MR_MIN(a, b);
}

static mr_truth either(mr_truth a, mr_truth b)
{
    return MR_MAX(a, b);
}

/* ---- Items and properties -------------------------------------------------------------------- */

static mr_truth passes(mr_schema_compiler *compiler, const mr_formula *test, mr_key key)
{
    if (!key.name) {
        for (size_t i = 0; i < key.tests->count; i++)
            if (key.tests->items[i] == test) return truth(key.passed >> i & 1);
        return MR_MAYBE;
    }
    const mr_formula *doubt;
    json_t *name = json_string(key.name);
    if (!name) mr_grammar_fail_memory(compiler->grammar);
    mr_truth verdict = name ? mr_evaluate(&doubt, compiler, test, name) : MR_NO;
    json_decref(name);
    return verdict;
}

static bool matches_part(mr_schema_compiler *compiler, const mr_formula *atom, size_t i, mr_key key)
{
    return atom->parts[i]->kind == MR_PATTERN && passes(compiler, atom->parts[i], key) == MR_YES;
}

static const json_t *named_schema(mr_grammar *grammar, const mr_formula *atom, mr_key key)
{
    mr_grammar_count_steps(grammar,
                           LOOKUP_STEPS + atom->count + (key.name ? strlen(key.name) / 16 : 0));
    return json_object_get(json_object_get(atom->value, "properties"), key.name);
}

bool mr_formula_covers(mr_schema_compiler *compiler, const mr_formula *atom, mr_key key)
{
    bool covered = named_schema(compiler->grammar, atom, key);
    for (size_t i = 0; i < atom->count && !covered; i++)
        covered = matches_part(compiler, atom, i, key);
    return covered;
}

const mr_formula *mr_formula_of_property(mr_schema_compiler *compiler, const mr_formula *atom,
                                         mr_key key)
{
    if (atom->kind == MR_PROPERTY_NAMES) {
        mr_truth allowed = passes(compiler, mr_schema_read(compiler, atom->value), key);
        if (allowed != MR_MAYBE) return allowed == MR_YES ? &MR_ALWAYS : &MR_NEVER;
        return mr_formula_unenforceable(compiler, MR_TYPE_ANY, MR_ERR_UNSUPPORTED,
                                        "\"propertyNames\" cannot be enforced on \"%.100s\"",
                                        key.name ? key.name : "");
    }
    const json_t *named = named_schema(compiler->grammar, atom, key);
    const mr_formula *formula = mr_schema_read(compiler, named);
    bool covered = named;
    json_t *by_pattern = json_object_get(atom->value, "patternProperties");
    void *entry = json_object_iter(by_pattern);
    for (size_t i = 0; i < atom->count; i++, entry = json_object_iter_next(by_pattern, entry)) {
        if (!matches_part(compiler, atom, i, key)) continue;
        covered = true;
        formula = mr_formula_pair(compiler, MR_ALL_OF, formula,
                                  mr_schema_read(compiler, json_object_iter_value(entry)));
    }
    return covered ? formula
                   : mr_schema_read(compiler, json_object_get(atom->value, "additionalProperties"));
}

const mr_formula *mr_formula_of_item(mr_schema_compiler *compiler, const mr_formula *atom,
                                     size_t index)
{
    const json_t *listed = json_array_get(json_object_get(atom->value, "prefixItems"), index);
    return mr_schema_read(compiler, listed ? listed : json_object_get(atom->value, "items"));
}

/* ---- Validation ------------------------------------------------------------------------------ */

typedef struct evaluation {
    mr_schema_compiler *compiler;
    const mr_formula **doubt;
    int depth;
} evaluation;

static mr_truth evaluate(evaluation e, const mr_formula *formula, const json_t *value);

static size_t size_of(mr_grammar *grammar, const json_t *value)
{
    mr_slice text = mr_json_slice(value);
    size_t size = json_array_size(value) + json_object_size(value);
    mr_grammar_count_steps(grammar, text.length / 16);
    for (size_t i = 0; i < text.length; i++) size += (text.data[i] & 0xC0) != 0x80;
    return size;
}

static bool matches(mr_patterns *patterns, mr_slice regex, const json_t *text)
{
    return mr_pattern_matches(patterns, mr_pattern_from_regex(patterns, regex, 1), MR_ANY_LENGTH,
                              mr_json_slice(text));
}

static mr_truth has_format(mr_patterns *patterns, const json_t *name, const json_t *text)
{
    const mr_string_format *format = mr_string_format_find(json_string_value(name));
    if (matches(patterns, mr_slice_of(format->subset), text)) return MR_YES;
    return matches(patterns, mr_slice_of(format->superset), text) ? MR_MAYBE : MR_NO;
}

static mr_truth is_within(const mr_formula *bound, long double number)
{
    long double limit = mr_number_of(bound->value);
    if (number == limit) return truth(!bound->number);
    return truth((number > limit) == (bound->kind == MR_MINIMUM));
}

static mr_truth evaluate_one_of(evaluation e, const mr_formula *formula, const json_t *value)
{
    size_t counts[MR_YES + 1] = {0};
    for (size_t i = 0; i < formula->count; i++) counts[evaluate(e, formula->parts[i], value)]++;
    if (counts[MR_YES] > 1) return MR_NO;
    return counts[MR_MAYBE] ? MR_MAYBE : truth(counts[MR_YES]);
}

static mr_truth evaluate_array(evaluation e, const mr_formula *atom, const json_t *array)
{
    mr_truth verdict = truth(atom->kind != MR_CONTAINS);
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *item = json_array_get(array, i);
        if (atom->kind == MR_CONTAINS)
            verdict = either(verdict, evaluate(e, mr_schema_read(e.compiler, atom->value), item));
        else if (atom->kind == MR_ITEMS)
            verdict = both(verdict, evaluate(e, mr_formula_of_item(e.compiler, atom, i), item));
        else if (is_among_first(e.compiler->grammar, item, array, i))
            return MR_NO;
    }
    return verdict;
}

static mr_truth evaluate_object(evaluation e, const mr_formula *atom, const json_t *object)
{
    const json_t *required =
        atom->kind == MR_PROPERTIES ? json_object_get(atom->value, "required") : NULL;
    mr_grammar_count_steps(e.compiler->grammar, LOOKUP_STEPS * json_array_size(required));
    for (size_t i = 0; i < json_array_size(required); i++)
        if (!json_object_get(object, json_string_value(json_array_get(required, i)))) return MR_NO;
    mr_truth verdict = MR_YES;
    const char *name;
    json_t *part;
    json_object_foreach((json_t *)object, name, part)
    {
        const mr_formula *asked = mr_formula_of_property(e.compiler, atom, (mr_key){.name = name});
        verdict = both(verdict, evaluate(e, asked, part));
    }
    return verdict;
}

static mr_truth evaluate(evaluation e, const mr_formula *formula, const json_t *value)
{
    mr_grammar *g = e.compiler->grammar;
    if (++e.depth > MAX_RECURSION)
        mr_grammar_fail(g, MR_ERR_UNSUPPORTED,
                        "the schema is too large: a constant meets more than %d nested schemas",
                        MAX_RECURSION);
    if (!mr_grammar_count_steps(g, 2)) return MR_NO;
    bool applies = formula->types & mr_type_of(value);
    if (formula->kind == MR_OF_TYPE) return truth(applies);
    if (formula->kind == MR_NOT) return MR_YES - evaluate(e, formula->parts[0], value);
    if (!applies) return MR_YES;

    mr_truth verdict = truth(formula->kind == MR_ALL_OF);
    switch (formula->kind) {
    case MR_ALL_OF:
        for (size_t i = 0; i < formula->count && verdict != MR_NO; i++)
            verdict = both(verdict, evaluate(e, formula->parts[i], value));
        return verdict;
    case MR_ANY_OF:
        for (size_t i = 0; i < formula->count && verdict != MR_YES; i++)
            verdict = either(verdict, evaluate(e, formula->parts[i], value));
        return verdict;
    case MR_ONE_OF: return evaluate_one_of(e, formula, value);
    case MR_ENUM: return truth(mr_is_listed(g, value, formula->value));
    case MR_MIN_SIZE: return truth((int64_t)size_of(g, value) >= formula->number);
    case MR_MAX_SIZE: return truth((int64_t)size_of(g, value) <= formula->number);
    case MR_MINIMUM:
    case MR_MAXIMUM: return is_within(formula, mr_number_of(value));
    case MR_MULTIPLE_OF:
        return truth(mr_number_is_multiple(g, mr_number_of(value), mr_number_of(formula->value)));
    case MR_PATTERN:
        return truth(matches(&e.compiler->patterns, mr_json_slice(formula->value), value));
    case MR_FORMAT: return has_format(&e.compiler->patterns, formula->value, value);
    case MR_ITEMS:
    case MR_CONTAINS:
    case MR_UNIQUE_ITEMS: return evaluate_array(e, formula, value);
    case MR_PROPERTIES:
    case MR_PROPERTY_NAMES: return evaluate_object(e, formula, value);
    default: *e.doubt = formula; return MR_MAYBE;
    }
}

mr_truth mr_evaluate(const mr_formula **doubt, mr_schema_compiler *compiler,
                     const mr_formula *formula, const json_t *value)
{
    return evaluate((evaluation){compiler, doubt, 0}, formula, value);
}
