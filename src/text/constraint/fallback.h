/* Compiles a chat's demands so that a tool that is not strict is never refused for its schema:
 * where that cannot be compiled, alone or beside the other tools', its arguments may be any object.
 */
#pragma once

#include "text/constraint/demands.h"

/* Gives a finished grammar; release it even after a failure. Replaces the schemas at fault in
 * `demands`. A message begins with the field of the chat that is at fault. */
mr_status mr_demands_compile(mr_grammar *out, mr_demands *demands, mr_error *err);
