/* The types of values between tags. There, strings are unquoted and other values are JSON, so only
 * the tool's schema can tell 8001 from "8001". */
#pragma once

#include "text/slice.h"

enum { MR_MAX_ALTERNATIVES = 200 }; /* this also stops circular references */

/* Some schemas, and all that they take in by "$ref", "anyOf", "oneOf" and "allOf". */
typedef struct mr_alternatives {
    const json_t *schemas[MR_MAX_ALTERNATIVES];
    size_t count;
} mr_alternatives;

/* One parameter of a tool. It has no padding, so that it can be a hash key. */
typedef struct mr_parameter {
    const json_t *root; /* the tool's "parameters", or NULL */
    /* What the first branches of `root` that declare it say; or else those that speak of all other
     * keys. The rest are NULL. */
    const json_t *schemas[16];
    unsigned declared; /* how many of those are among the "properties" */
    unsigned types;    /* a bit for each json_type that the schemas mention */
} mr_parameter;

/* A `key` whose data is NULL stands for any that is not declared. */
mr_parameter mr_parameter_find(const json_t *parameters, mr_slice key);

/* The schemas that are read for the keys of a tool, and for the value of one parameter. */
void mr_parameters_alternatives(mr_alternatives *out, const json_t *parameters);
void mr_parameter_alternatives(mr_alternatives *out, const mr_parameter *parameter);

/* Whether text that spells a value of `type` is taken for one, unless it is a listed string. */
bool mr_parameter_reads(const mr_parameter *parameter, json_type type);

bool mr_parameter_may_be_string(const mr_parameter *parameter);

/* Whether every value that begins with `prefix` is a string. */
bool mr_parameter_is_string(const mr_parameter *parameter, mr_slice prefix);

/* Appends a whole value as JSON. Text that fits none of the types is a string. */
void mr_parameter_write(mr_buffer *out, const mr_parameter *parameter, mr_slice text);
