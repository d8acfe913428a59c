#pragma once

#include "text/constraint/schema/conjunction.h"

/* The rule for an array that satisfies a conjunction without choices. */
int32_t mr_array_rule(const mr_conjunction *all);
