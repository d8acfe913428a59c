/* The reference-counted mr_constraint: a compiled grammar, a thinking budget, or both. matcher.c
 * also implements text/constraint.h. */
#pragma once

#include "text/constraint/masks/budget.h"
#include "text/constraint/masks/compiled.h"

/* Keeps its own reference to `compiled`, which is NULL if any text will do. The vocabulary must
 * outlive all matchers. */
mr_status mr_constraint_create(mr_constraint **out, mr_compiled_grammar *compiled,
                               mr_thinking_budget budget, const mr_vocabulary *vocabulary,
                               mr_error *err);
