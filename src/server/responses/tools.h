/* Translates tools and "tool_choice". The model sees every tool as a function of chat completions,
 * under a "chat name": NAMESPACE__NAME, or NAME. */
#pragma once

#include "server/fields.h"

typedef enum responses_tool_kind {
    RESPONSES_FUNCTION,
    RESPONSES_CUSTOM, /* a function of one string, RESPONSES_CUSTOM_PARAMETER */
    RESPONSES_TOOL_SEARCH,
} responses_tool_kind;

#define RESPONSES_CUSTOM_PARAMETER "input"
#define RESPONSES_TOOL_SEARCH_NAME "tool_search"

/* A tool as the client knows it. */
typedef struct responses_tool {
    responses_tool_kind kind;
    const char *name, *namespace; /* `namespace` may be NULL */
} responses_tool;

/* Both objects are keyed by chat name. */
typedef struct responses_tools {
    json_t *known; /* every tool's [kind, name, namespace] */
    json_t *shown; /* the chat's tools, which leave out those that are still deferred */
} responses_tools;

/* Reads the request's "tools" into a zeroed struct, which must be released even on an error. */
void responses_tools_read(responses_tools *tools, api_fields request);

/* Adds the "tools" of an input item, and appends their chat names to `names`, unless it is NULL. */
void responses_tools_load(responses_tools *tools, api_fields item, json_t *names);

/* Replaces the request's "tools" and "tool_choice" with the chat's. */
void responses_tools_translate(responses_tools *tools, api_fields request);

/* The chat name for an object with "name" and perhaps "namespace", as a new reference. */
json_t *responses_chat_name(api_fields fields);

/* The tool that the model has called, or one with no name if it made the name up. */
responses_tool responses_tools_find(const responses_tools *tools, const char *chat_name,
                                    size_t length);

void responses_tools_release(responses_tools *tools);
