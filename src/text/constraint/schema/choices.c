#include "text/constraint/schema/choices.h"

#include "text/constraint/ambiguity.h"
#include "text/constraint/schema/rules.h"

enum { MAX_NESTED_CHOICES = 96 };

/* The branches of one choice, as they are built. */
typedef struct expansion {
    mr_conjunction rest; /* the other terms */
    mr_value_writer *write;
    int depth;
    int32_t start;
    int types; /* of the branches so far */
} expansion;

static int32_t expand(const mr_conjunction *all, mr_value_writer *write, int depth);

static bool is_choice(const mr_formula *term)
{
    return mr_formula_without_not(term)->kind < MR_NOT;
}

static mr_conjunction with(const mr_conjunction *all, const mr_formula *formula)
{
    mr_conjunction narrowed = *all;
    mr_conjunction_add(&narrowed, formula);
    return narrowed;
}

static void add_branch(expansion *e, const mr_conjunction *branch)
{
    mr_grammar *g = branch->compiler->grammar;
    int32_t start = expand(branch, e->write, e->depth + 1);
    e->start = e->types & branch->types ? mr_ambiguity_either(g, e->start, start)
                                        : mr_grammar_either(g, e->start, start);
    e->types |= branch->types;
}

/* Negates each branch of `choice` but the one at `taken`. Most are ruled out already, by their type
 * or by a constant. */
static void exclude_others(mr_conjunction *all, const mr_formula *choice, size_t taken)
{
    mr_conjunction before = *all;
    for (size_t i = 0; i < choice->count && all->types; i++)
        if (i != taken && !mr_conjunction_excludes(&before, choice->parts[i]))
            mr_conjunction_add(all, mr_formula_not(all->compiler, choice->parts[i]));
}

/* A value fails "oneOf" if it satisfies no branch, or two. */
static void expand_not_one_of(expansion *e, const mr_formula *choice)
{
    mr_schema_compiler *compiler = e->rest.compiler;
    mr_conjunction branch = e->rest;
    exclude_others(&branch, choice, SIZE_MAX);
    add_branch(e, &branch);
    for (size_t i = 0; i < choice->count && !mr_grammar_failed(compiler->grammar); i++) {
        mr_conjunction one = with(&e->rest, choice->parts[i]);
        for (size_t j = 0; j < i; j++) {
            if (mr_conjunction_excludes(&one, choice->parts[j])) continue;
            branch = with(&one, choice->parts[j]);
            add_branch(e, &branch);
        }
    }
}

static void expand_parts(expansion *e, const mr_formula *choice, bool negated)
{
    mr_schema_compiler *compiler = e->rest.compiler;
    for (size_t i = 0; i < choice->count && !mr_grammar_failed(compiler->grammar); i++) {
        const mr_formula *part = choice->parts[i];
        mr_conjunction branch = with(&e->rest, negated ? mr_formula_not(compiler, part) : part);
        if (choice->kind == MR_ONE_OF && !compiler->best_effort) exclude_others(&branch, choice, i);
        add_branch(e, &branch);
    }
}

static int32_t expand(const mr_conjunction *all, mr_value_writer *write, int depth)
{
    if (!all->types || !mr_rule_try_alternative(all->compiler)) return MR_DEAD;
    int index = 0;
    while (index < all->count && !is_choice(all->terms[index])) index++;
    if (index == all->count || mr_conjunction_find(all, MR_ENUM)) return write(all);
    if (depth == MAX_NESTED_CHOICES)
        return mr_grammar_fail(
            all->compiler->grammar, MR_ERR_UNSUPPORTED,
            "the schema is too large: it makes more than %d choices on one value",
            MAX_NESTED_CHOICES);
    if (depth && mr_conjunction_is_empty(all)) return MR_DEAD;

    const mr_formula *term = all->terms[index], *choice = mr_formula_without_not(term);
    expansion e = {*all, write, .depth = depth};
    mr_conjunction_remove(&e.rest, index);
    if (term != choice && mr_conjunction_excludes(&e.rest, choice))
        add_branch(&e, &e.rest);
    else if (term != choice && choice->kind == MR_ONE_OF)
        expand_not_one_of(&e, choice);
    else
        expand_parts(&e, choice, term != choice);
    return e.start;
}

int32_t mr_choices_expand(const mr_conjunction *all, mr_value_writer *write)
{
    return expand(all, write, 0);
}
