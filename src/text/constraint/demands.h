/* What a chat demands of the whole reply: its content (content.h), its calls and its reasoning. */
#pragma once

#include "text/constraint/content.h"
#include "text/reply/syntax.h"

typedef struct mr_demands {
    bool binding; /* there is a grammar to enforce */
    mr_content content;
    json_t *tools;  /* maps each callable tool's name to the schema of its arguments */
    json_t *strict; /* has the names of those that are "strict" */
    json_t *labels; /* maps each name to what messages call the tool */
    bool must_call, single_call;
    int64_t thinking_budget; /* in tokens, or -1 */
    mr_reply_form form;      /* for the caller to fill; zeroed for a raw prompt */
} mr_demands;

/* Release `out` even after a failure. */
mr_status mr_demands_read(mr_demands *out, const json_t *chat, mr_error *err);
void mr_demands_release(mr_demands *demands);

/* The cache key, for mr_free(). Equal keys mean equal grammars. */
char *mr_demands_key(const mr_demands *demands);
