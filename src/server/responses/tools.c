#include "server/responses/tools.h"

#include <string.h>

#include "base/memory.h"

/* A namespace is repeated in the name of each of its tools, so its length needs a bound. */
enum { MAX_NAME_BYTES = 256 };

/* Tools that OpenAI runs on its own servers, by how their type begins. They are left out rather
 * than refused, because Codex sends one by default. */
static const char *const HOSTED[] = {
    "clock", "code_interpreter",          "file_search", "image_generation",
    "mcp",   "programmatic_tool_calling", "web_search"};

/* One pass over a "tools" array. */
typedef struct reader {
    responses_tools *tools;
    bool loads;    /* the array is an input item's, whose tools may replace earlier ones */
    bool defers;   /* the client can search for tools, so "defer_loading" hides one */
    json_t *names; /* collects the chat names, or NULL */
    const char *namespace;
    const char *about_namespace; /* its description, until one of its tools has shown it */
} reader;

static const char *read_name(api_fields fields, const char *key)
{
    const char *name = api_require_string(fields, key);
    if (!*name || strlen(name) > MAX_NAME_BYTES)
        api_refuse(fields, key, "must have from 1 to %d bytes", MAX_NAME_BYTES);
    return name;
}

static json_t *join_name(const char *namespace, const char *name)
{
    return namespace ? json_sprintf("%s__%s", namespace, name) : json_string(name);
}

json_t *responses_chat_name(api_fields fields)
{
    const char *namespace = api_get_string(fields, "namespace");
    return join_name(namespace && *namespace ? namespace : NULL,
                     api_require_string(fields, "name"));
}

static bool is_client_search(api_fields tool)
{
    static const char *const EXECUTIONS[] = {"server", "client", NULL};
    return !strcmp(api_require_string(tool, "type"), "tool_search") &&
           api_get_enum(tool, "execution", EXECUTIONS, 0);
}

static bool is_hosted(api_fields tool)
{
    const char *type = api_require_string(tool, "type");
    for (size_t i = 0; i < MR_COUNT(HOSTED); i++)
        if (!strncmp(type, HOSTED[i], strlen(HOSTED[i]))) return true;
    return !strcmp(type, "tool_search") && !is_client_search(tool);
}

/* ---- From a tool to a function --------------------------------------------------------------- */

static void add_paragraph(api_fields function, const char *heading, const char *text)
{
    const char *before = api_get_string(function, "description");
    bool is_first = !before || !*before;
    api_set(
        function, "description",
        json_sprintf("%s%s%s\n%s", is_first ? "" : before, is_first ? "" : "\n\n", heading, text));
}

static void copy_field(api_fields to, const char *name, json_t *value)
{
    if (value) api_set(to, name, json_incref(value));
}

/* A regular expression becomes a strict schema. Lark cannot be enforced, so it is only shown. */
static void add_custom_parameter(api_fields function, api_fields format)
{
    static const char *const TYPES[] = {"text", "grammar", NULL};
    static const char *const SYNTAXES[] = {"lark", "regex", NULL};
    bool is_grammar = api_get_enum(format, "type", TYPES, 0);
    bool is_regex =
        is_grammar && api_require(format, "syntax") && api_get_enum(format, "syntax", SYNTAXES, 0);
    const char *definition = is_grammar ? api_require_string(format, "definition") : NULL;
    if (is_grammar && !is_regex)
        add_paragraph(function, "The " RESPONSES_CUSTOM_PARAMETER " must follow this Lark grammar:",
                      definition);
    json_t *text =
        is_regex ? json_pack("{ss,ss++}", "type", "string", "pattern", "^(?:", definition, ")$")
                 : json_pack("{ss}", "type", "string");
    api_set(function, "parameters",
            json_pack("{ss,s{so},s[s],sb}", "type", "object", "properties",
                      RESPONSES_CUSTOM_PARAMETER, text, "required", RESPONSES_CUSTOM_PARAMETER,
                      "additionalProperties", false));
    if (is_regex) api_set(function, "strict", json_true());
}

/* Templates print a function as JSON, so its keys are in the order that chat clients use. */
static void show(reader *r, api_fields tool, responses_tool_kind kind, json_t *chat_name)
{
    api_fields function = {json_object(), .error = tool.error};
    copy_field(function, "name", chat_name);
    if (api_get_string(tool, "description"))
        copy_field(function, "description", api_get(tool, "description"));
    if (r->about_namespace && *r->about_namespace)
        add_paragraph(function, "About all tools with this prefix:", r->about_namespace);
    r->about_namespace = NULL;
    if (kind == RESPONSES_CUSTOM) {
        add_custom_parameter(function, api_get_object(tool, "format"));
    } else {
        copy_field(function, "parameters", api_get_object(tool, "parameters").object);
        if (api_get(tool, "strict"))
            api_set(function, "strict", json_boolean(api_get_bool(tool, "strict", false)));
    }
    api_set((api_fields){r->tools->shown, .error = tool.error}, json_string_value(chat_name),
            json_pack("{ss,so}", "type", "function", "function", function.object));
}

/* ---- Reading tools --------------------------------------------------------------------------- */

/* Whether the model may call a tool itself, and not only through a hosted program. */
static bool is_direct(api_fields tool)
{
    const json_t *callers = api_get_array(tool, "allowed_callers");
    for (size_t i = 0; i < json_array_size(callers); i++) {
        const char *caller = json_string_value(json_array_get(callers, i));
        if (caller && !strcmp(caller, "direct")) return true;
    }
    return !callers;
}

static void add_tool(reader *r, api_fields tool, responses_tool_kind kind, const char *name)
{
    json_t *chat_name = join_name(r->namespace, name);
    json_t *identity = json_pack("[i,s,s?]", kind, name, r->namespace);
    const char *key = json_string_value(chat_name);
    if (!chat_name || !identity) http_fail_memory(tool.error);
    const json_t *earlier = json_object_get(r->tools->known, key);
    if (earlier && !(r->loads && json_equal(earlier, identity)))
        api_refuse(tool, NULL, "has the same name as another tool: \"%s\"", key);
    if (api_set((api_fields){r->tools->known, .error = tool.error}, key, identity)) {
        bool is_deferred = api_get_bool(tool, "defer_loading", false) && r->defers;
        if (!is_deferred) show(r, tool, kind, chat_name);
        if (r->names) api_append(r->names, json_incref(chat_name), tool.error);
    }
    json_decref(chat_name);
}

/* Adds a function or a custom tool. Returns false for any other. */
static bool add_named_tool(reader *r, api_fields tool)
{
    const char *type = api_require_string(tool, "type");
    bool is_custom = !strcmp(type, "custom");
    if (!is_custom && strcmp(type, "function") != 0) return false;
    const char *name = read_name(tool, "name");
    if (is_direct(tool)) add_tool(r, tool, is_custom ? RESPONSES_CUSTOM : RESPONSES_FUNCTION, name);
    return true;
}

static void add_namespace(reader r, api_fields namespace)
{
    r.namespace = read_name(namespace, "name");
    r.about_namespace = api_get_string(namespace, "description");
    api_require(namespace, "tools");
    size_t count = json_array_size(api_get_array(namespace, "tools"));
    for (size_t i = 0; i < count && !namespace.error->status; i++) {
        api_fields tool = api_get_item(namespace, "tools", i);
        if (!add_named_tool(&r, tool))
            api_refuse(tool, "type", "must be \"function\" or \"custom\" in a namespace");
    }
}

static void add_tools(reader r, api_fields holder)
{
    size_t count = json_array_size(api_get_array(holder, "tools"));
    for (size_t i = 0; i < count && !holder.error->status; i++) {
        api_fields tool = api_get_item(holder, "tools", i);
        const char *type = api_require_string(tool, "type");
        if (!strcmp(type, "namespace"))
            add_namespace(r, tool);
        else if (is_client_search(tool))
            add_tool(&r, tool, RESPONSES_TOOL_SEARCH, RESPONSES_TOOL_SEARCH_NAME);
        else if (!add_named_tool(&r, tool) && !is_hosted(tool))
            api_refuse(tool, "type", "\"%.60s\" is not supported; declare the tool as a function",
                       type);
    }
}

void responses_tools_read(responses_tools *tools, api_fields request)
{
    *tools = (responses_tools){json_object(), json_object()};
    if (!tools->known || !tools->shown) http_fail_memory(request.error);
    reader r = {.tools = tools};
    for (size_t i = 0; i < json_array_size(api_get(request, "tools")); i++)
        r.defers |= is_client_search(api_get_item(request, "tools", i));
    add_tools(r, request);
}

void responses_tools_load(responses_tools *tools, api_fields item, json_t *names)
{
    api_require(item, "tools");
    add_tools((reader){tools, .loads = true, .names = names}, item);
}

/* ---- The chat's fields ----------------------------------------------------------------------- */

/* How "tool_choice" names one tool in a chat. */
static json_t *translate_mention(const responses_tools *tools, api_fields mention)
{
    const char *type = api_require_string(mention, "type");
    bool is_search = !strcmp(type, "tool_search");
    if (!is_search && strcmp(type, "function") != 0 && strcmp(type, "custom") != 0)
        api_refuse(mention, "type", "\"%.60s\" is not supported; name a function or a custom tool",
                   type);
    json_t *name =
        is_search ? json_string(RESPONSES_TOOL_SEARCH_NAME) : responses_chat_name(mention);
    if (name && !json_object_get(tools->shown, json_string_value(name)))
        api_refuse(mention, NULL, "names \"%.200s\", which is not in tools, or is still deferred",
                   json_string_value(name));
    return json_pack("{ss,s{so}}", "type", "function", "function", "name", name);
}

static json_t *translate_allowed_tools(const responses_tools *tools, api_fields choice)
{
    static const char *const MODES[] = {"auto", "required", NULL};
    const char *mode = MODES[api_get_enum(choice, "mode", MODES, 0)];
    json_t *mentions = json_array();
    api_require(choice, "tools");
    size_t count = json_array_size(api_get_array(choice, "tools"));
    for (size_t i = 0; i < count && !choice.error->status; i++) {
        api_fields mention = api_get_item(choice, "tools", i);
        bool is_search = !strcmp(api_require_string(mention, "type"), "tool_search");
        if (is_search ? json_object_get(tools->shown, RESPONSES_TOOL_SEARCH_NAME) != NULL
                      : !is_hosted(mention))
            api_append(mentions, translate_mention(tools, mention), choice.error);
    }
    return json_pack("{ss,s{ss,so}}", "type", "allowed_tools", "allowed_tools", "mode", mode,
                     "tools", mentions);
}

static void translate_choice(const responses_tools *tools, api_fields request)
{
    enum { NONE, AUTO, REQUIRED };
    static const char *const MODES[] = {"none", "auto", "required", NULL};
    if (json_is_object(api_get(request, "tool_choice"))) {
        api_fields choice = api_get_object(request, "tool_choice");
        api_set(request, "tool_choice",
                !strcmp(api_require_string(choice, "type"), "allowed_tools")
                    ? translate_allowed_tools(tools, choice)
                    : translate_mention(tools, choice));
    } else if (api_get_enum(request, "tool_choice", MODES, AUTO) == REQUIRED &&
               !json_object_size(tools->shown)) {
        api_refuse(request, "tool_choice", "is \"required\", but the model has no tool to call");
    }
}

void responses_tools_translate(responses_tools *tools, api_fields request)
{
    translate_choice(tools, request);
    api_remove(request, "tools");
    if (!json_object_size(tools->shown) || !api_set(request, "tools", json_array())) return;
    const char *name;
    json_t *tool;
    json_object_foreach(tools->shown, name, tool)
    {
        api_append(api_get(request, "tools"), json_incref(tool), request.error);
    }
    json_object_clear(tools->shown); /* the reply needs only `known` */
}

responses_tool responses_tools_find(const responses_tools *tools, const char *chat_name,
                                    size_t length)
{
    const json_t *identity = json_object_getn(tools->known, chat_name, length);
    return (responses_tool){json_integer_value(json_array_get(identity, 0)),
                            json_string_value(json_array_get(identity, 1)),
                            json_string_value(json_array_get(identity, 2))};
}

void responses_tools_release(responses_tools *tools)
{
    json_decref(tools->known);
    json_decref(tools->shown);
}
