#include "text/constraint/schema/constants.h"

#include "text/constraint/ambiguity.h"
#include "text/constraint/schema/number.h"
#include "text/constraint/schema/punctuation.h"
#include "text/constraint/schema/strings.h"

json_t *mr_constants_allowed(const mr_conjunction *all, const json_t *candidates,
                             const mr_formula *known)
{
    mr_grammar *g = all->compiler->grammar;
    json_t *allowed = json_array();
    if (!allowed) mr_grammar_fail_memory(g);
    for (size_t i = 0; i < json_array_size(candidates) && !mr_grammar_failed(g); i++) {
        json_t *value = json_array_get(candidates, i);
        const mr_formula *doubt = NULL;
        mr_truth verdict = mr_conjunction_evaluate(&doubt, all, value, known);
        if (verdict == MR_MAYBE && doubt) mr_formula_refuse(all->compiler, doubt);
        if (verdict >= (all->best_effort ? MR_MAYBE : MR_YES) && json_array_append(allowed, value))
            mr_grammar_fail_memory(g);
    }
    return allowed;
}

/* jansson iterates only forwards, so this builds forwards, using labels. */
static int32_t write_container(mr_schema_compiler *compiler, json_t *value)
{
    mr_grammar *g = compiler->grammar;
    mr_value_form form = compiler->form;
    int type = mr_type_of(value);
    size_t count = json_array_size(value) + json_object_size(value);
    int32_t first = MR_DEAD, at = MR_DEAD;
    void *entry = json_object_iter(value);
    for (size_t i = 0; i < count; i++, entry = json_object_iter_next(value, entry)) {
        const json_t *item = entry ? json_object_iter_value(entry) : json_array_get(value, i);
        int32_t after = mr_grammar_label(g);
        compiler->form = mr_form_within(form);
        int32_t part = mr_grammar_call(g, mr_constant_rule(compiler, item), after);
        compiler->form = form;
        if (entry) part = mr_punctuation_name(compiler, json_object_iter_key(entry), part);
        if (i)
            mr_grammar_link(g, at, mr_punctuation_comma(compiler, part));
        else
            first = part;
        at = after;
    }
    if (count) mr_grammar_link(g, at, mr_punctuation_close(compiler, type));
    return mr_punctuation_open(compiler, type, first, !count);
}

int32_t mr_constant_rule(mr_schema_compiler *compiler, const json_t *value)
{
    mr_grammar *g = compiler->grammar;
    if (json_is_object(value) || json_is_array(value))
        return write_container(compiler, (json_t *)value);
    if (json_is_string(value)) return mr_string_literal(compiler, mr_json_slice(value), MR_RETURN);
    if (json_is_number(value)) {
        char digits[32];
        mr_number_print(digits, mr_number_of(value));
        return mr_grammar_text(g, digits, MR_RETURN);
    }
    const char *word = json_is_null(value) ? "null" : json_is_true(value) ? "true" : "false";
    int32_t start = mr_grammar_text(g, word, MR_RETURN);
    /* One of Gemma's templates prints null as Python does. */
    if (compiler->form != MR_FORM_PYTHON &&
        !(json_is_null(value) && compiler->form == MR_FORM_GEMMA))
        return start;
    word = json_is_null(value) ? "None" : json_is_true(value) ? "True" : "False";
    return mr_grammar_either(g, start, mr_grammar_text(g, word, MR_RETURN));
}

int32_t mr_constants_rule(const mr_conjunction *all, const json_t *candidates,
                          const mr_formula *known)
{
    mr_grammar *g = all->compiler->grammar;
    json_t *allowed = mr_constants_allowed(all, candidates, known);
    int32_t start = MR_DEAD;
    size_t cost = 0;
    for (size_t i = 0; i < json_array_size(allowed); i++) {
        const json_t *value = json_array_get(allowed, i);
        if (all->mistakable && mr_string_is_mistaken(all, mr_json_slice(value))) continue;
        start = mr_grammar_either(g, start, mr_constant_rule(all->compiler, value));
        cost += json_is_array(value) || json_is_object(value) ? MR_COST_CONTAINER : MR_COST_LITERAL;
    }
    json_decref(allowed);
    return mr_ambiguity_add_cost(g, cost, start);
}
