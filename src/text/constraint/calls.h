/* The grammar of a reply's tool calls, as reply/syntax.h lays them out. */
#pragma once

#include "text/constraint/demands.h"
#include "text/constraint/literals.h"

/* The places at which a reply may enter its calls. Each is an entry node. */
typedef struct mr_calls {
    int32_t one;     /* the rule for one call, from after `before_name` */
    int32_t all;     /* all calls, to the end of the reply */
    int32_t at_name; /* the same, from after the first `before_name` */
    int32_t after;   /* a label for what may follow a call */
    /* For each strict tool, its head without the opener and what follows it, if the form has such
     * heads. Valid as long as the arena. */
    mr_literal *heads;
    size_t n_heads;
} mr_calls;

mr_calls mr_calls_write(mr_schema_compiler *compiler, mr_arena *arena, const mr_demands *demands);

/* The rule for the arguments of one of the tools. */
int32_t mr_calls_write_arguments(mr_schema_compiler *compiler, const mr_demands *demands,
                                 const char *tool);
