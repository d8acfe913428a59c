/* Expands the choices of a conjunction, which gives its disjunctive normal form. */
#pragma once

#include "text/constraint/schema/conjunction.h"

/* Builds the rule for a conjunction that has an MR_ENUM, or else has no choices. */
typedef int32_t mr_value_writer(const mr_conjunction *all);

/* The rule for `all`: the union of what `write` gives for each way to make its choices. */
int32_t mr_choices_expand(const mr_conjunction *all, mr_value_writer *write);
