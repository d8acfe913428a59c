/* Byte-level grammars for text that stands as it is, in UTF-8: the counterpart of schema/quoted.h.
 * Each is followed by `next`. */
#pragma once

#include "text/constraint/regex/pattern.h"

extern const mr_range MR_UTF8_ZONES[4]; /* the characters of one to four bytes */

/* One character of a set; and one that also lies `within` a range. */
int32_t mr_unquoted_character(mr_patterns *patterns, int32_t set, int32_t next);
int32_t mr_unquoted_within(mr_patterns *patterns, int32_t set, mr_range within, int32_t next);

/* Text that `regex` matches as a whole. */
int32_t mr_unquoted_regex(mr_grammar *grammar, mr_slice regex, int32_t next);
