/* The types of values between tags. There, strings are unquoted and other values are JSON, so only
 * the tool's schema can tell 8001 from "8001". */
#pragma once

#include "text/slice.h"

/* One parameter of a tool. */
typedef struct mr_parameter {
    const json_t *root;   /* the tool's "parameters", or NULL */
    const json_t *schema; /* NULL if it says nothing about this parameter */
    bool declared;        /* it is among the "properties" */
    unsigned types;       /* a bit for each json_type that the schema mentions */
} mr_parameter;

mr_parameter mr_parameter_find(const json_t *parameters, mr_slice key);

bool mr_parameter_may_be_string(const mr_parameter *parameter);

/* Whether every value that begins with `prefix` is a string. */
bool mr_parameter_is_string(const mr_parameter *parameter, mr_slice prefix);

/* Appends a whole value as JSON. Text that fits none of the types is a string. */
void mr_parameter_write(mr_buffer *out, const mr_parameter *parameter, mr_slice text);
