/* What the values of JSON Schema's keywords must look like. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* NULL if `value` suits `keyword`, or else what it should be, as in "a number". Keywords that JSON
 * Schema does not define are annotations, as the standard says, and take any value. */
const char *mr_keyword_expectation(const char *keyword, const json_t *value);

/* Whether the keyword can assert something. */
bool mr_keyword_asserts(const char *keyword);

/* The MR_TYPE_ bits for the value of "type", or -1 with the first name that is unknown. */
int mr_keyword_types(const char **unknown, const json_t *type);
