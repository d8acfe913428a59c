/* The grammar of a whole reply, as reply/syntax.h lays it out: reasoning, then content or calls. */
#pragma once

#include "text/constraint/demands.h"

/* Each returns its entry node. */
int32_t mr_reply_write(mr_schema_compiler *compiler, const mr_demands *demands);

/* The arguments of one of the tools, then `next`. */
int32_t mr_reply_write_arguments(mr_schema_compiler *compiler, const mr_demands *demands,
                                 const char *tool, int32_t next);
