#include "text/chat/trace.h"

#include "base/error.h"
#include "base/memory.h"
#include "text/chat/messages.h"
#include "text/tools.h"

/* A tag is this prefix and an eight-digit serial number. Digits survive escaping and case changes,
 * and can replace a JSON number. A request that contains a tag can only hide its own dropped
 * text. */
#define TAG_PREFIX "7391846502"
#define TAG_ZERO 739184650200000000LL
enum { PREFIX_DIGITS = sizeof TAG_PREFIX - 1, NUMBER_DIGITS = 8 };

typedef struct mr_tagged {
    const char *field;     /* of a message; NULL for a tool */
    size_t index;          /* of the message or the tool */
    const char *parameter; /* of the tool, if the tag is in one */
    bool seen;
} tagged;

static json_int_t next_tag(mr_trace *trace, tagged place)
{
    if (mr_reserve(&trace->tagged, &trace->capacity, trace->n_tagged + 1))
        trace->tagged[trace->n_tagged++] = place;
    else
        trace->failed = true;
    return TAG_ZERO + (json_int_t)trace->n_tagged - 1;
}

/* The tag is appended and the text kept, since a template may branch on the text. */
static json_t *tag_text(mr_trace *trace, const json_t *text, tagged place)
{
    mr_buffer out = {0};
    mr_slice_append(&out, mr_json_slice(text));
    mr_buffer_printf(&out, "%" JSON_INTEGER_FORMAT, next_tag(trace, place));
    return mr_json_take_string(&out);
}

static void put(mr_trace *trace, json_t *object, const char *key, json_t *value)
{
    trace->failed |= json_object_set_new(object, key, value) != 0;
}

/* A copy of any JSON, with a tag in each string and number. */
static json_t *tag_value(mr_trace *trace, json_t *value, tagged place)
{
    if (json_is_string(value)) return tag_text(trace, value, place);
    if (json_is_number(value)) return json_integer(next_tag(trace, place));
    if (!json_is_array(value) && !json_is_object(value)) return json_incref(value);
    json_t *copy = json_is_array(value) ? json_array() : json_object();
    for (size_t i = 0; i < json_array_size(value); i++)
        trace->failed |=
            json_array_append_new(copy, tag_value(trace, json_array_get(value, i), place)) != 0;
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at))
        put(trace, copy, json_object_iter_key(at),
            tag_value(trace, json_object_iter_value(at), place));
    return copy;
}

static bool is_keyword(const char *name)
{
    static const char *const KEYWORDS[] = {"description", "type",  "properties", "required",
                                           "nullable",    "items", "enum",       "return"};
    for (size_t i = 0; i < MR_COUNT(KEYWORDS); i++)
        if (!strcmp(name, KEYWORDS[i])) return true;
    return false;
}

/* A template may abridge a schema, as the model saw it in training, but must show each parameter's
 * description. Some templates skip a parameter named like a schema keyword, so such a parameter is
 * tagged even if it has no description. */
static json_t *tag_parameters(mr_trace *trace, const json_t *schema, tagged place)
{
    json_t *copy = json_deep_copy(schema), *given = json_object_get(schema, "properties");
    for (void *at = json_object_iter(given); at; at = json_object_iter_next(given, at)) {
        place.parameter = json_object_iter_key(at);
        json_t *property = json_object_get(json_object_get(copy, "properties"), place.parameter);
        const json_t *description = json_object_get(property, "description");
        if (json_string_length(description) ||
            (json_is_object(property) && is_keyword(place.parameter)))
            put(trace, property, "description", tag_text(trace, description, place));
    }
    /* Where there are no properties, these keywords hold all of the parameters. */
    static const char *const INDIRECT[] = {"$ref", "allOf", "anyOf", "oneOf"};
    for (size_t i = 0; i < MR_COUNT(INDIRECT) && !json_object_size(given); i++) {
        json_t *value = json_object_get(schema, INDIRECT[i]);
        if (value) put(trace, copy, INDIRECT[i], tag_value(trace, value, place));
    }
    return copy;
}

static void tag_tool(mr_trace *trace, json_t *copy, const json_t *given, tagged place)
{
    const json_t *description = json_object_get(given, "description");
    const json_t *schema = mr_json_field(given, "parameters");
    if (json_string_length(description))
        put(trace, copy, "description", tag_text(trace, description, place));
    if (schema) put(trace, copy, "parameters", tag_parameters(trace, schema, place));
}

/* A copy of a tool or a call, with tags in its function's name and in what describes it. */
static json_t *tag_function(mr_trace *trace, json_t *given, tagged place)
{
    json_t *copy = mr_json_copy_object(given), *inner = mr_json_field(given, "function");
    if (inner) {
        put(trace, copy, "function", tag_function(trace, inner, place));
        return copy;
    }
    put(trace, copy, "name", tag_text(trace, json_object_get(given, "name"), place));
    json_t *arguments = json_object_get(given, "arguments");
    if (!place.field)
        tag_tool(trace, copy, given, place);
    else if (arguments)
        put(trace, copy, "arguments", tag_value(trace, arguments, place));
    return copy;
}

static json_t *tag_functions(mr_trace *trace, const json_t *list, tagged place)
{
    json_t *copy = json_array();
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (!place.field) place.index = i;
        trace->failed |=
            json_array_append_new(copy, tag_function(trace, json_array_get(list, i), place)) != 0;
    }
    return copy;
}

static void tag_content(mr_trace *trace, json_t *message, size_t index)
{
    json_t *content = json_object_get(message, "content");
    unsigned role = mr_message_role(message);
    tagged place = {.field = "content", .index = index};
    /* A blank system or assistant message may be dropped. A blank user message or tool result may
     * not. */
    if (!content || (role & (MR_ROLE_SYSTEM | MR_ROLE_ASSISTANT) && !mr_message_has_text(message)))
        return;
    /* Templates rightly strip reasoning from an assistant's text, and could strip the tag with it.
     * So here the tag replaces the text. */
    bool keep = role != MR_ROLE_ASSISTANT;
    if (mr_message_has_parts(message)) {
        json_t *parts = json_deep_copy(content);
        for (size_t i = 0; i < json_array_size(parts); i++) {
            json_t *part = json_array_get(parts, i);
            put(trace, part, "text",
                tag_text(trace, keep ? json_object_get(part, "text") : NULL, place));
        }
        put(trace, message, "content", parts);
    } else {
        put(trace, message, "content",
            keep ? tag_value(trace, content, place) : tag_text(trace, NULL, place));
    }
}

static void tag_reasoning(mr_trace *trace, json_t *message, size_t index)
{
    json_t *text = tag_text(trace, NULL, (tagged){.field = "reasoning", .index = index});
    for (size_t i = 0; i < MR_N_REASONING_KEYS; i++)
        if (json_string_length(json_object_get(message, MR_REASONING_KEYS[i])))
            put(trace, message, MR_REASONING_KEYS[i], json_incref(text));
    json_decref(text);
}

mr_status mr_trace_init(mr_trace *trace, const json_t *messages, const json_t *tools, mr_error *err)
{
    *trace = (mr_trace){.messages = json_array()};
    if (tools) trace->tools = tag_functions(trace, tools, (tagged){0});
    trace->failed |= tools && !trace->tools;
    unsigned named_roles = mr_messages_named_roles(messages);
    size_t current = mr_messages_current_turn(messages);
    for (size_t i = 0; i < json_array_size(messages) && !trace->failed; i++) {
        json_t *message = mr_json_copy_object(json_array_get(messages, i));
        const json_t *name = json_object_get(message, "name");
        tag_content(trace, message, i);
        if (mr_message_role(message) & named_roles && json_string_length(name))
            put(trace, message, "name",
                tag_text(trace, name, (tagged){.field = "name", .index = i}));
        if (mr_message_n_calls(message)) {
            put(trace, message, "tool_calls",
                tag_functions(trace, json_object_get(message, "tool_calls"),
                              (tagged){.field = "tool_calls", .index = i}));
            if (i >= current && mr_message_reasoning(message)) tag_reasoning(trace, message, i);
        }
        trace->failed |= json_array_append_new(trace->messages, message) != 0;
    }
    return trace->failed ? mr_fail_memory(err) : MR_OK;
}

void mr_trace_release(mr_trace *trace)
{
    json_decref(trace->messages);
    json_decref(trace->tools);
    mr_free(trace->tagged);
}

static void find_tags(mr_trace *trace, mr_slice output)
{
    for (size_t i = 0; i < trace->n_tagged; i++) trace->tagged[i].seen = false;
    const char *end = output.data + output.length;
    for (const char *at = output.data; (at = memmem(at, end - at, TAG_PREFIX, PREFIX_DIGITS));) {
        at += PREFIX_DIGITS;
        size_t number = 0, n = 0;
        for (; n < NUMBER_DIGITS && at + n < end && isdigit((unsigned char)at[n]); n++)
            number = number * 10 + (at[n] - '0');
        if (n == NUMBER_DIGITS && number < trace->n_tagged) trace->tagged[number].seen = true;
    }
}

mr_status mr_trace_check(mr_trace *trace, mr_slice output, mr_error *err)
{
    find_tags(trace, output);
    for (size_t i = 0; i < trace->n_tagged; i++) {
        tagged place = trace->tagged[i];
        if (place.seen) continue;
        if (place.parameter)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "tools[%zu]: the model's chat template leaves out the parameter \"%s\"",
                           place.index, place.parameter);
        if (!place.field)
            return mr_fail(
                err, MR_ERR_ARGUMENT,
                "tools[%zu]: the model's chat template takes no tools, or drops some of this one; "
                "send no \"tools\", or set \"tool_choice\" to \"none\"",
                place.index);
        const json_t *role = json_object_get(json_array_get(trace->messages, place.index), "role");
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "messages[%zu]: the model's chat template leaves out the %s of this "
                       "\"%s\" message",
                       place.index, place.field, json_string_value(role));
    }
    return MR_OK;
}
