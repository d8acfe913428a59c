/* Accessors for the tool definitions of a chat request, in OpenAI's format. */
#pragma once

#include "base/json.h"
#include "text/slice.h"

/* The "tools" of `chat`, or NULL if it has none or its "tool_choice" is "none". */
json_t *mr_chat_tools(const json_t *chat);

/* A tool's "function" object, and its name. As in transformers, the tool may also be that object
 * itself, without OpenAI's wrapper. */
const json_t *mr_tool_function(const json_t *tool);
const char *mr_tool_name(const json_t *tool);

/* The "function" object of the tool with this name, or NULL. */
const json_t *mr_tools_find(const json_t *tools, mr_slice name);
