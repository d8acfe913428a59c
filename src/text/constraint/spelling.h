/* Characters as bytes: UTF-8, with or without the escapes that the inside of a JSON string needs.
 */
#pragma once

#include "text/constraint/pattern.h"

/* Any `length` characters of a JSON string, each in any of its spellings. */
int32_t mr_spell_any_text(mr_patterns *patterns, mr_range length, int32_t next);

/* These allow a character one spelling only, so texts are equal just when their bytes are. */
int32_t mr_spell_pattern(mr_patterns *patterns, int32_t pattern, mr_range length, bool escaped,
                         int32_t next);
int32_t mr_spell_literal(mr_grammar *grammar, const char *text, size_t length, bool escaped,
                         int32_t next);
