#include "text/constraint/demands.h"

#include <string.h>

#include "base/utf8.h"

static bool is(const json_t *value, const char *text)
{
    return json_is_string(value) && !strcmp(json_string_value(value), text);
}

/* Fills `by_name` with each tool's function. Of two with one name, the first counts. */
static mr_status index_tools(json_t *by_name, json_t *labels, const json_t *tools, mr_error *err)
{
    enum { MAX_TOOLS = 4096 };
    if (tools && (!json_is_array(tools) || json_array_size(tools) > MAX_TOOLS))
        return mr_fail(err, MR_ERR_ARGUMENT, "\"tools\" must be an array of at most %d", MAX_TOOLS);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i), *type = mr_json_field(tool, "type");
        const char *name = mr_tool_name(tool);
        if (type && !is(type, "function"))
            return mr_fail(err, MR_ERR_UNSUPPORTED, "tools[%zu] must have the \"type\" function",
                           i);
        if (!name || !*name)
            return mr_fail(err, MR_ERR_ARGUMENT, "tools[%zu] lacks a \"function\" with a \"name\"",
                           i);
        if (json_object_get(by_name, name)) continue;
        int shown = (int)mr_utf8_valid_length(name, strnlen(name, 100));
        if (json_object_set(by_name, name, (json_t *)mr_tool_function(tool)) ||
            json_object_set_new(labels, name,
                                json_sprintf("tools[%zu]: tool \"%.*s\"", i, shown, name)))
            return mr_fail_memory(err);
    }
    return MR_OK;
}

/* Lets the reply call the tool that `mention` names. */
static mr_status allow_tool(mr_demands *out, const json_t *by_name, const json_t *mention,
                            mr_error *err)
{
    const char *name = mr_tool_name(mention);
    const json_t *function = name ? json_object_get(by_name, name) : NULL;
    if (!function)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "\"tool_choice\" names \"%.100s\", which is not in \"tools\"",
                       name ? name : "");
    bool strict = json_is_true(mr_json_field(function, "strict"));
    out->binding |= strict;
    if (strict && json_object_set(out->strict, name, json_true())) return mr_fail_memory(err);

    json_t *schema = mr_json_field(function, "parameters");
    if (!strict && !out->must_call)
        schema = json_true();
    else
        schema = schema ? json_incref(schema) : json_pack("{sb}", "additionalProperties", false);
    return json_object_set_new(out->tools, name, schema) ? mr_fail_memory(err) : MR_OK;
}

static mr_status read_choice(mr_demands *out, const json_t *tools, const json_t *by_name,
                             const json_t *choice, mr_error *err)
{
    const json_t *allowed = tools, *mode = choice, *type = mr_json_field(choice, "type");
    if (is(choice, "none")) return MR_OK;
    if (is(type, "function")) {
        out->must_call = out->single_call = true;
        return allow_tool(out, by_name, choice, err);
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
        MR_TRY(allow_tool(out, by_name, json_array_get(allowed, i), err));
    return MR_OK;
}

static mr_status read_tools(mr_demands *out, const json_t *chat, mr_error *err)
{
    const json_t *tools = mr_json_field(chat, "tools");
    json_t *by_name = json_object();
    mr_status status =
        by_name ? index_tools(by_name, out->labels, tools, err) : mr_fail_memory(err);
    if (status == MR_OK)
        status = read_choice(out, tools, by_name, mr_json_field(chat, "tool_choice"), err);
    json_decref(by_name);
    return status;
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
                        .strict = json_object(),
                        .labels = json_object(),
                        .single_call = json_is_false(mr_json_field(chat, "parallel_tool_calls"))};
    if (!out->tools || !out->strict || !out->labels) return mr_fail_memory(err);
    if (!json_is_object(chat)) return mr_fail(err, MR_ERR_ARGUMENT, "a chat must be a JSON object");
    MR_TRY(read_budget(out, mr_json_field(chat, "thinking_token_budget"), err));
    MR_TRY(mr_content_read(&out->content, chat, err));
    MR_TRY(read_tools(out, chat, err));
    out->binding |= out->content.source || out->must_call;
    return MR_OK;
}

void mr_demands_release(mr_demands *demands)
{
    json_decref(demands->content.source);
    json_decref(demands->labels);
    json_decref(demands->strict);
    json_decref(demands->tools);
}

char *mr_demands_key(const mr_demands *demands)
{
    const mr_reply_form *form = &demands->form;
    json_t *schemas =
        json_pack("[O?O?O?]", demands->content.source, demands->tools, demands->strict);
    char *text = mr_json_print(schemas, JSON_COMPACT);
    char *key =
        text ? mr_format("%p %p %d %d %d %d %d %d %d %d %d %s", (const void *)form->calls,
                         (const void *)form->reasoning, form->reasoning_state, demands->must_call,
                         demands->single_call, form->continues, form->may_call, form->limits_tools,
                         form->answer, demands->content.kind, demands->content.is_compact, text)
             : NULL;
    mr_free(text);
    json_decref(schemas);
    return key;
}
