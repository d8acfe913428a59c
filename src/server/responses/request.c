#include "server/responses/request.h"

#include <string.h>

#include "base/memory.h"

#include "server/responses/input.h"

const api_field_name RESPONSES_FIELD_NAMES[] = {
    {"messages", "input"},
    {"max_tokens", "max_output_tokens"},
    {"max_completion_tokens", "max_output_tokens"},
    {"reasoning_effort", "reasoning.effort"},
    {"response_format", "text.format"},
    {"verbosity", "text.verbosity"},
    {"tools", "tools"},
    {0},
};

#define STATELESS "this server stores nothing, so send the whole conversation as input"

static const struct {
    const char *name, *advice;
} UNSUPPORTED[] = {
    {"previous_response_id", STATELESS},
    {"conversation", STATELESS},
    {"prompt", STATELESS},
    {"background", "this server stores nothing, so wait for the response or stream it"},
    {"context_management", "shorten the input in the client"},
};

/* Whether a value asks for anything: it is not false, 0, "" or []. */
static bool is_set(const json_t *value)
{
    return json_is_true(value) || json_is_object(value) || json_number_value(value) ||
           json_string_length(value) || json_array_size(value);
}

static void refuse_unsupported(api_fields request)
{
    for (size_t i = 0; i < MR_COUNT(UNSUPPORTED); i++)
        if (is_set(api_get(request, UNSUPPORTED[i].name)))
            api_refuse(request, UNSUPPORTED[i].name, "is not supported: %s", UNSUPPORTED[i].advice);
    for (const api_field_name *name = RESPONSES_FIELD_NAMES; name->chat; name++)
        if (api_get(request, name->chat) && strcmp(name->chat, name->own) != 0)
            api_refuse(request, name->chat, "belongs to /v1/chat/completions; here it is %s",
                       name->own);

    /* The other values of "include" add to items that are never made here. */
    const json_t *include = api_get_array(request, "include");
    for (size_t i = 0; i < json_array_size(include); i++) {
        const char *wanted = json_string_value(json_array_get(include, i));
        if (!wanted)
            api_refuse(request, "include", "must be an array of strings");
        else if (!strcmp(wanted, "message.output_text.logprobs"))
            api_refuse(request, "include", "\"%s\" is not supported: use /v1/chat/completions",
                       wanted);
    }
    api_fields cache = api_get_object(request, "prompt_cache_options");
    if (api_get_bool(cache, "prewarm", false))
        api_refuse(cache, "prewarm", "is not supported: set max_output_tokens to 1 instead");
}

/* Leaves out the reasoning before the last user message. */
static void forget_earlier_reasoning(const json_t *messages)
{
    bool is_earlier = false;
    for (size_t i = json_array_size(messages); i--;) {
        json_t *message = json_array_get(messages, i);
        is_earlier |= !strcmp(json_string_value(json_object_get(message, "role")), "user");
        if (is_earlier) json_object_del(message, "reasoning_content");
    }
}

/* Members that other APIs define, such as "max_tokens", are left for chat completions to judge. */
static void translate_reasoning(api_fields request)
{
    enum { AUTO, ALL_TURNS, CURRENT_TURN };
    static const char *const CONTEXTS[] = {"auto", "all_turns", "current_turn", NULL};
    static const char *const MODES[] = {"standard", NULL};
    static const char *const OWN[] = {"effort", "mode", "context", "summary", "generate_summary"};
    api_fields reasoning = api_get_object(request, "reasoning");
    const char *effort = api_get_string(reasoning, "effort");
    if (effort) api_set(request, "reasoning_effort", json_string(effort));
    api_get_enum(reasoning, "mode", MODES, 0);
    if (api_get_enum(reasoning, "context", CONTEXTS, AUTO) == CURRENT_TURN &&
        !request.error->status)
        forget_earlier_reasoning(api_get(request, "messages"));
    for (size_t i = 0; i < MR_COUNT(OWN); i++) api_remove(reasoning, OWN[i]);
}

/* "name", "schema" and "strict" stand beside "type" here, and inside "json_schema" in a chat. */
static void translate_format(api_fields request, api_fields format)
{
    enum { TEXT, ANY_OBJECT, SCHEMA };
    static const char *const TYPES[] = {"text", "json_object", "json_schema", NULL};
    api_require(format, "type");
    int type = api_get_enum(format, "type", TYPES, TEXT);
    if (type == ANY_OBJECT)
        api_set(request, "response_format", json_pack("{ss}", "type", TYPES[type]));
    if (type != SCHEMA || !api_require(format, "schema")) return;
    api_get_object(format, "schema");
    api_remove(format, "type");
    api_set(request, "response_format",
            json_pack("{ss,sO}", "type", TYPES[type], "json_schema", format.object));
}

static void translate_text(api_fields request)
{
    api_fields text = api_get_object(request, "text"), format = api_get_object(text, "format");
    const char *verbosity = api_get_string(text, "verbosity");
    if (verbosity) api_set(request, "verbosity", json_string(verbosity));
    if (format.object) translate_format(request, format);
    api_remove(request, "text");
}

void responses_request_translate(api_fields request, responses_tools *tools)
{
    refuse_unsupported(request);
    responses_tools_read(tools, request);
    responses_input_translate(request, tools);
    responses_tools_translate(tools, request);
    translate_reasoning(request);
    translate_text(request);

    int64_t max_tokens = api_get_int(request, "max_output_tokens", 0, 1, INT64_MAX);
    if (max_tokens) api_set(request, "max_tokens", json_integer(max_tokens));
    api_remove(request, "max_output_tokens");
}
