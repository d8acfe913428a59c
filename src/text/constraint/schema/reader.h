/* Reads a schema as a formula. The schemas of items and properties stay JSON inside their atoms and
 * are read when they are needed, so a recursive schema gives finite formulas. */
#pragma once

#include "text/constraint/schema/formula.h"

/* `schema` is part of the compiler's document. NULL allows any value. */
const mr_formula *mr_schema_read(mr_schema_compiler *compiler, const json_t *schema);
