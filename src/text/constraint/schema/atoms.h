/* Reads the keywords of a schema object that assert something of the value itself, or of its items
 * and properties, as atoms. */
#pragma once

#include "text/constraint/schema/formula.h"

/* Appends the atoms of `keywords`, all of which have the right shape. */
void mr_atoms_read(mr_formulas *atoms, mr_schema_compiler *compiler, const json_t *keywords);

/* An MR_PROPERTIES for a dependency. Takes a new reference to its `value`. */
const mr_formula *mr_atom_of_dependency(mr_schema_compiler *compiler, json_t *value);
