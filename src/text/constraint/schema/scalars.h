/* The leaves of the schema compiler: strings, numbers and constants. Each function returns a
 * rule. */
#pragma once

#include "text/constraint/schema/conjunction.h"
#include "text/constraint/schema/schema.h"

int32_t mr_scalar_string(mr_schema_compiler *compiler, const mr_conjunction *all);
int32_t mr_scalar_number(mr_schema_compiler *compiler, mr_number_limits limits);

/* One of the values of "const" or "enum", if the other keywords allow it. */
int32_t mr_scalar_constant(mr_schema_compiler *compiler, const mr_conjunction *all,
                           const json_t *value);
