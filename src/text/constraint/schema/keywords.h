/* Which keywords of JSON Schema can be enforced, and what their values must look like. */
#pragma once

#include <jansson.h>

#include "text/constraint/grammar.h"

/* Fails the grammar for a keyword of this schema object that is malformed or cannot be enforced.
 * Keywords that JSON Schema does not define are annotations, as the standard says. */
void mr_keywords_check(mr_grammar *grammar, const json_t *schema);

/* The schema that a "$ref" names, or NULL after failing the grammar. */
const json_t *mr_keywords_resolve(mr_grammar *grammar, const json_t *root, const char *reference);
