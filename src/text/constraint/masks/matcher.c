#include "text/constraint/masks/matcher.h"

#include <stdatomic.h>

#include "text/constraint.h"

struct mr_constraint {
    atomic_int references;
    mr_compiled_grammar *compiled; /* or NULL */
    mr_thinking_budget budget;     /* at the start of a reply */
    const mr_vocabulary *vocabulary;
};

struct mr_matcher {
    mr_constraint *constraint;
    mr_grammar_cursor cursor;
    mr_thinking_budget budget;
    uint32_t narrowed[]; /* a mask, if there is a budget */
};

mr_status mr_constraint_create(mr_constraint **out, mr_compiled_grammar *compiled,
                               mr_thinking_budget budget, const mr_vocabulary *vocabulary,
                               mr_error *err)
{
    mr_constraint *constraint = *out = mr_alloc(1, sizeof **out);
    if (!constraint) return mr_fail_memory(err);
    atomic_init(&constraint->references, 1);
    constraint->compiled = compiled ? mr_compiled_grammar_retain(compiled) : NULL;
    constraint->budget = budget;
    constraint->vocabulary = vocabulary;
    return MR_OK;
}

void mr_constraint_free(mr_constraint *constraint)
{
    if (!constraint || atomic_fetch_sub(&constraint->references, 1) > 1) return;
    mr_compiled_grammar_free(constraint->compiled);
    mr_free(constraint);
}

mr_status mr_matcher_create(mr_matcher **out, const mr_constraint *constraint, mr_error *err)
{
    size_t n_words =
        constraint->budget.syntax ? mr_vocabulary_mask_words(constraint->vocabulary) : 0;
    mr_matcher *matcher = *out = mr_alloc(1, sizeof **out + n_words * sizeof(uint32_t));
    if (!matcher) return mr_fail_memory(err);
    matcher->constraint = (mr_constraint *)constraint; /* its meaning never changes */
    atomic_fetch_add(&matcher->constraint->references, 1);
    matcher->cursor.compiled = constraint->compiled;
    matcher->budget = constraint->budget;
    return MR_OK;
}

void mr_matcher_free(mr_matcher *matcher)
{
    if (!matcher) return;
    mr_grammar_cursor_release(&matcher->cursor);
    mr_constraint_free(matcher->constraint);
    mr_free(matcher);
}

mr_status mr_matcher_copy(mr_matcher **to, const mr_matcher *from, mr_error *err)
{
    if (!*to) MR_TRY(mr_matcher_create(to, from->constraint, err));
    mr_grammar_cursor_copy(&(*to)->cursor, &from->cursor);
    (*to)->budget = from->budget;
    return MR_OK;
}

mr_status mr_matcher_mask(const uint32_t **mask, mr_matcher *matcher, mr_error *err)
{
    const mr_vocabulary *vocabulary = matcher->constraint->vocabulary;
    const uint32_t *allowed = mr_vocabulary_full_mask(vocabulary);
    *mask = NULL;
    if (matcher->cursor.compiled) MR_TRY(mr_grammar_cursor_mask(&allowed, &matcher->cursor, err));
    /* A call inside the reasoning is finished first, or the closing marker could land in a string.
     */
    bool in_call =
        matcher->budget.in_reasoning && !matcher->budget.matched && !mr_matcher_is_free(matcher);
    if (mr_thinking_budget_restricts(&matcher->budget) && !in_call) {
        mr_thinking_budget_narrow(matcher->narrowed, &matcher->budget, vocabulary, allowed);
        allowed = matcher->narrowed;
    }
    *mask = allowed;
    return MR_OK;
}

mr_status mr_matcher_accept(mr_matcher *matcher, int32_t token, mr_error *err)
{
    if (matcher->cursor.compiled) MR_TRY(mr_grammar_cursor_accept(&matcher->cursor, token, err));
    mr_thinking_budget_advance(&matcher->budget,
                               mr_vocabulary_text(matcher->constraint->vocabulary, token));
    return MR_OK;
}

bool mr_matcher_is_free(const mr_matcher *matcher)
{
    return !matcher->cursor.compiled || matcher->cursor.in_free_text;
}
