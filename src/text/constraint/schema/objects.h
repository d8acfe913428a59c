#pragma once

#include "text/constraint/schema/conjunction.h"

/* The rule for an object that satisfies a conjunction without choices. */
int32_t mr_object_rule(const mr_conjunction *all);
