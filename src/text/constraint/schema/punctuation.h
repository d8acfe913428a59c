/* The punctuation around items and properties in the form of the rule being built, with the white
 * space that may go with it. Each piece is followed by `next`. Quotes are in strings.h. */
#pragma once

#include "text/constraint/schema/formula.h"

/* An array or an object, by `type`, up to its end: the opening bracket and then `first`, or else
 * nothing more if it may be `empty`. What follows `first` ends with mr_punctuation_close(). */
int32_t mr_punctuation_open(mr_schema_compiler *compiler, int type, int32_t first, bool empty);

/* The closing bracket, which ends the rule. */
int32_t mr_punctuation_close(mr_schema_compiler *compiler, int type);

int32_t mr_punctuation_comma(mr_schema_compiler *compiler, int32_t next);

/* A key and its colon: a known `name`, or any key that `rule` matches. */
int32_t mr_punctuation_name(mr_schema_compiler *compiler, const char *name, int32_t next);
int32_t mr_punctuation_key(mr_schema_compiler *compiler, int32_t rule, int32_t next);

/* What follows a property's value: nothing, except between tags. */
int32_t mr_punctuation_value_end(mr_schema_compiler *compiler, int32_t next);

/* The rule for white space. */
int32_t mr_punctuation_space(mr_grammar *grammar);
