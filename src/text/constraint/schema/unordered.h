/* An object whose properties come in any order. A model that is forced into another order than it
 * means skips optional properties, or gives one the value of another. */
#pragma once

#include "text/constraint/schema/keys.h"

/* A register has a bit for each named key that has come. */
enum { MR_MAX_UNORDERED_KEYS = 31 };

/* `all` neither counts its properties nor has goals (rules.h). */
int32_t mr_unordered_rule(const mr_conjunction *all, mr_keys *keys);
