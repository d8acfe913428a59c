/* Writes the values of "const" and "enum". */
#pragma once

#include "text/constraint/schema/conjunction.h"

/* Those of `candidates` that satisfy `all`, as a new array; or NULL after a failure. `known` is as
 * for mr_conjunction_evaluate(). */
json_t *mr_constants_allowed(const mr_conjunction *all, const json_t *candidates,
                             const mr_formula *known);

/* The rule for one value; and for any of those that mr_constants_allowed() gives. */
int32_t mr_constant_rule(mr_schema_compiler *compiler, const json_t *value);
int32_t mr_constants_rule(const mr_conjunction *all, const json_t *candidates,
                          const mr_formula *known);
