#include "server/anthropic/tools.h"

#include <string.h>

static void hide(anthropic_tools *tools, const char *name, http_error *error)
{
    if (json_object_set(tools->hidden, name, json_true())) http_fail_memory(error);
}

void anthropic_tools_load(anthropic_tools *tools, const char *name)
{
    json_object_del(tools->hidden, name);
}

/* Whether the tool has a schema of the client's own. Anthropic's built-in tools are refused, since
 * a model that is asked to search the web without the tool would invent the results. */
static bool is_custom(anthropic_tools *tools, api_fields tool)
{
    static const char SEARCH[] = "tool_search_tool_";
    const char *type = api_get_string(tool, "type");
    if (!type || !strcmp(type, "custom")) return true;
    if (strncmp(type, SEARCH, strlen(SEARCH)) != 0)
        return api_refuse(tool, "type",
                          "is \"%.60s\", a tool built into Anthropic's service; only tools with an "
                          "input_schema are supported",
                          type);
    tools->wants_search = true;
    return false;
}

static void define(anthropic_tools *tools, api_fields tool)
{
    if (!is_custom(tools, tool)) return;
    const char *name = api_require_string(tool, "name");
    if (!*name) api_refuse(tool, "name", "must not be empty");
    api_require(tool, "input_schema");
    json_t *schema = api_get_object(tool, "input_schema").object;
    json_t *description = api_get_text(tool, "description");
    json_t *examples = api_get_array(tool, "input_examples");
    api_get_bool(tool, "strict", false);
    if (tool.error->status) return;

    json_t *function =
        json_pack("{ss sO* sO sO* sO*}", "name", name, "description", description, "parameters",
                  schema, "strict", api_get(tool, "strict"), "input_examples", examples);
    api_set((api_fields){tools->by_name, .error = tool.error}, name,
            json_pack("{ss so}", "type", "function", "function", function));
    if (api_get_bool(tool, "defer_loading", false))
        hide(tools, name, tool.error);
    else
        anthropic_tools_load(tools, name);
}

void anthropic_tools_read(anthropic_tools *out, api_fields request)
{
    *out = (anthropic_tools){.by_name = json_object(), .hidden = json_object()};
    if (!out->by_name || !out->hidden) http_fail_memory(request.error);
    size_t count = json_array_size(api_get_array(request, "tools"));
    for (size_t i = 0; i < count && !request.error->status; i++) {
        api_fields tool = api_get_item(request, "tools", i);
        const char *name = api_get_string(tool, "name");
        if (name && json_object_get(out->by_name, name))
            api_refuse(tool, "name", "is \"%.100s\", as is that of an earlier tool", name);
        define(out, tool);
    }
    if (out->wants_search) json_object_clear(out->hidden);
}

void anthropic_tools_add(anthropic_tools *tools, api_fields block)
{
    enum { BY_REFERENCE, BY_DEFINITION };
    static const char *const TYPES[] = {"tool_reference", "tool_definition", NULL};
    api_require(block, "tool");
    api_fields tool = api_get_object(block, "tool");
    if (api_get_enum(tool, "type", TYPES, BY_REFERENCE) == BY_REFERENCE)
        anthropic_tools_load(tools, api_require_string(tool, "name"));
    else if (api_require(tool, "definition"))
        define(tools, api_get_object(tool, "definition"));
}

void anthropic_tools_remove(anthropic_tools *tools, api_fields block)
{
    api_require(block, "tool");
    hide(tools, api_require_string(api_get_object(block, "tool"), "name"), block.error);
}

static void translate_choice(anthropic_tools *tools, api_fields request)
{
    enum { AUTO, ANY, NONE, TOOL };
    static const char *const TYPES[] = {"auto", "any", "none", "tool", NULL};
    static const char *const CHAT_CHOICES[] = {
        [AUTO] = "auto", [ANY] = "required", [NONE] = "none"};
    api_fields choice = api_get_object(request, "tool_choice");
    if (!choice.object || !api_require(choice, "type")) return;
    if (api_get_bool(choice, "disable_parallel_tool_use", false))
        api_set(request, "parallel_tool_calls", json_false());

    int type = api_get_enum(choice, "type", TYPES, AUTO);
    if (type == ANY && !json_object_size(tools->by_name))
        api_refuse(choice, "type", "is \"any\", but there are no tools");
    if (type != TOOL) {
        api_set(request, "tool_choice", json_string(CHAT_CHOICES[type]));
        return;
    }
    const char *name = api_require_string(choice, "name");
    if (!json_object_get(tools->by_name, name))
        api_refuse(choice, "name", "is \"%.100s\", which is not in tools", name);
    anthropic_tools_load(tools, name);
    api_set(request, "tool_choice",
            json_pack("{ss s{ss}}", "type", "function", "function", "name", name));
}

void anthropic_tools_write(anthropic_tools *tools, api_fields request)
{
    translate_choice(tools, request);
    json_t *shown = json_array(), *tool;
    if (!api_set(request, "tools", shown)) return;
    const char *name;
    json_object_foreach(tools->by_name, name, tool)
    {
        if (!json_object_get(tools->hidden, name))
            api_append(shown, json_incref(tool), request.error);
    }
    if (!json_array_size(shown)) api_remove(request, "tools");
}

void anthropic_tools_release(anthropic_tools *tools)
{
    json_decref(tools->by_name);
    json_decref(tools->hidden);
}
