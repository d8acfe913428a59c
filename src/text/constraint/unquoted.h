/* Byte-level grammars for text that stands as it is, in UTF-8: the counterpart of schema/quoted.h.
 * Each is followed by `next`. */
#pragma once

#include "text/constraint/regex/pattern.h"

/* One character of a set. */
int32_t mr_unquoted_character(mr_patterns *patterns, int32_t set, int32_t next);

/* Text that `regex` matches as a whole. */
int32_t mr_unquoted_regex(mr_grammar *grammar, mr_slice regex, int32_t next);
