/* Validates a known value against a formula, for the constants of "enum" and for property names;
 * and finds what an atom asks of an item or a property. */
#pragma once

#include "text/constraint/schema/formula.h"

/* Kleene's three truth values. It is MR_MAYBE where a keyword cannot be enforced, and where a
 * string lies between the subset and the superset of a format. */
typedef enum mr_truth { MR_NO, MR_MAYBE, MR_YES } mr_truth;

/* `*doubt` is set to an MR_UNENFORCEABLE if one is met. */
mr_truth mr_evaluate(const mr_formula **doubt, mr_schema_compiler *compiler,
                     const mr_formula *formula, const json_t *value);

int mr_type_of(const json_t *value);
bool mr_is_listed(mr_grammar *grammar, const json_t *value, const json_t *list);

/* A property's key. Without a `name` it stands for all the keys that no "properties" names, and
 * that pass the same tests: the parts of MR_PROPERTIES, and the schemas of MR_PROPERTY_NAMES. */
typedef struct mr_key {
    const char *name;
    const mr_formulas *tests;
    uint64_t passed; /* a bit for each test */
} mr_key;

/* What an MR_PROPERTIES or MR_PROPERTY_NAMES asks of the value at `key`. */
const mr_formula *mr_formula_of_property(mr_schema_compiler *compiler, const mr_formula *atom,
                                         mr_key key);

/* Whether "properties" or "patternProperties" of an MR_PROPERTIES covers `key`. */
bool mr_formula_covers(mr_schema_compiler *compiler, const mr_formula *atom, mr_key key);

/* What an MR_ITEMS asks of an item. */
const mr_formula *mr_formula_of_item(mr_schema_compiler *compiler, const mr_formula *atom,
                                     size_t index);
