/* Strings and keys in the form of the rule being built: in JSON's, Python's or Gemma's quotes, or
 * raw. Where the form has no escapes, or lies between tags, the text must not hold what would end
 * it. */
#pragma once

#include "text/constraint/schema/conjunction.h"

/* The rule for the strings of `length` characters that match `pattern`, which may be MR_ANY_TEXT.
 * They do not look like a value of the `mistakable` types. */
int32_t mr_string_rule(mr_schema_compiler *compiler, mr_pattern pattern, mr_range length,
                       int mistakable);

/* One string, then `next`; or MR_DEAD if the form cannot hold it. */
int32_t mr_string_literal(mr_schema_compiler *compiler, mr_slice text, int32_t next);

/* Whether the reply parser would take a constant of `all` for one of its `mistakable` types. */
bool mr_string_is_mistaken(const mr_conjunction *all, mr_slice text);

/* Whether the reply parser reads `name` back from a key without quotes, in MR_FORM_GEMMA,
 * MR_FORM_KEYWORDS or MR_FORM_TAGS. */
bool mr_string_is_bare_key(mr_schema_compiler *compiler, const char *name);

/* The rule for the keys that match `pattern`. */
int32_t mr_string_key_rule(mr_schema_compiler *compiler, mr_pattern pattern);
