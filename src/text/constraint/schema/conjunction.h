/* A conjunction is the list of terms that one value must satisfy. A term is an atom, a negated
 * atom, or a choice that has not been expanded yet. Failures are recorded in the grammar. */
#pragma once

#include "text/constraint/schema/evaluate.h"

enum { MR_MAX_TERMS = 128 };

typedef struct mr_conjunction {
    mr_schema_compiler *compiler;
    const struct mr_parameter *parameter; /* in MR_FORM_PARAMETER and MR_FORM_RAW */
    uint8_t types;                        /* the MR_TYPE_ bits that are left */
    uint8_t best_effort;                  /* the compiler's, so that it is part of a hash key */
    uint8_t form;                         /* an mr_value_form */
    uint8_t mistakable; /* in MR_FORM_RAW, the types that the text must not look like */
    int32_t count;
    const mr_formula *terms[MR_MAX_TERMS]; /* last, so that a hash key can omit unused entries */
} mr_conjunction;

static inline size_t mr_conjunction_bytes(const mr_conjunction *all)
{
    return offsetof(mr_conjunction, terms) + all->count * sizeof *all->terms;
}

/* The conjunction that any value satisfies, as a part of the value whose rule is being built. */
mr_conjunction mr_conjunction_of_anything(mr_schema_compiler *compiler);

void mr_conjunction_add(mr_conjunction *all, const mr_formula *formula);
void mr_conjunction_remove(mr_conjunction *all, int index);

/* The first term of a kind, or NULL. */
const mr_formula *mr_conjunction_find(const mr_conjunction *all, mr_formula_kind kind);

/* The bounds on the size of a string, an array or an object. */
mr_range mr_conjunction_size(const mr_conjunction *all, int type);

/* What the atoms that are not negated ask of a property's value. */
mr_conjunction mr_conjunction_property(const mr_conjunction *all, mr_key key);

/* As mr_evaluate(). `known` is a term that the value is known to satisfy, or NULL. */
mr_truth mr_conjunction_evaluate(const mr_formula **doubt, const mr_conjunction *all,
                                 const json_t *value, const mr_formula *known);

/* Whether no value satisfies the conjunction, or both it and `formula`. These are conservative:
 * false may mean that they could not tell. */
bool mr_conjunction_is_empty(const mr_conjunction *all);
bool mr_conjunction_excludes(const mr_conjunction *all, const mr_formula *formula);
