#include "server/anthropic/conversation.h"

#include <string.h>
#include <strings.h>

#include "server/anthropic/signature.h"

/* Where a block may stand: in a message of one of the three roles, or in a tool's result. */
typedef enum place { USER, ASSISTANT, SYSTEM, RESULT } place;

static const char *const ROLES[] = {"user", "assistant", "system", NULL};

typedef enum block_kind {
    TEXT,
    THINKING,
    REDACTED_THINKING,
    TOOL_USE,
    TOOL_RESULT,
    TOOL_REFERENCE,
    TOOL_ADDITION,
    TOOL_REMOVAL,
    N_BLOCK_KINDS,
} block_kind;

static const struct {
    const char *type;
    place place; /* text may stand anywhere */
} BLOCKS[N_BLOCK_KINDS] = {
    [TEXT] = {.type = "text"},
    [THINKING] = {"thinking", ASSISTANT},
    [REDACTED_THINKING] = {"redacted_thinking", ASSISTANT},
    [TOOL_USE] = {"tool_use", ASSISTANT},
    [TOOL_RESULT] = {"tool_result", USER},
    [TOOL_REFERENCE] = {"tool_reference", RESULT},
    [TOOL_ADDITION] = {"tool_addition", SYSTEM},
    [TOOL_REMOVAL] = {"tool_removal", SYSTEM},
};

typedef struct translator {
    http_error *error;
    anthropic_tools *tools;
    json_t *messages; /* of chat completions, so far */

    /* The message that is being gathered: */
    json_t *texts; /* an array of strings */

    /* More of it, if it is the assistant's. A reply is split into blocks wherever its text or
     * reasoning is interrupted, and chat completions gives each whole. So such pieces are joined
     * with nothing between them, and only blocks that are neighbours stay apart. */
    mr_buffer answer; /* the last text, which is not in `texts` yet */
    mr_buffer reasoning;
    json_t *calls;   /* the items of "tool_calls" */
    block_kind last; /* N_BLOCK_KINDS before the first */

    /* From each id of the latest calls, in their order, to an array of the "tool" messages that
     * answer it. Claude Code lists results in the order in which its tools finished, but most
     * templates show no ids, and leave the model to pair results with calls by position. */
    json_t *results;
} translator;

static void read_content(translator *t, json_t *texts, api_fields owner, const char *name,
                         place in);

static bool starts_with(const json_t *text, const char *prefix)
{
    return text && !strncmp(json_string_value(text), prefix, strlen(prefix));
}

static void append_string(mr_buffer *out, const json_t *text)
{
    mr_buffer_append(out, json_string_value(text), json_string_length(text));
}

/* Releases `text`. NULL is out of memory. */
static json_t *take_string(mr_buffer *text)
{
    json_t *string = text->failed ? NULL : json_stringn(text->data, text->length);
    mr_buffer_release(text);
    return string;
}

/* Empties `texts` into a message's "content". To this API a string is short for one text block, so
 * both become a string, which every template renders alike. */
static json_t *take_content(translator *t, json_t *texts)
{
    size_t count = json_array_size(texts);
    json_t *content = !count       ? json_string("")
                      : count == 1 ? json_incref(json_array_get(texts, 0))
                                   : json_array();
    for (size_t i = 0; count > 1 && i < count && !t->error->status; i++)
        api_append(content, json_pack("{ss sO}", "type", "text", "text", json_array_get(texts, i)),
                   t->error);
    json_array_clear(texts);
    return content;
}

/* The array in `results` for a call's id, which is added if it is new. NULL is out of memory. */
static json_t *results_of(translator *t, const char *id)
{
    if (!json_object_get(t->results, id)) json_object_set_new(t->results, id, json_array());
    json_t *results = json_object_get(t->results, id);
    if (!results) http_fail_memory(t->error);
    return results;
}

/* ---- Blocks ---------------------------------------------------------------------------------- */

static void end_answer(translator *t)
{
    if (t->answer.length || t->answer.failed)
        api_append(t->texts, take_string(&t->answer), t->error);
}

static void add_answer(translator *t, const json_t *text)
{
    if (!json_string_length(text)) return;
    if (t->last == TEXT) end_answer(t);
    append_string(&t->answer, text);
    t->last = TEXT;
}

/* Claude Code begins its system prompt with a line that differs between conversations. It means
 * nothing to a model, and would keep conversations from sharing a cached prefix. */
static void add_after_billing_header(translator *t, const json_t *text)
{
    const char *start = json_string_value(text), *end = start + json_string_length(text);
    const char *rest = start + strcspn(start, "\n");
    rest += strspn(rest, "\n");
    if (rest < end) api_append(t->texts, json_stringn(rest, end - rest), t->error);
}

static void add_text(translator *t, json_t *texts, json_t *text, place in)
{
    if (in == ASSISTANT)
        add_answer(t, text);
    else if (in == SYSTEM && starts_with(text, "x-anthropic-billing-header:"))
        add_after_billing_header(t, text);
    else
        api_append(texts, json_incref(text), t->error);
}

static void read_thinking(translator *t, api_fields block)
{
    const json_t *text = api_require_text(block, "thinking");
    const json_t *signature = api_get_text(block, "signature");
    bool was_omitted = !json_string_length(text) && starts_with(signature, ANTHROPIC_SIGNATURE);
    size_t start = was_omitted ? strlen(ANTHROPIC_SIGNATURE) : 0;
    if (was_omitted) text = signature;
    if (json_string_length(text) <= start) return;
    if (t->last == THINKING) mr_buffer_append_byte(&t->reasoning, '\n');
    t->last = THINKING;
    mr_buffer_append(&t->reasoning, json_string_value(text) + start,
                     json_string_length(text) - start);
}

static void read_tool_use(translator *t, api_fields block)
{
    const char *id = api_require_string(block, "id"), *name = api_require_string(block, "name");
    if (!*name) api_refuse(block, "name", "must not be empty");
    api_require(block, "input");
    json_t *input = api_get_object(block, "input").object;
    if (t->error->status) return;
    api_append(t->calls,
               json_pack("{ss ss s{ss sO}}", "id", id, "type", "function", "function", "name", name,
                         "arguments", input),
               t->error);
    results_of(t, id);
    t->last = TOOL_USE;
}

/* Templates have no field for a failure, so the result's text has to tell of it. */
static void mark_as_error(translator *t, json_t *texts)
{
    const json_t *first = json_array_get(texts, 0);
    if (first && !strncasecmp(json_string_value(first), "error", strlen("error"))) return;
    mr_buffer text = {0};
    mr_buffer_append_string(&text, json_string_length(first) ? "Error: " : "Error");
    append_string(&text, first);
    json_t *marked = take_string(&text);
    if (first ? json_array_set_new(texts, 0, marked) : json_array_append_new(texts, marked))
        http_fail_memory(t->error);
}

static void read_tool_result(translator *t, api_fields block)
{
    const char *id = api_require_string(block, "tool_use_id");
    json_t *texts = json_array();
    read_content(t, texts, block, "content", RESULT);
    if (api_get_bool(block, "is_error", false)) mark_as_error(t, texts);
    api_append(results_of(t, id),
               json_pack("{ss ss so}", "role", "tool", "tool_call_id", id, "content",
                         take_content(t, texts)),
               t->error);
    json_decref(texts);
}

/* N_BLOCK_KINDS after an error. */
static block_kind read_kind(api_fields block, place in)
{
    static const char *const PLACES[] = {"a user message", "an assistant message",
                                         "a system message", "a tool_result"};
    const char *type = api_require_string(block, "type");
    block_kind kind = TEXT;
    while (kind < N_BLOCK_KINDS && strcmp(type, BLOCKS[kind].type) != 0) kind++;
    if (kind == N_BLOCK_KINDS)
        api_refuse(block, "type",
                   "is \"%.60s\", which is not supported: only text, thinking and tool blocks are",
                   type);
    else if (kind != TEXT && BLOCKS[kind].place != in)
        api_refuse(block, "type", "is \"%s\", which belongs in %s", type,
                   PLACES[BLOCKS[kind].place]);
    return block.error->status ? N_BLOCK_KINDS : kind;
}

static void read_block(translator *t, json_t *texts, api_fields block, place in)
{
    switch (read_kind(block, in)) {
    case TEXT: add_text(t, texts, api_require_text(block, "text"), in); break;
    case THINKING: read_thinking(t, block); break;
    case TOOL_USE: read_tool_use(t, block); break;
    case TOOL_RESULT: read_tool_result(t, block); break;
    case TOOL_REFERENCE:
        anthropic_tools_load(t->tools, api_require_string(block, "tool_name"));
        add_text(t, texts, api_get_text(block, "tool_name"), in);
        break;
    case TOOL_ADDITION: anthropic_tools_add(t->tools, block); break;
    case TOOL_REMOVAL: anthropic_tools_remove(t->tools, block); break;
    case REDACTED_THINKING: /* another model's reasoning, which only Anthropic can decrypt */
    case N_BLOCK_KINDS: break;
    }
}

/* Reads a field that holds a string or blocks, and adds its text to `texts`. */
static void read_content(translator *t, json_t *texts, api_fields owner, const char *name, place in)
{
    json_t *content = api_get(owner, name);
    if (json_is_string(content) && json_string_length(content)) add_text(t, texts, content, in);
    if (content && !json_is_string(content) && !json_is_array(content))
        api_refuse(owner, name, "must be a string or an array of blocks");
    for (size_t i = 0; i < json_array_size(content) && !t->error->status; i++)
        read_block(t, texts, api_get_item(owner, name, i), in);
}

/* ---- Messages -------------------------------------------------------------------------------- */

static void write_results(translator *t)
{
    const char *id;
    json_t *results;
    void *next;
    json_object_foreach_safe(t->results, next, id, results)
    {
        if (json_array_extend(t->messages, results)) http_fail_memory(t->error);
        json_object_del(t->results, id); /* json_object_clear() would visit every bucket */
    }
}

static void write_text(translator *t, place role)
{
    write_results(t);
    api_append(t->messages,
               json_pack("{ss so}", "role", ROLES[role], "content", take_content(t, t->texts)),
               t->error);
}

static void write_assistant(translator *t)
{
    end_answer(t);
    t->last = N_BLOCK_KINDS;
    bool only_calls = json_array_size(t->calls) && !json_array_size(t->texts);
    json_t *message = json_pack("{ss so}", "role", "assistant", "content",
                                only_calls ? json_null() : take_content(t, t->texts));
    if (!api_append(t->messages, message, t->error)) return;
    api_fields fields = {message, .error = t->error};
    if (t->reasoning.length || t->reasoning.failed)
        api_set(fields, "reasoning_content", take_string(&t->reasoning));
    if (!json_array_size(t->calls)) return;
    api_set(fields, "tool_calls", t->calls);
    t->calls = json_array();
}

static bool has_role(const json_t *message, place role)
{
    const char *name = json_string_value(json_object_get(message, "role"));
    return name && !strcmp(name, ROLES[role]);
}

/* `is_past` says that a user message comes later. */
static void read_system(translator *t, api_fields request, api_fields message, bool is_past)
{
    enum { NEVER, NEXT_USER_MESSAGE };
    static const char *const CLEAR_AT[] = {"never", "next_user_message", NULL};
    read_content(t, t->texts, message, "content", SYSTEM);
    if (api_get_enum(message, "clear_at", CLEAR_AT, NEVER) == NEXT_USER_MESSAGE && is_past)
        json_array_clear(t->texts);
    if (json_array_size(t->texts)) write_text(t, SYSTEM);

    json_t *effort = api_get_text(api_get_object(message, "output_config"), "effort");
    if (effort) api_set(request, "reasoning_effort", json_incref(effort));
}

static void read_user(translator *t, api_fields message)
{
    read_content(t, t->texts, message, "content", USER);
    bool only_results = json_array_size(api_get(message, "content")) && !json_array_size(t->texts);
    if (!only_results) write_text(t, USER);
}

/* A final assistant turn is the start of the reply, unless it is empty. It is left closed if it has
 * calls, which no template can continue. */
static void write_final_assistant(translator *t, api_fields request)
{
    bool has_calls = json_array_size(t->calls);
    if (t->last == N_BLOCK_KINDS) return;
    write_assistant(t);
    if (has_calls || api_get(request, "continue_final_message") ||
        api_get(request, "add_generation_prompt"))
        return;
    api_set(request, "continue_final_message", json_true());
    api_set(request, "add_generation_prompt", json_false());
}

static void read_messages(translator *t, api_fields request)
{
    api_require(request, "messages");
    const json_t *given = api_get_array(request, "messages");
    size_t count = json_array_size(given), users_end = count;
    if (!count) api_refuse(request, "messages", "must not be empty");
    while (users_end && !has_role(json_array_get(given, users_end - 1), USER)) users_end--;

    for (size_t i = 0; i < count && !t->error->status; i++) {
        api_fields message = api_get_item(request, "messages", i);
        api_require(message, "role");
        place role = api_get_enum(message, "role", ROLES, USER);
        if (role != SYSTEM || !api_get(message, "output_config")) api_require(message, "content");
        if (role == SYSTEM) {
            read_system(t, request, message, i < users_end);
        } else if (role == USER) {
            read_user(t, message);
        } else { /* neighbouring assistant messages are one turn */
            if (!i || !has_role(json_array_get(given, i - 1), ASSISTANT)) write_results(t);
            read_content(t, t->texts, message, "content", ASSISTANT);
            if (i + 1 == count)
                write_final_assistant(t, request);
            else if (!has_role(json_array_get(given, i + 1), ASSISTANT))
                write_assistant(t);
        }
    }
    write_results(t);
}

void anthropic_translate_conversation(api_fields request, anthropic_tools *tools)
{
    translator t = {.error = request.error,
                    .tools = tools,
                    .messages = json_array(),
                    .texts = json_array(),
                    .calls = json_array(),
                    .last = N_BLOCK_KINDS,
                    .results = json_object()};
    if (!t.messages || !t.texts || !t.calls || !t.results) http_fail_memory(t.error);
    read_content(&t, t.texts, request, "system", SYSTEM);
    if (json_array_size(t.texts)) write_text(&t, SYSTEM);
    read_messages(&t, request);
    api_remove(request, "system");
    api_set(request, "messages", t.messages);
    json_decref(t.texts);
    json_decref(t.calls);
    json_decref(t.results);
    mr_buffer_release(&t.answer);
    mr_buffer_release(&t.reasoning);
}
