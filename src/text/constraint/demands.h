/* What a chat's "response_format", "tools" and "tool_choice" demand of the reply. */
#pragma once

#include "text/constraint/schema.h"
#include "text/reply/syntax.h"

typedef struct mr_demands {
    bool binding;    /* there is something to enforce */
    json_t *content; /* the schema of a reply that is not a call, or NULL for any text */
    json_t *tools;   /* by name, the schema of the arguments of each that may be called */
    bool must_call, single_call;
    mr_reply_form form; /* for the caller to fill; zeroed for a raw prompt */
} mr_demands;

/* Release `out` even after a failure. */
mr_status mr_demands_read(mr_demands *out, const json_t *chat, mr_error *err);
void mr_demands_release(mr_demands *demands);

/* Text, for mr_free(), that is the same just when the grammar is, and is not JSON. */
char *mr_demands_key(const mr_demands *demands);

/* The whole reply, as syntax.h lays it out. */
int32_t mr_demands_write(mr_schema_compiler *compiler, const mr_demands *demands);
