/* A schema as a Boolean formula. Its atoms are single assertions, such as "at least 3 items". As in
 * JSON Schema, an atom holds for every value that is not of its types.
 *
 * Formulas are hash-consed, so equal ones have the same address, and they last as long as the
 * compiler. After a failure, which is recorded in the grammar, a function may give any formula. */
#pragma once

#include "text/constraint/schema/schema.h"

enum {
    MR_TYPE_NULL = 1,
    MR_TYPE_BOOLEAN = 2,
    MR_TYPE_INTEGER = 4,
    MR_TYPE_FRACTION = 8,
    MR_TYPE_NUMBER = MR_TYPE_INTEGER | MR_TYPE_FRACTION,
    MR_TYPE_STRING = 16,
    MR_TYPE_ARRAY = 32,
    MR_TYPE_OBJECT = 64,
    MR_TYPE_ANY = 127,
};

typedef enum mr_formula_kind {
    MR_ALL_OF,
    MR_ANY_OF,
    MR_ONE_OF,
    MR_NOT,
    MR_OF_TYPE, /* the value has one of `types` */
    /* The atoms: */
    MR_ENUM,     /* `value` is the array of the constants */
    MR_MIN_SIZE, /* `number` characters, items or properties, according to `types` */
    MR_MAX_SIZE,
    MR_MINIMUM, /* `value`, which is itself excluded if `number` is 1 */
    MR_MAXIMUM,
    MR_MULTIPLE_OF, /* these three have the keyword's `value` */
    MR_PATTERN,
    MR_FORMAT,
    MR_ITEMS,    /* `value` has "prefixItems" and "items" */
    MR_CONTAINS, /* `value` is a schema */
    MR_UNIQUE_ITEMS,
    /* `value` has "properties", "patternProperties", "additionalProperties" and "required". The
     * parts are an MR_PATTERN for each key of "patternProperties". `number` is 1 if the atom stands
     * for a dependency, whose names do not describe the object. */
    MR_PROPERTIES,
    MR_PROPERTY_NAMES, /* `value` is a schema */
    MR_UNENFORCEABLE,  /* `value` is the message that says why, and `number` its status */
} mr_formula_kind;

typedef struct mr_formula {
    mr_formula_kind kind;
    int types;
    int32_t number;
    int32_t height; /* of the tree of its parts */
    const json_t *value;
    size_t count;
    const struct mr_formula *parts[];
} mr_formula;

extern const mr_formula MR_ALWAYS, MR_NEVER;

/* Formulas under collection. A zeroed list is empty. */
typedef struct mr_formulas {
    const mr_formula **items;
    size_t count, capacity;
} mr_formulas;

void mr_formulas_add(mr_formulas *list, mr_schema_compiler *compiler, const mr_formula *formula);

/* The formula with the fields of `head` and with `parts`, which it releases. */
const mr_formula *mr_formula_create(mr_schema_compiler *compiler, const mr_formula *head,
                                    mr_formulas *parts);

/* MR_ALL_OF, MR_ANY_OF or MR_ONE_OF, simplified. Releases `parts`. */
const mr_formula *mr_formula_join(mr_schema_compiler *compiler, mr_formula_kind kind,
                                  mr_formulas *parts);
const mr_formula *mr_formula_pair(mr_schema_compiler *compiler, mr_formula_kind kind,
                                  const mr_formula *first, const mr_formula *second);
const mr_formula *mr_formula_not(mr_schema_compiler *compiler, const mr_formula *formula);
const mr_formula *mr_formula_of_types(mr_schema_compiler *compiler, int types);
const mr_formula *mr_formula_atom(mr_schema_compiler *compiler, mr_formula_kind kind, int types,
                                  int32_t number, const json_t *value);

/* Stands for a keyword about `types` that cannot be enforced. It is refused only when a value of
 * those types is written, and never with `best_effort`, where both it and its negation hold. */
const mr_formula *mr_formula_unenforceable(mr_schema_compiler *compiler, int types,
                                           mr_status status, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* Fails the grammar with the cause of an MR_UNENFORCEABLE, unless `best_effort` is set. */
void mr_formula_refuse(mr_schema_compiler *compiler, const mr_formula *unenforceable);

/* Fails the grammar in the same way for `what`, which the caller then leaves out. */
void mr_schema_cannot_enforce(mr_schema_compiler *compiler, const char *what);

/* Takes a new reference, and gives a value that lasts as long as the compiler; or NULL after a
 * failure. Equal values that are shared have the same address. */
json_t *mr_schema_keep(mr_schema_compiler *compiler, json_t *value);
const json_t *mr_schema_share(mr_schema_compiler *compiler, json_t *value);

static inline const mr_formula *mr_formula_without_not(const mr_formula *formula)
{
    return formula->kind == MR_NOT ? formula->parts[0] : formula;
}
