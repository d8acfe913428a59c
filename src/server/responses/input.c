#include "server/responses/input.h"

#include <string.h>

#include "base/memory.h"

typedef enum item_kind { NO_ITEM, REASONING_ITEM, MESSAGE_ITEM, CALL_ITEM } item_kind;

/* Neighbouring reasoning, assistant message and call items, which make one message of the chat.
 *
 * A reply's text is split into items wherever another kind of item interrupts it, and chat
 * completions gives the same text whole. So such pieces are joined with nothing between them. */
typedef struct assistant_turn {
    item_kind last;
    mr_buffer reasoning;
    json_t *parts;  /* of the content, before `text` */
    mr_buffer text; /* the last part */
    bool has_text;
    json_t *calls;
} assistant_turn;

typedef struct reader {
    http_error *error;
    responses_tools *tools;
    json_t *messages;
    assistant_turn turn;
} reader;

/* ---- Text ------------------------------------------------------------------------------------ */

static json_t *read_part(api_fields part)
{
    static const char *const TEXT_TYPES[] = {"input_text", "output_text", "reasoning_text",
                                             "summary_text", "text"};
    const char *type = api_require_string(part, "type");
    if (!strcmp(type, "refusal")) return api_require_text(part, "refusal");
    for (size_t i = 0; i < MR_COUNT(TEXT_TYPES); i++)
        if (!strcmp(type, TEXT_TYPES[i])) return api_require_text(part, "text");
    api_refuse(part, "type", "\"%.60s\" is not supported: this server takes only text", type);
    return NULL;
}

/* The number of texts in a field that holds a string or an array of parts. */
static size_t count_texts(api_fields item, const char *name)
{
    const json_t *value = api_get(item, name);
    if (value && !json_is_string(value) && !json_is_array(value))
        api_refuse(item, name, "must be a string or an array of parts");
    return json_is_string(value) ? 1 : json_array_size(value);
}

static json_t *text_at(api_fields item, const char *name, size_t index)
{
    json_t *value = api_get(item, name);
    return json_is_string(value) ? value : read_part(api_get_item(item, name, index));
}

static json_t *make_part(json_t *text)
{
    return json_pack("{ss,so}", "type", "text", "text", text);
}

/* A message's content in a chat, as a new reference. */
static json_t *translate_content(api_fields item, const char *name)
{
    size_t count = count_texts(item, name);
    if (!api_require(item, name)) return NULL;
    if (json_is_string(api_get(item, name))) return json_incref(api_get(item, name));
    if (!count) return json_string("");
    json_t *parts = json_array();
    for (size_t i = 0; i < count && !item.error->status; i++)
        api_append(parts, make_part(json_incref(text_at(item, name, i))), item.error);
    return parts;
}

static void append_text(mr_buffer *out, const json_t *text)
{
    if (text) mr_buffer_append(out, json_string_value(text), json_string_length(text));
}

static json_t *take_text(mr_buffer *text)
{
    json_t *string = text->failed ? NULL : json_stringn(text->data ? text->data : "", text->length);
    mr_buffer_release(text);
    return string;
}

/* ---- The assistant's items ------------------------------------------------------------------- */

static void push(reader *r, json_t **array, json_t *value)
{
    if (!*array) *array = json_array();
    api_append(*array, value, r->error);
}

/* A single text is a string, as in the reply of chat completions. */
static json_t *take_content(reader *r)
{
    assistant_turn *turn = &r->turn;
    if (!turn->has_text && turn->calls) return json_null();
    if (!turn->parts) return take_text(&turn->text);
    push(r, &turn->parts, make_part(take_text(&turn->text)));
    return turn->parts;
}

static void end_turn(reader *r)
{
    assistant_turn *turn = &r->turn;
    if (turn->last == NO_ITEM) return;
    api_fields message = {json_pack("{ss}", "role", "assistant"), .error = r->error};
    api_set(message, "content", take_content(r));
    if (turn->reasoning.length || turn->reasoning.failed)
        api_set(message, "reasoning_content", take_text(&turn->reasoning));
    if (turn->calls) api_set(message, "tool_calls", turn->calls);
    api_append(r->messages, message.object, r->error);
    mr_buffer_release(&turn->reasoning);
    *turn = (assistant_turn){0};
}

static void read_answer(reader *r, api_fields item)
{
    assistant_turn *turn = &r->turn;
    api_require(item, "content");
    for (size_t i = 0, count = count_texts(item, "content"); i < count && !r->error->status; i++) {
        if (turn->has_text && (i || turn->last == MESSAGE_ITEM))
            push(r, &turn->parts, make_part(take_text(&turn->text)));
        append_text(&turn->text, text_at(item, "content", i));
        turn->has_text = true;
    }
    turn->last = MESSAGE_ITEM;
}

/* An item from another server may have only a summary, or only "encrypted_content", which no model
 * here can read. */
static void read_reasoning(reader *r, api_fields item)
{
    assistant_turn *turn = &r->turn;
    const char *name = count_texts(item, "content") ? "content" : "summary";
    for (size_t i = 0, count = count_texts(item, name); i < count && !r->error->status; i++) {
        if (turn->last == REASONING_ITEM) mr_buffer_append_byte(&turn->reasoning, '\n');
        append_text(&turn->reasoning, text_at(item, name, i));
        turn->last = REASONING_ITEM;
    }
}

/* Takes over the references to `name` and `arguments`. */
static void add_call(reader *r, api_fields item, json_t *name, json_t *arguments)
{
    push(r, &r->turn.calls,
         json_pack("{ss,ss,s{so,so}}", "id", api_require_string(item, "call_id"), "type",
                   "function", "function", "name", name, "arguments", arguments));
    r->turn.last = CALL_ITEM;
}

static void read_function_call(reader *r, api_fields item)
{
    json_t *name = responses_chat_name(item);
    add_call(r, item, name, json_incref(api_require_text(item, "arguments")));
}

static void read_custom_call(reader *r, api_fields item)
{
    json_t *name = responses_chat_name(item);
    add_call(r, item, name,
             json_pack("{sO}", RESPONSES_CUSTOM_PARAMETER, api_require_text(item, "input")));
}

/* The arguments are text if the reply was cut off inside them. */
static void read_search_call(reader *r, api_fields item)
{
    json_t *arguments = api_get(item, "arguments");
    if (!json_is_object(arguments) && !json_is_string(arguments))
        api_refuse(item, "arguments", "must be an object");
    add_call(r, item, json_string(RESPONSES_TOOL_SEARCH_NAME), json_incref(arguments));
}

/* ---- The client's items ---------------------------------------------------------------------- */

static void add_message(reader *r, const char *role, json_t *content)
{
    end_turn(r);
    api_append(r->messages, json_pack("{ss,so}", "role", role, "content", content), r->error);
}

static void read_message(reader *r, api_fields item)
{
    static const char *const ROLES[] = {"assistant", "user", "system", "developer", NULL};
    api_require(item, "role");
    int role = api_get_enum(item, "role", ROLES, 0);
    if (role)
        add_message(r, ROLES[role], translate_content(item, "content"));
    else
        read_answer(r, item);
}

static void add_result(reader *r, api_fields item, json_t *content)
{
    end_turn(r);
    api_append(r->messages,
               json_pack("{ss,ss,so}", "role", "tool", "tool_call_id",
                         api_require_string(item, "call_id"), "content", content),
               r->error);
}

static void read_call_output(reader *r, api_fields item)
{
    add_result(r, item, translate_content(item, "output"));
}

/* The tools that were found join the chat's, so the result need only name them. */
static void read_search_output(reader *r, api_fields item)
{
    json_t *names = json_array();
    responses_tools_load(r->tools, item, names);
    char *text = names ? mr_json_print(names, 0) : NULL;
    add_result(r, item, json_string(text));
    mr_free(text);
    json_decref(names);
}

static void read_additional_tools(reader *r, api_fields item)
{
    responses_tools_load(r->tools, item, NULL);
}

static void refuse_reference(reader *r, api_fields item)
{
    (void)r;
    api_refuse(item, NULL, "is an item_reference, but this server stores nothing; send the item");
}

static const struct {
    const char *type;
    void (*read)(reader *r, api_fields item);
} ITEMS[] = {
    {"message", read_message},
    {"reasoning", read_reasoning},
    {"function_call", read_function_call},
    {"function_call_output", read_call_output},
    {"custom_tool_call", read_custom_call},
    {"custom_tool_call_output", read_call_output},
    {"tool_search_call", read_search_call},
    {"tool_search_output", read_search_output},
    {"additional_tools", read_additional_tools},
    {"item_reference", refuse_reference},
};

static void read_item(reader *r, api_fields item)
{
    const char *type = api_get_string(item, "type");
    if (!type) type = api_get(item, "id") && !api_get(item, "role") ? "item_reference" : "message";
    for (size_t i = 0; i < MR_COUNT(ITEMS); i++) {
        if (strcmp(type, ITEMS[i].type) != 0) continue;
        ITEMS[i].read(r, item);
        return;
    }
    api_refuse(item, "type", "\"%.60s\" is not supported", type);
}

void responses_input_translate(api_fields request, responses_tools *tools)
{
    reader r = {request.error, tools, .messages = json_array()};
    json_t *instructions = api_get_text(request, "instructions");
    json_t *input = api_get(request, "input");
    if (json_string_length(instructions)) add_message(&r, "system", json_incref(instructions));
    if (json_is_string(input))
        add_message(&r, "user", json_incref(input));
    else if (input && !json_is_array(input))
        api_refuse(request, "input", "must be a string or an array of items");
    for (size_t i = 0; i < json_array_size(input) && !r.error->status; i++)
        read_item(&r, api_get_item(request, "input", i));
    end_turn(&r);
    if (r.messages && !json_array_size(r.messages))
        api_refuse(request, "input", "must be a string or hold a message");
    api_set(request, "messages", r.messages);
    api_remove(request, "instructions");
    api_remove(request, "input");
}
