#include "text/messages.h"

#include <string.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/memory.h"

/* Takes the reference to `value`, which is NULL if making it failed. */
static mr_status put(json_t *object, const char *key, json_t *value, mr_error *err)
{
    return json_object_set_new(object, key, value) ? mr_fail_memory(err) : MR_OK;
}

static unsigned role_bit(const char *role)
{
    if (!strcmp(role, "system") || !strcmp(role, "developer")) return MR_ROLE_SYSTEM;
    if (!strcmp(role, "assistant")) return MR_ROLE_ASSISTANT;
    return !strcmp(role, "tool") ? MR_ROLE_TOOL : MR_ROLE_USER;
}

static mr_status check_parts(const json_t *parts, mr_error *err)
{
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i);
        const char *type = json_string_value(json_object_get(part, "type"));
        if (type && strcmp(type, "text") != 0)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "content[%zu] has the type \"%.40s\", but only \"text\" is supported", i,
                           type);
        if (!type || !json_is_string(json_object_get(part, "text")))
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "content[%zu] should be {\"type\": \"text\", \"text\": a string}", i);
    }
    return MR_OK;
}

static json_t *join_parts(const json_t *parts)
{
    mr_buffer joined = {0};
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *text = json_object_get(json_array_get(parts, i), "text");
        if (i) mr_buffer_append_byte(&joined, '\n');
        mr_buffer_append(&joined, json_string_value(text), json_string_length(text));
    }
    json_t *text =
        joined.failed ? NULL : json_stringn(joined.data ? joined.data : "", joined.length);
    mr_buffer_release(&joined);
    return text;
}

static mr_status adapt_content(json_t *message, unsigned role, const mr_message_style *style,
                               mr_error *err)
{
    const json_t *content = json_object_get(message, "content");
    /* Its text is under another key, and most templates would leave it out without a word. */
    if (!content && role & (MR_ROLE_SYSTEM | MR_ROLE_USER))
        return mr_fail(err, MR_ERR_ARGUMENT, "\"content\" is missing");
    if (!content || json_is_null(content))
        return style->without_nulls ? put(message, "content", json_string(""), err) : MR_OK;
    if (json_is_string(content)) return MR_OK;
    /* Templates take any JSON as a tool's result. */
    if (role == MR_ROLE_TOOL && !json_object_get(json_array_get(content, 0), "type")) return MR_OK;
    if (!json_is_array(content))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "content should be a string or an array of text parts");
    MR_TRY(check_parts(content, err));
    return style->takes_parts & role ? MR_OK : put(message, "content", join_parts(content), err);
}

static mr_status adapt_arguments(json_t *function, const mr_message_style *style, mr_error *err)
{
    const json_t *arguments = json_object_get(function, "arguments");
    if (!arguments && !style->without_nulls) return MR_OK;
    if (!arguments || (json_is_string(arguments) && !json_string_length(arguments)))
        return put(function, "arguments", style->text_arguments ? json_string("{}") : json_object(),
                   err);
    if (json_is_object(arguments)) return MR_OK;
    if (!json_is_string(arguments))
        return mr_fail(err, MR_ERR_ARGUMENT, "arguments should be a JSON object");

    json_t *decoded;
    mr_status status =
        mr_json_decode(&decoded, json_string_value(arguments), json_string_length(arguments),
                       "the text", JSON_DECODE_ANY, err);
    if (status == MR_ERR_ARGUMENT) mr_error_prefix(err, "arguments should be a JSON object");
    MR_TRY(status);
    bool is_object = json_is_object(decoded);
    if (is_object && !style->text_arguments) return put(function, "arguments", decoded, err);
    json_decref(decoded);
    return is_object ? MR_OK : mr_fail(err, MR_ERR_ARGUMENT, "arguments should be a JSON object");
}

static mr_status adapt_calls(json_t *message, const mr_message_style *style, mr_error *err)
{
    const json_t *given = mr_json_field(message, "tool_calls");
    if (!given) return MR_OK;
    if (!json_is_array(given))
        return mr_fail(err, MR_ERR_ARGUMENT, "tool_calls should be an array");
    if (!json_array_size(given) && style->without_nulls)
        return put(message, "tool_calls", json_null(), err);
    json_t *calls = json_deep_copy(given);
    MR_TRY(put(message, "tool_calls", calls, err));
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *call = json_array_get(calls, i), *function = json_object_get(call, "function");
        if (!function) function = call; /* transformers' templates take this shorter form too */
        mr_status status = json_is_string(json_object_get(function, "name"))
                               ? adapt_arguments(function, style, err)
                               : mr_fail(err, MR_ERR_ARGUMENT, "the function should have a name");
        if (status == MR_OK) continue;
        mr_error_prefix(err, "tool_calls[%zu]", i);
        return status;
    }
    return MR_OK;
}

static void drop_nulls(json_t *message)
{
    for (void *at = json_object_iter(message), *next; at; at = next) {
        next = json_object_iter_next(message, at);
        if (json_is_null(json_object_iter_value(at)))
            json_object_del(message, json_object_iter_key(at));
    }
}

static mr_status adapt_message(json_t *message, const mr_message_style *style, mr_error *err)
{
    const char *role = json_string_value(json_object_get(message, "role"));
    if (!role)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "a message should be an object with a \"role\" string");
    MR_TRY(adapt_content(message, role_bit(role), style, err));
    MR_TRY(adapt_calls(message, style, err));
    if (style->without_nulls) drop_nulls(message);
    if (style->knows_developer || strcmp(role, "developer") != 0) return MR_OK;
    return put(message, "role", json_string("system"), err);
}

/* json_copy() leaves out the members for which it has no memory. */
static json_t *copy_message(json_t *message)
{
    json_t *copy = json_copy(message);
    if (json_object_size(copy) == json_object_size(message)) return copy;
    json_decref(copy);
    return NULL;
}

mr_status mr_messages_adapt(json_t **out, const json_t *messages, const mr_message_style *style,
                            mr_error *err)
{
    *out = NULL;
    if (!json_array_size(messages))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "\"messages\" should be an array of at least one message");
    json_t *adapted = json_array();
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = copy_message(json_array_get(messages, i));
        mr_status status = json_array_append_new(adapted, message)
                               ? mr_fail_memory(err)
                               : adapt_message(message, style, err);
        if (status == MR_OK) continue;
        mr_error_prefix(err, "messages[%zu]", i);
        json_decref(adapted);
        return status;
    }
    *out = adapted;
    return MR_OK;
}
