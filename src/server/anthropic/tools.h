/* The tools of a Messages request. The conversation has a say in which of them the model sees: it
 * may load a deferred tool, define another, or withdraw one. */
#pragma once

#include "server/fields.h"

typedef struct anthropic_tools {
    json_t *by_name; /* each tool in the form of chat completions, in the request's order */
    json_t *hidden;  /* its keys name the tools that the prompt leaves out */
    /* The request relies on Anthropic's servers to search the deferred tools. We run no such
     * search, so none of them is hidden. */
    bool wants_search;
} anthropic_tools;

/* Reads the request's "tools". Release `out` even after an error. */
void anthropic_tools_read(anthropic_tools *out, api_fields request);

/* Obeys a "tool_reference" or "tool_addition" block, or a "tool_removal" block. */
void anthropic_tools_load(anthropic_tools *tools, const char *name);
void anthropic_tools_add(anthropic_tools *tools, api_fields block);
void anthropic_tools_remove(anthropic_tools *tools, api_fields block);

/* Replaces the request's "tools" and "tool_choice" with those of chat completions. */
void anthropic_tools_write(anthropic_tools *tools, api_fields request);

void anthropic_tools_release(anthropic_tools *tools);
