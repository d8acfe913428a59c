/* The strings that a formula allows, as a regular language. */
#pragma once

#include "text/constraint/schema/formula.h"

/* May give MR_ANY_TEXT. `copies` is as for mr_pattern_from_regex(). */
mr_pattern mr_texts_of(mr_schema_compiler *compiler, const mr_formula *formula, int32_t copies);
