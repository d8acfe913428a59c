/* Repairs within one message. */
#include "text/chat/repairs/passes.h"

static void drop_empty_fields(mr_repairer *r, json_t *message)
{
    for (void *at = json_object_iter(message), *next; at; at = next) {
        next = json_object_iter_next(message, at);
        if (json_is_null(json_object_iter_value(at)))
            json_object_del(message, json_object_iter_key(at));
    }
    if (!mr_message_n_calls(message)) json_object_del(message, "tool_calls");
    const json_t *content = json_object_get(message, "content");
    if (!content || (mr_message_has_parts(message) && !json_array_size(content)))
        put(r, message, "content", json_string(""));
}

/* A copy of `given` in OpenAI's full form. */
static json_t *complete_call(mr_repairer *r, json_t *given)
{
    json_t *call = mr_tool_wrap(given), *function = json_object_get(call, "function");
    json_t *arguments = mr_json_field(function, "arguments");
    if (!arguments)
        put(r, function, "arguments", json_object());
    else if (!json_is_object(arguments) && r->repairs & MR_REPAIR_WRAP_ARGUMENTS)
        put(r, function, "arguments", json_pack("{s:O}", "arguments", arguments));
    return call;
}

static void copy_calls(mr_repairer *r, json_t *message)
{
    json_t *calls = json_array();
    for (size_t i = 0; i < mr_message_n_calls(message); i++) {
        json_t *call = json_array_get(json_object_get(message, "tool_calls"), i);
        push(r, calls,
             r->repairs & MR_REPAIR_FIELDS ? complete_call(r, call) : mr_json_copy_object(call));
    }
    put(r, message, "tool_calls", calls);
}

static void move_reasoning(mr_repairer *r, json_t *message, bool current)
{
    const json_t *reasoning = mr_message_reasoning(message);
    if (reasoning && current) {
        bool tags = r->repairs & MR_REPAIR_THINK_TAGS;
        mr_buffer text = {0};
        if (tags) mr_buffer_append_string(&text, "<think>\n");
        mr_slice_append(&text, mr_json_slice(reasoning));
        if (tags) mr_buffer_append_string(&text, "\n</think>");
        prepend(r, message, &text, "\n\n");
    }
    for (size_t i = 0; i < MR_N_REASONING_KEYS; i++) json_object_del(message, MR_REASONING_KEYS[i]);
}

/* gpt-oss's template refuses an assistant's text that quotes the header of a channel. */
static void break_quoted_channels(mr_repairer *r, json_t *message, const char *key)
{
    const json_t *given = json_object_get(message, key);
    if (!json_is_string(given)) return;
    mr_buffer text = {0};
    mr_slice_append_replacing(&text, mr_json_slice(given), mr_slice_of("<|channel|>"),
                              mr_slice_of("<|channel|>\u200b"));
    put(r, message, key, mr_json_take_string(&text));
}

static void repair_assistant(mr_repairer *r, json_t *message, bool current)
{
    if (r->repairs & MR_REPAIR_QUOTED_CHANNEL) {
        break_quoted_channels(r, message, "content");
        for (size_t i = 0; i < MR_N_REASONING_KEYS; i++)
            break_quoted_channels(r, message, MR_REASONING_KEYS[i]);
    }
    if (mr_message_n_calls(message)) {
        copy_calls(r, message);
        if (r->repairs & (MR_REPAIR_THINK_TAGS | MR_REPAIR_PLAIN_THINKING))
            move_reasoning(r, message, current);
    } else if (r->repairs & MR_REPAIR_EMPTY_ANSWER && !mr_message_has_text(message)) {
        put(r, message, "content", json_string(" "));
    }
}

void mr_repair_fields(mr_repairer *r, json_t *out, json_t *messages)
{
    unsigned named_roles = mr_messages_named_roles(messages);
    size_t current = mr_messages_current_turn(messages);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = mr_json_copy_object(json_array_get(messages, i));
        unsigned role = mr_message_role(message);
        mr_slice name = mr_json_slice(json_object_get(message, "name"));
        mr_buffer text = {0};
        if (r->repairs & MR_REPAIR_FIELDS) drop_empty_fields(r, message);
        if (r->repairs & MR_REPAIR_NAMES && role & named_roles && name.length) {
            mr_slice_append(&text, name);
            prepend(r, message, &text, ": ");
        }
        if (r->repairs & MR_REPAIR_RESULT_AS_TEXT && role == MR_ROLE_TOOL) {
            mr_message_append_text(&text, message);
            put(r, message, "content", mr_json_take_string(&text));
        }
        if (r->repairs & MR_REPAIR_NAME_RESULTS && role == MR_ROLE_TOOL && !name.length)
            put(r, message, "name", json_string("unknown"));
        if (role == MR_ROLE_ASSISTANT) repair_assistant(r, message, i >= current);
        push(r, out, message);
    }
}
