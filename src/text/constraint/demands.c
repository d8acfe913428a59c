#include "text/constraint/demands.h"

#include <string.h>

static bool is(const json_t *value, const char *text)
{
    return json_is_string(value) && !strcmp(json_string_value(value), text);
}

static mr_status read_format(mr_demands *out, const json_t *format, mr_error *err)
{
    const json_t *type = mr_json_field(format, "type"),
                 *details = mr_json_field(format, "json_schema");
    if (!format || is(type, "text")) return MR_OK;
    if (!is(type, "json_object") && !is(type, "json_schema"))
        return mr_fail(
            err, MR_ERR_ARGUMENT,
            "\"response_format\" must have the \"type\" text, json_object or json_schema");
    if (is(type, "json_schema") && !json_is_object(details))
        return mr_fail(
            err, MR_ERR_ARGUMENT,
            "\"response_format\" lacks \"json_schema\", the object that holds the \"schema\"");
    json_t *schema = mr_json_field(is(type, "json_schema") ? details : format, "schema");
    out->content = schema ? json_incref(schema) : json_pack("{ss}", "type", "object");
    return out->content ? MR_OK : mr_fail_memory(err);
}

static mr_status check_tools(const json_t *tools, mr_error *err)
{
    enum { MAX_TOOLS = 4096 };
    if (tools && (!json_is_array(tools) || json_array_size(tools) > MAX_TOOLS))
        return mr_fail(err, MR_ERR_ARGUMENT, "\"tools\" must be an array of at most %d", MAX_TOOLS);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i), *type = mr_json_field(tool, "type");
        if (type && !is(type, "function"))
            return mr_fail(err, MR_ERR_UNSUPPORTED, "tools[%zu] must have the \"type\" function",
                           i);
        if (!mr_tool_name(tool) || !*mr_tool_name(tool))
            return mr_fail(err, MR_ERR_ARGUMENT, "tools[%zu] lacks a \"function\" with a \"name\"",
                           i);
    }
    return MR_OK;
}

/* Lets the reply call the tool that `mention` names. */
static mr_status allow_tool(mr_demands *out, const json_t *tools, const json_t *mention,
                            mr_error *err)
{
    const char *name = mr_tool_name(mention);
    const json_t *function = name ? mr_tools_find(tools, mr_slice_of(name)) : NULL;
    if (!function)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "\"tool_choice\" names \"%.100s\", which is not in \"tools\"",
                       name ? name : "");
    bool strict = json_is_true(mr_json_field(function, "strict"));
    out->binding |= strict;

    json_t *schema = mr_json_field(function, "parameters");
    if (!strict && !out->must_call)
        schema = json_true();
    else
        schema = schema ? json_incref(schema) : json_pack("{sb}", "additionalProperties", false);
    return json_object_set_new(out->tools, name, schema) ? mr_fail_memory(err) : MR_OK;
}

static mr_status read_choice(mr_demands *out, const json_t *tools, const json_t *choice,
                             mr_error *err)
{
    const json_t *allowed = tools, *mode = choice, *type = mr_json_field(choice, "type");
    if (is(choice, "none")) return MR_OK;
    if (is(type, "function")) {
        out->must_call = out->single_call = true;
        return allow_tool(out, tools, choice, err);
    }
    if (is(type, "allowed_tools")) {
        allowed = mr_json_field(mr_json_field(choice, "allowed_tools"), "tools");
        mode = mr_json_field(mr_json_field(choice, "allowed_tools"), "mode");
        out->binding = true;
    }
    out->must_call = is(mode, "required");
    if (mode && !out->must_call && !is(mode, "auto"))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "\"tool_choice\" must be none, auto, required, a function or allowed_tools");
    if (out->must_call && !json_array_size(allowed))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "\"tool_choice\" is required, but there are no \"tools\"");
    for (size_t i = 0; i < json_array_size(allowed); i++)
        MR_TRY(allow_tool(out, tools, json_array_get(allowed, i), err));
    return MR_OK;
}

static mr_status read_budget(mr_demands *out, const json_t *budget, mr_error *err)
{
    out->thinking_budget = budget ? json_integer_value(budget) : -1;
    if (!budget || (json_is_integer(budget) && out->thinking_budget >= -1)) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT,
                   "\"thinking_token_budget\" must be a number of tokens, or -1 for no limit");
}

mr_status mr_demands_read(mr_demands *out, const json_t *chat, mr_error *err)
{
    *out = (mr_demands){.tools = json_object(),
                        .single_call = json_is_false(mr_json_field(chat, "parallel_tool_calls"))};
    if (!out->tools) return mr_fail_memory(err);
    if (!json_is_object(chat)) return mr_fail(err, MR_ERR_ARGUMENT, "a chat must be a JSON object");
    MR_TRY(read_budget(out, mr_json_field(chat, "thinking_token_budget"), err));
    MR_TRY(read_format(out, mr_json_field(chat, "response_format"), err));
    MR_TRY(check_tools(mr_json_field(chat, "tools"), err));
    MR_TRY(read_choice(out, mr_json_field(chat, "tools"), mr_json_field(chat, "tool_choice"), err));
    out->binding |= out->content || out->must_call;
    return MR_OK;
}

void mr_demands_release(mr_demands *demands)
{
    json_decref(demands->content);
    json_decref(demands->tools);
}

char *mr_demands_key(const mr_demands *demands)
{
    const mr_reply_form *form = &demands->form;
    json_t *schemas = json_pack("[O?O]", demands->content, demands->tools);
    char *text = mr_json_print(schemas, JSON_COMPACT);
    char *key = text ? mr_format("reply %p %p %d %d %d %s", (const void *)form->calls,
                                 (const void *)form->reasoning, form->reasoning_state,
                                 demands->must_call, demands->single_call, text)
                     : NULL;
    mr_free(text);
    json_decref(schemas);
    return key;
}
