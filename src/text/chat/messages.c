#include "text/chat/messages.h"

#include "base/error.h"
#include "base/memory.h"
#include "text/tools.h"

const char *const MR_REASONING_KEYS[] = {"reasoning_content", "reasoning", "thinking"};

bool mr_source_names(const char *source, const char *word)
{
    for (const char *at = source; (at = strstr(at, word)); at++) {
        unsigned char after = at[strlen(word)];
        if (at > source && strchr("'\".", at[-1]) && !isalnum(after) && after != '_') return true;
    }
    return false;
}

/* ---- Reading --------------------------------------------------------------------------------- */

static bool has_text(const json_t *value)
{
    return mr_slice_trim(mr_json_slice(value)).length;
}

unsigned mr_message_role(const json_t *message)
{
    mr_slice role = mr_json_slice(json_object_get(message, "role"));
    if (mr_slice_is(role, "system") || mr_slice_is(role, "developer")) return MR_ROLE_SYSTEM;
    if (mr_slice_is(role, "assistant")) return MR_ROLE_ASSISTANT;
    return mr_slice_is(role, "tool") ? MR_ROLE_TOOL : MR_ROLE_USER;
}

size_t mr_message_n_calls(const json_t *message)
{
    return json_array_size(json_object_get(message, "tool_calls"));
}

json_t *mr_message_reasoning(const json_t *message)
{
    for (size_t i = 0; i < MR_N_REASONING_KEYS; i++)
        if (has_text(json_object_get(message, MR_REASONING_KEYS[i])))
            return json_object_get(message, MR_REASONING_KEYS[i]);
    return NULL;
}

bool mr_message_has_parts(const json_t *message)
{
    const json_t *content = json_object_get(message, "content");
    /* Templates take any JSON as a tool's result. */
    return json_is_array(content) && (mr_message_role(message) != MR_ROLE_TOOL ||
                                      json_object_get(json_array_get(content, 0), "type"));
}

bool mr_message_has_text(const json_t *message)
{
    const json_t *content = json_object_get(message, "content");
    for (size_t i = 0; i < json_array_size(content); i++)
        if (has_text(json_object_get(json_array_get(content, i), "text"))) return true;
    return has_text(content);
}

void mr_message_append_text(mr_buffer *out, const json_t *message)
{
    const json_t *content = mr_json_field(message, "content");
    if (!mr_message_has_parts(message)) {
        mr_json_append(out, content);
        return;
    }
    for (size_t i = 0; i < json_array_size(content); i++) {
        if (i) mr_buffer_append_byte(out, '\n');
        mr_json_append(out, json_object_get(json_array_get(content, i), "text"));
    }
}

size_t mr_messages_current_turn(const json_t *messages)
{
    size_t start = json_array_size(messages);
    for (; start; start--) {
        const json_t *message = json_array_get(messages, start - 1);
        if (mr_message_role(message) != MR_ROLE_TOOL && !mr_message_n_calls(message)) break;
    }
    return start;
}

unsigned mr_messages_named_roles(const json_t *messages)
{
    const json_t *first[MR_ROLE_TOOL + 1] = {0};
    unsigned roles = 0;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *message = json_array_get(messages, i);
        const json_t *name = json_object_get(message, "name");
        unsigned role = mr_message_role(message);
        if (!has_text(name)) continue;
        if (!first[role]) first[role] = name;
        if (!json_equal(first[role], name)) roles |= role;
    }
    return roles & ~MR_ROLE_TOOL;
}

/* ---- Adapting -------------------------------------------------------------------------------- */

/* Steals the reference to `value`. A NULL `value` means that its allocation failed. */
static mr_status put(json_t *object, const char *key, json_t *value, mr_error *err)
{
    return json_object_set_new(object, key, value) ? mr_fail_memory(err) : MR_OK;
}

/* Refuses fields from other APIs that carry text or media, or ask to continue a reply, unless the
 * template reads them. */
static mr_status check_foreign_fields(const json_t *message, const char *source, mr_error *err)
{
    static const char *const FIELDS[] = {"function_call", "audio",   "refusal", "images",
                                         "tools",         "partial", "prefix"};
    for (size_t i = 0; i < MR_COUNT(FIELDS); i++) {
        if (mr_json_is_set(json_object_get(message, FIELDS[i])) &&
            !mr_source_names(source, FIELDS[i]))
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "\"%s\" is not supported: the model's chat template does not read it",
                           FIELDS[i]);
    }
    return MR_OK;
}

static mr_status check_parts(const json_t *parts, mr_error *err)
{
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i), *type = json_object_get(part, "type");
        if (json_is_string(type) && !mr_slice_is(mr_json_slice(type), "text"))
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "content[%zu] has the type \"%s\", but only \"text\" is supported", i,
                           json_string_value(type));
        if (!json_is_string(type) || !json_is_string(json_object_get(part, "text")))
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "content[%zu] should be {\"type\": \"text\", \"text\": a string}", i);
    }
    return MR_OK;
}

/* Clients leave out the content of a result when the function returned nothing. */
static bool is_bare_result(const json_t *message)
{
    size_t known =
        1 + !!json_object_get(message, "tool_call_id") + !!json_object_get(message, "name");
    return mr_message_role(message) == MR_ROLE_TOOL && json_object_size(message) == known;
}

static mr_status adapt_content(json_t *message, const mr_message_style *style, mr_error *err)
{
    const json_t *content = json_object_get(message, "content");
    unsigned role = mr_message_role(message);
    /* Without "content" the text is probably under another key, which most templates silently
     * drop. */
    if (!content && role != MR_ROLE_ASSISTANT && !is_bare_result(message))
        return mr_fail(err, MR_ERR_ARGUMENT, "\"content\" is missing");
    if (!content || json_is_null(content) || json_is_string(content)) return MR_OK;
    if (!mr_message_has_parts(message))
        return role == MR_ROLE_TOOL
                   ? MR_OK
                   : mr_fail(err, MR_ERR_ARGUMENT,
                             "content should be a string or an array of text parts");
    MR_TRY(check_parts(content, err));
    if (style->takes_parts & role) return MR_OK;
    mr_buffer joined = {0};
    mr_message_append_text(&joined, message);
    return put(message, "content", mr_json_take_string(&joined), err);
}

/* Copies the reasoning to a field that the template reads, unless such a field already holds it. */
static mr_status adapt_reasoning(json_t *message, const mr_message_style *style, mr_error *err)
{
    const char *target = NULL;
    bool in_place = false;
    for (size_t i = 0; i < MR_N_REASONING_KEYS; i++) {
        const json_t *value = mr_json_field(message, MR_REASONING_KEYS[i]);
        if (value && !json_is_string(value))
            return mr_fail(err, MR_ERR_ARGUMENT, "%s should be a string", MR_REASONING_KEYS[i]);
        if (!(style->reasoning_keys & 1u << i)) continue;
        in_place |= has_text(value);
        if (!target) target = MR_REASONING_KEYS[i];
    }
    json_t *reasoning = mr_message_reasoning(message);
    return reasoning && target && !in_place ? put(message, target, json_incref(reasoning), err)
                                            : MR_OK;
}

/* Converts a call's arguments to JSON text or to an object, whichever the template expects. Any
 * that are not an object stay as they are, since a reply may have been cut off inside a call. */
static mr_status adapt_arguments(json_t *function, const mr_message_style *style, mr_error *err)
{
    const json_t *arguments = mr_json_field(function, "arguments");
    mr_slice text = mr_json_slice(arguments);
    bool blank = json_is_string(arguments) && !has_text(arguments);
    if (style->text_arguments) {
        mr_buffer written = {0};
        if (!arguments || blank)
            mr_buffer_append_string(&written, "{}");
        else
            mr_json_append(&written, arguments);
        return put(function, "arguments", mr_json_take_string(&written), err);
    }
    if (blank) return put(function, "arguments", json_object(), err);

    json_t *decoded = NULL;
    if (mr_json_decode(&decoded, text.data, text.length, "", 0, NULL) == MR_ERR_MEMORY)
        return mr_fail_memory(err);
    if (json_is_object(decoded)) return put(function, "arguments", decoded, err);
    json_decref(decoded);
    return MR_OK;
}

static mr_status adapt_calls(json_t *message, const mr_message_style *style, mr_error *err)
{
    const json_t *given = mr_json_field(message, "tool_calls");
    if (!given) return MR_OK;
    if (!json_is_array(given))
        return mr_fail(err, MR_ERR_ARGUMENT, "tool_calls should be an array");
    if (json_array_size(given) && mr_message_role(message) != MR_ROLE_ASSISTANT)
        return mr_fail(err, MR_ERR_ARGUMENT, "only an assistant's message may have tool_calls");
    json_t *calls = json_deep_copy(given);
    MR_TRY(put(message, "tool_calls", calls, err));
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *call = json_array_get(calls, i);
        mr_status status = mr_tool_name(call)
                               ? adapt_arguments((json_t *)mr_tool_function(call), style, err)
                               : mr_fail(err, MR_ERR_ARGUMENT, "the function should have a name");
        if (status == MR_OK) continue;
        mr_error_prefix(err, "tool_calls[%zu]", i);
        return status;
    }
    return MR_OK;
}

static mr_status adapt_message(json_t *message, const mr_message_style *style, mr_error *err)
{
    const json_t *role = json_object_get(message, "role");
    if (!json_is_string(role))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "a message should be an object with a \"role\" string");
    MR_TRY(check_foreign_fields(message, style->source, err));
    MR_TRY(adapt_content(message, style, err));
    MR_TRY(adapt_reasoning(message, style, err));
    MR_TRY(adapt_calls(message, style, err));
    if (!mr_slice_is(mr_json_slice(role), "developer") ||
        mr_source_names(style->source, "developer"))
        return MR_OK;
    return put(message, "role", json_string("system"), err);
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
        json_t *message = mr_json_copy_object(json_array_get(messages, i));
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
