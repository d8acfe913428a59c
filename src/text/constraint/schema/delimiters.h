/* What a text without escapes must avoid, so that the reply parser reads it back as it is. These
 * mirror reply/tags.c, reply/types.c and reply/converter.c. Each gives a DFA. */
#pragma once

#include "text/constraint/schema/formula.h"

typedef enum mr_avoided {
    MR_AVOID_EXACTLY, /* what would end a value, or be taken for damage */
    MR_AVOID_ROUGHLY, /* the first two bytes of those tags, which takes only two states */
    MR_AVOID_IN_KEY,
} mr_avoided;

/* `syntax` has the style MR_CALL_TAGS or MR_CALL_GEMMA; for keys, also MR_CALL_PYTHON. */
mr_pattern mr_delimiters_avoid(mr_patterns *patterns, const mr_call_syntax *syntax,
                               mr_avoided what);

/* Texts that cannot be taken for a value of `types`. */
mr_pattern mr_delimiters_look_unlike(mr_patterns *patterns, int types);
