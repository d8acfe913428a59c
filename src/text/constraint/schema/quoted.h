/* Byte-level grammars for JSON's strings and Python's: the quotes, UTF-8 and escapes. */
#pragma once

#include "text/constraint/regex/pattern.h"

/* The rule for any string of `length` characters, each in any valid encoding: raw, \n-style or
 * \uXXXX. */
int32_t mr_quoted_any_text(mr_patterns *patterns, mr_range length);

/* The rule for one character of a set, and a whole string followed by `next`. These allow only the
 * canonical encoding of each character, so two strings are equal exactly if their bytes are. */
int32_t mr_quoted_character(mr_patterns *patterns, int32_t set);
int32_t mr_quoted_literal(mr_grammar *grammar, const char *text, size_t length, int32_t next);

/* The rule for \/ and \uXXXX, where a surrogate comes only in a pair. */
int32_t mr_quoted_optional_escape(mr_grammar *grammar);

/* One character of a set, and a whole string, in Python, whose `mark` is either kind of quote.
 * Templates write control characters as they are, or as repr() does, so both pass. */
int32_t mr_python_character(mr_patterns *patterns, int32_t set, char mark);
int32_t mr_python_literal(mr_grammar *grammar, mr_slice text, char mark, int32_t next);
