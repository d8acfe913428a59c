/* Turns a chat's "response_format", "tools" and "tool_choice" into a constraint on the whole
 * reply. */
#pragma once

#include "text/constraint/schema/schema.h"
#include "text/reply/syntax.h"

typedef struct mr_demands {
    bool binding;    /* there is a grammar to enforce */
    json_t *content; /* the schema of a reply that is not a call, or NULL for any text */
    json_t *tools;   /* maps each callable tool's name to the schema of its arguments */
    bool must_call, single_call;
    int64_t thinking_budget; /* in tokens, or -1 */
    mr_reply_form form;      /* for the caller to fill; zeroed for a raw prompt */
} mr_demands;

/* Release `out` even after a failure. */
mr_status mr_demands_read(mr_demands *out, const json_t *chat, mr_error *err);
void mr_demands_release(mr_demands *demands);

/* The cache key, for mr_free(). Equal keys mean equal grammars. It is never valid JSON, so it
 * cannot collide with the key of a bare schema. */
char *mr_demands_key(const mr_demands *demands);

/* Builds the grammar of the whole reply, as reply/syntax.h lays it out, and returns its entry
 * node. */
int32_t mr_demands_write(mr_schema_compiler *compiler, const mr_demands *demands);
