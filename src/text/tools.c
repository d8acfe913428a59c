#include "text/tools.h"

json_t *mr_chat_tools(const json_t *chat)
{
    const char *choice = json_string_value(json_object_get(chat, "tool_choice"));
    return choice && !strcmp(choice, "none") ? NULL : mr_json_field(chat, "tools");
}

const json_t *mr_tool_function(const json_t *tool)
{
    const json_t *function = mr_json_field(tool, "function");
    return function ? function : tool;
}

const char *mr_tool_name(const json_t *tool)
{
    return json_string_value(json_object_get(mr_tool_function(tool), "name"));
}

const json_t *mr_tools_find(const json_t *tools, mr_slice name)
{
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        if (mr_tool_name(tool) && mr_slice_is(name, mr_tool_name(tool)))
            return mr_tool_function(tool);
    }
    return NULL;
}
