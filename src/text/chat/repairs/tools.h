/* Rewrites of one tool's definition, for a template that trips over it or drops some of it. */
#pragma once

#include "base/json.h"

/* From the least change to the most. */
typedef enum mr_tool_form {
    MR_TOOL_AS_GIVEN,
    MR_TOOL_COMPLETE, /* OpenAI's full form, with a description and parameters */
    /* The whole schema follows the description, as JSON. The parameters keep only their names,
     * plain types and descriptions. */
    MR_TOOL_OUTLINE,
} mr_tool_form;

/* Puts tools[index] into `form`. The tool itself is not modified. False when memory runs out. */
bool mr_tools_rewrite(json_t *tools, size_t index, mr_tool_form form);
