/* The rules for strings and numbers. */
#pragma once

#include "text/constraint/schema/conjunction.h"

int32_t mr_scalar_string(const mr_conjunction *all);
int32_t mr_scalar_number(const mr_conjunction *all);
