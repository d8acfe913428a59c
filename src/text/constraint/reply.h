/* The grammar of a whole reply, as reply/syntax.h lays it out: reasoning, then content or calls. */
#pragma once

#include "text/constraint/demands.h"

/* Returns its entry node. */
int32_t mr_reply_write(mr_schema_compiler *compiler, const mr_demands *demands);
