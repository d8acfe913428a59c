/* Values between tags. A string has no quotes there, so the reply parser types a value by the
 * tool's schema (reply/types.h), of which it reads less than the compiler does. The grammar allows
 * only text that the parser turns into a valid value. */
#pragma once

#include "text/constraint/schema/conjunction.h"

/* As mr_conjunction_property(), for a value that is to be written. */
mr_conjunction mr_parameter_value(const mr_conjunction *object, mr_key key);

/* The rule for a value in MR_FORM_PARAMETER, with the padding before its closing tag. */
int32_t mr_parameter_rule(const mr_conjunction *all);

/* The rule for arguments that tags cannot spell, as the JSON object that the parser takes too. */
int32_t mr_parameters_as_json(const mr_conjunction *all);
