/* Byte-level grammars for JSON strings: the quotes, UTF-8 and escapes. Each is followed by
 * `next`. */
#pragma once

#include "text/constraint/regex/pattern.h"

/* Any string of `length` characters, each in any valid encoding: raw, \n-style or \uXXXX. */
int32_t mr_quoted_any_text(mr_patterns *patterns, mr_range length, int32_t next);

/* mr_quoted_any_text() for MR_ANY_TEXT, and mr_quoted_pattern() for any other pattern. */
int32_t mr_quoted_string(mr_patterns *patterns, mr_pattern pattern, mr_range length, int32_t next);

/* These allow only the canonical encoding of each character, so two strings are equal exactly if
 * their bytes are. */
int32_t mr_quoted_pattern(mr_patterns *patterns, mr_pattern pattern, mr_range length, int32_t next);
int32_t mr_quoted_literal(mr_grammar *grammar, const char *text, size_t length, int32_t next);
