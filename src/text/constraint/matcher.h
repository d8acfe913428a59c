/* Creates the reference-counted mr_constraint from a grammar. matcher.c also implements
 * text/constraint.h. */
#pragma once

#include "text/constraint/vocabulary.h"

/* Takes over a finished grammar, even on failure, and refuses one whose masks could be slow. The
 * vocabulary must outlive all matchers. */
mr_status mr_constraint_create(mr_constraint **out, mr_grammar *grammar,
                               const mr_vocabulary *vocabulary, mr_error *err);

/* Another reference, for mr_constraint_free(). */
mr_constraint *mr_constraint_retain(const mr_constraint *constraint);
