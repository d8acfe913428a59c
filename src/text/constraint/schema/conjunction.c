#include "text/constraint/schema/conjunction.h"

#include "base/numbers.h"

enum { COPY_STEPS = 8 }; /* to copy a conjunction */

/* How far mr_conjunction_is_empty() looks into choices and required properties. */
enum { LOOKAHEAD = 3 };

mr_conjunction mr_conjunction_of_anything(mr_schema_compiler *compiler)
{
    mr_grammar_count_steps(compiler->grammar, COPY_STEPS);
    return (mr_conjunction){compiler, .types = MR_TYPE_ANY, .best_effort = compiler->best_effort,
                            .form = mr_form_within(compiler->form)};
}

static void add_term(mr_conjunction *all, const mr_formula *term)
{
    const mr_formula *core = mr_formula_without_not(term);
    if (term->kind == MR_NOT) all->types &= term->types;
    if (!(all->types & term->types) || (core->kind == MR_UNENFORCEABLE && all->best_effort)) return;
    for (int i = 0; i < all->count; i++) {
        if (mr_formula_without_not(all->terms[i]) != core) continue;
        if (all->terms[i] != term) all->types = 0;
        return;
    }
    if (all->count < MR_MAX_TERMS)
        all->terms[all->count++] = term;
    else
        mr_grammar_fail(all->compiler->grammar, MR_ERR_UNSUPPORTED,
                        "the schema is too large: \"allOf\", \"oneOf\" and their like put more "
                        "than %d assertions on one value",
                        MR_MAX_TERMS);
}

/* Negating an MR_ALL_OF is a choice of the part that fails, unless the types leave only one. */
static void add_negated_all_of(mr_conjunction *all, const mr_formula *negation)
{
    const mr_formula *whole = negation->parts[0], *failing = &MR_ALWAYS;
    size_t n_failing = 0;
    mr_grammar_count_steps(all->compiler->grammar, whole->count);
    for (size_t i = 0; i < whole->count; i++) {
        const mr_formula *part = whole->parts[i];
        int types = part->kind == MR_OF_TYPE ? ~part->types : part->types; /* that can fail it */
        if (part->kind != MR_NOT && !(types & all->types)) continue;
        failing = part;
        n_failing++;
    }
    if (n_failing > 1)
        add_term(all, negation);
    else
        mr_conjunction_add(all, mr_formula_not(all->compiler, failing));
}

void mr_conjunction_add(mr_conjunction *all, const mr_formula *formula)
{
    const mr_formula *core = mr_formula_without_not(formula);
    if (!all->types || !mr_grammar_count_steps(all->compiler->grammar, 1 + all->count / 8)) return;
    if (formula->kind == MR_OF_TYPE)
        all->types &= formula->types;
    else if (formula->kind == MR_ALL_OF)
        for (size_t i = 0; i < formula->count; i++) mr_conjunction_add(all, formula->parts[i]);
    else if (formula->kind == MR_NOT && core->kind == MR_ANY_OF)
        for (size_t i = 0; i < core->count; i++)
            mr_conjunction_add(all, mr_formula_not(all->compiler, core->parts[i]));
    else if (formula->kind == MR_NOT && core->kind == MR_ALL_OF)
        add_negated_all_of(all, formula);
    else
        add_term(all, formula);
}

void mr_conjunction_remove(mr_conjunction *all, int index)
{
    all->count--;
    memmove(all->terms + index, all->terms + index + 1, (all->count - index) * sizeof *all->terms);
}

const mr_formula *mr_conjunction_find(const mr_conjunction *all, mr_formula_kind kind)
{
    for (int i = 0; i < all->count; i++)
        if (all->terms[i]->kind == kind) return all->terms[i];
    return NULL;
}

mr_range mr_conjunction_size(const mr_conjunction *all, int type)
{
    mr_range size = MR_ANY_LENGTH;
    for (int i = 0; i < all->count; i++) {
        const mr_formula *term = all->terms[i];
        if (term->types != type) continue;
        if (term->kind == MR_MIN_SIZE) size.low = MR_MAX(size.low, term->number);
        if (term->kind == MR_MAX_SIZE) size.high = MR_MIN(size.high, term->number);
    }
    return size;
}

mr_conjunction mr_conjunction_property(const mr_conjunction *all, mr_key key)
{
    mr_conjunction value = mr_conjunction_of_anything(all->compiler);
    for (int i = 0; i < all->count; i++)
        if (all->terms[i]->kind == MR_PROPERTIES || all->terms[i]->kind == MR_PROPERTY_NAMES)
            mr_conjunction_add(&value, mr_formula_of_property(all->compiler, all->terms[i], key));
    return value;
}

mr_truth mr_conjunction_evaluate(const mr_formula **doubt, const mr_conjunction *all,
                                 const json_t *value, const mr_formula *known)
{
    mr_grammar_count_steps(all->compiler->grammar, 1);
    mr_truth verdict = all->types & mr_type_of(value) ? MR_YES : MR_NO;
    for (int i = 0; i < all->count && verdict != MR_NO; i++) {
        if (all->terms[i] == known) continue;
        mr_truth holds = mr_evaluate(doubt, all->compiler, all->terms[i], value);
        verdict = MR_MIN(verdict, holds);
    }
    return verdict;
}

static bool is_empty(const mr_conjunction *all, int lookahead);

static bool excludes(const mr_conjunction *all, const mr_formula *formula, int lookahead)
{
    if (!mr_grammar_count_steps(all->compiler->grammar, COPY_STEPS)) return true;
    mr_conjunction narrowed = *all;
    mr_conjunction_add(&narrowed, formula);
    return is_empty(&narrowed, lookahead);
}

static bool lacks_required_property(const mr_conjunction *all, const mr_formula *atom,
                                    int lookahead)
{
    const json_t *required = json_object_get(atom->value, "required");
    for (size_t i = 0; i < json_array_size(required); i++) {
        mr_key key = {.name = json_string_value(json_array_get(required, i))};
        mr_conjunction value = mr_conjunction_property(all, key);
        if (is_empty(&value, lookahead)) return true;
    }
    return false;
}

/* Whether an object is sure to satisfy an atom that has only "properties", as the "if" of a tagged
 * union has. */
static bool implies_properties(const mr_conjunction *all, const mr_formula *atom, int lookahead)
{
    json_t *properties = json_object_get(atom->value, "properties");
    if (!properties || json_object_size(atom->value) > 1) return false;
    for (void *at = json_object_iter(properties); at; at = json_object_iter_next(properties, at)) {
        mr_key key = {.name = json_object_iter_key(at)};
        mr_conjunction value = mr_conjunction_property(all, key);
        const mr_formula *asked = mr_formula_of_property(all->compiler, atom, key);
        if (!excludes(&value, mr_formula_not(all->compiler, asked), lookahead)) return false;
    }
    return true;
}

static bool lacks_branch(const mr_conjunction *all, int index, int lookahead)
{
    const mr_formula *choice = all->terms[index];
    mr_conjunction rest = *all;
    mr_conjunction_remove(&rest, index);
    for (size_t i = 0; i < choice->count; i++)
        if (!excludes(&rest, choice->parts[i], lookahead)) return false;
    return true;
}

static bool is_empty(const mr_conjunction *all, int lookahead)
{
    if (!all->types || !mr_grammar_count_steps(all->compiler->grammar, 1 + all->count / 4))
        return true;
    const mr_formula *constants = mr_conjunction_find(all, MR_ENUM), *doubt;
    for (size_t i = 0; constants && i < json_array_size(constants->value); i++)
        if (mr_conjunction_evaluate(&doubt, all, json_array_get(constants->value, i), constants))
            return false;
    if (constants) return true;

    mr_range size = mr_conjunction_size(all, all->types);
    if (size.low > size.high) return true;
    for (int i = 0; lookahead && all->types == MR_TYPE_OBJECT && i < all->count; i++) {
        const mr_formula *atom = mr_formula_without_not(all->terms[i]);
        if (atom->kind == MR_PROPERTIES &&
            (atom == all->terms[i] ? lacks_required_property(all, atom, lookahead - 1)
                                   : implies_properties(all, atom, lookahead - 1)))
            return true;
    }
    for (int i = 0; lookahead && i < all->count; i++) /* only the first, or the work multiplies */
        if (all->terms[i]->kind == MR_ANY_OF || all->terms[i]->kind == MR_ONE_OF)
            return lacks_branch(all, i, lookahead - 1);
    return false;
}

bool mr_conjunction_is_empty(const mr_conjunction *all)
{
    return is_empty(all, LOOKAHEAD);
}

bool mr_conjunction_excludes(const mr_conjunction *all, const mr_formula *formula)
{
    return formula == &MR_NEVER || excludes(all, formula, LOOKAHEAD);
}
