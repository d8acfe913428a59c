#include "text/chat/repairs.h"

#include "text/chat/messages.h"

typedef struct repairer {
    unsigned repairs;
    const mr_call_syntax *syntax;
    const json_t *trusted;
    bool failed; /* out of memory; jansson's functions accept the NULLs that result */
} repairer;

/* These two steal the reference to `value`. */
static void put(repairer *r, json_t *object, const char *key, json_t *value)
{
    r->failed |= json_object_set_new(object, key, value) != 0;
}

static void push(repairer *r, json_t *array, json_t *value)
{
    r->failed |= json_array_append_new(array, value) != 0;
}

static json_t *make_message(const char *role, json_t *content)
{
    return json_pack("{s:s, s:o}", "role", role, "content", content);
}

/* Puts `text`, which it releases, and then `gap` before the content. */
static void prepend(repairer *r, json_t *message, mr_buffer *text, const char *gap)
{
    if (mr_message_has_text(message)) mr_buffer_append_string(text, gap);
    mr_message_append_text(text, message);
    put(r, message, "content", mr_json_take_string(text));
}

/* ---- Within one message ---------------------------------------------------------------------- */

static void drop_nulls(repairer *r, json_t *message)
{
    for (void *at = json_object_iter(message), *next; at; at = next) {
        next = json_object_iter_next(message, at);
        if (json_is_null(json_object_iter_value(at)))
            json_object_del(message, json_object_iter_key(at));
    }
    if (!mr_message_n_calls(message)) json_object_del(message, "tool_calls");
    if (!json_object_get(message, "content")) put(r, message, "content", json_string(""));
}

static void repair_arguments(repairer *r, json_t *message)
{
    json_t *calls = json_deep_copy(json_object_get(message, "tool_calls"));
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *function = (json_t *)mr_tool_function(json_array_get(calls, i));
        json_t *arguments = json_object_get(function, "arguments");
        if (!arguments)
            put(r, function, "arguments", json_object());
        else if (json_is_string(arguments) && r->repairs & MR_REPAIR_WRAP_ARGUMENTS)
            put(r, function, "arguments", json_pack("{s:O}", "arguments", arguments));
    }
    put(r, message, "tool_calls", calls);
}

static void move_reasoning(repairer *r, json_t *message, bool current)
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

bool mr_repairs_add_trusted(json_t *trusted, const mr_call_syntax *syntax)
{
    const mr_forced_text *form = &syntax->forced;
    const char *const pieces[] = {"",
                                  "\n",
                                  form->before_calls,
                                  form->between_calls,
                                  form->before_name,
                                  form->after_name,
                                  form->after_arguments,
                                  form->after_calls};
    for (size_t i = 0; i < MR_COUNT(pieces); i++)
        if (pieces[i] && json_array_append_new(trusted, json_string(pieces[i]))) return false;
    return true;
}

static void push_trusted(repairer *r, json_t *pieces, const char *text)
{
    size_t i = 0;
    while (!mr_slice_is(mr_json_slice(json_array_get(r->trusted, i)), text)) i++;
    push(r, pieces, json_incref(json_array_get(r->trusted, i)));
}

/* Writes the tool calls into the content, in the model's own syntax. The content becomes an array
 * for mr_jinja_render() to concatenate, so that the markers stay trusted and can be encoded as
 * control tokens while the names and arguments cannot. */
static void write_calls(repairer *r, json_t *message)
{
    const mr_forced_text *form = &r->syntax->forced;
    const json_t *calls = json_object_get(message, "tool_calls");
    json_t *pieces = json_array();
    mr_buffer text = {0};
    mr_message_append_text(&text, message);
    if (text.length) mr_buffer_append_byte(&text, '\n');
    push_trusted(r, pieces, "");
    push(r, pieces, mr_json_take_string(&text));
    push_trusted(r, pieces, form->before_calls);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *function = mr_tool_function(json_array_get(calls, i));
        if (i) push_trusted(r, pieces, form->between_calls ? form->between_calls : "\n");
        push_trusted(r, pieces, form->before_name);
        push(r, pieces, json_incref(json_object_get(function, "name")));
        push_trusted(r, pieces, form->after_name);
        mr_json_append(&text, json_object_get(function, "arguments"));
        push(r, pieces, mr_json_take_string(&text));
        push_trusted(r, pieces, form->after_arguments);
    }
    push_trusted(r, pieces, form->after_calls);
    put(r, message, "content", pieces);
    json_object_del(message, "tool_calls");
}

static void repair_message(repairer *r, json_t *message, unsigned named_roles, bool current)
{
    unsigned role = mr_message_role(message), repairs = r->repairs;
    mr_slice name = mr_json_slice(json_object_get(message, "name"));
    mr_buffer text = {0};
    if (repairs & MR_REPAIR_NULLS) drop_nulls(r, message);
    if (repairs & MR_REPAIR_NAMES && role & named_roles && name.length) {
        mr_slice_append(&text, name);
        prepend(r, message, &text, ": ");
    }
    if (repairs & MR_REPAIR_RESULT_AS_TEXT && role == MR_ROLE_TOOL) {
        mr_message_append_text(&text, message);
        put(r, message, "content", mr_json_take_string(&text));
    }
    if (mr_message_n_calls(message)) {
        if (repairs & MR_REPAIR_NULLS) repair_arguments(r, message);
        if (repairs & (MR_REPAIR_THINK_TAGS | MR_REPAIR_PLAIN_THINKING))
            move_reasoning(r, message, current);
        if (repairs & MR_REPAIR_CALLS_AS_TEXT) write_calls(r, message);
    } else if (repairs & MR_REPAIR_EMPTY_ANSWER && role == MR_ROLE_ASSISTANT &&
               !mr_message_has_text(message)) {
        put(r, message, "content", json_string(" "));
    }
}

/* ---- Passes, each of which fills `out` from `messages` --------------------------------------- */

static void repair_each(repairer *r, json_t *out, json_t *messages)
{
    unsigned named_roles = mr_messages_named_roles(messages);
    size_t current = mr_messages_current_turn(messages);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = mr_json_copy_object(json_array_get(messages, i));
        repair_message(r, message, named_roles, i >= current);
        push(r, out, message);
    }
}

static void join_system(repairer *r, json_t *out, json_t *messages)
{
    size_t next = 0;
    mr_buffer text = {0};
    for (; mr_message_role(json_array_get(messages, next)) == MR_ROLE_SYSTEM; next++) {
        if (text.length) mr_buffer_append_string(&text, "\n\n");
        mr_message_append_text(&text, json_array_get(messages, next));
    }
    json_t *first = json_array_get(messages, next);
    if (next && r->repairs & MR_REPAIR_FOLD_SYSTEM && first &&
        mr_message_role(first) == MR_ROLE_USER)
        prepend(r, first, &text, text.length ? "\n\n" : "");
    else if (next)
        push(r, out, make_message("system", mr_json_take_string(&text)));
    for (; next < json_array_size(messages); next++)
        push(r, out, json_incref(json_array_get(messages, next)));
}

/* The first call keeps the message's content and reasoning. */
static void split_calls(repairer *r, json_t *out, json_t *messages)
{
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        json_t *calls = json_incref(json_object_get(message, "tool_calls"));
        push(r, out, json_incref(message));
        for (size_t j = 0; j < json_array_size(calls); j++) {
            json_t *single = j ? make_message("assistant", json_string("")) : message;
            put(r, single, "tool_calls", json_pack("[O]", json_array_get(calls, j)));
            if (j) push(r, out, single);
        }
        json_decref(calls);
    }
}

/* Reorders one round, so that each tool result follows the message that made its call. A round is
 * the run of messages with calls at `at`, and the results after it. Returns the index after the
 * round. Results are matched by id, or by position if the ids are missing or not unique. */
static size_t pair_round(repairer *r, json_t *out, json_t *messages, size_t at)
{
    /* A group is an array of one message and its results. */
    json_t *groups = json_array(), *by_place = json_array(), *by_id = json_object();
    for (; mr_message_n_calls(json_array_get(messages, at)); at++) {
        json_t *message = json_array_get(messages, at), *group = json_pack("[O]", message);
        for (size_t i = 0; i < mr_message_n_calls(message); i++) {
            const json_t *call = json_array_get(json_object_get(message, "tool_calls"), i);
            put(r, by_id, mr_json_slice(json_object_get(call, "id")).data, json_incref(group));
            push(r, by_place, json_incref(group));
        }
        push(r, groups, group);
    }
    size_t n_calls = json_array_size(by_place);
    for (size_t i = 0; mr_message_role(json_array_get(messages, at)) == MR_ROLE_TOOL; i++, at++) {
        json_t *result = json_array_get(messages, at);
        const char *id = json_string_value(json_object_get(result, "tool_call_id"));
        json_t *group =
            id && json_object_size(by_id) == n_calls ? json_object_get(by_id, id) : NULL;
        push(r, group ? group : json_array_get(by_place, i < n_calls ? i : n_calls - 1),
             json_incref(result));
    }
    for (size_t i = 0; i < json_array_size(groups); i++)
        r->failed |= json_array_extend(out, json_array_get(groups, i)) != 0;
    json_decref(groups);
    json_decref(by_place);
    json_decref(by_id);
    return at;
}

static void pair_results(repairer *r, json_t *out, json_t *messages)
{
    for (size_t at = 0; at < json_array_size(messages);)
        if (mr_message_n_calls(json_array_get(messages, at)))
            at = pair_round(r, out, messages, at);
        else
            push(r, out, json_incref(json_array_get(messages, at++)));
}

static void split_content(repairer *r, json_t *out, json_t *messages)
{
    size_t current = mr_messages_current_turn(messages);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (r->repairs & (i >= current ? MR_REPAIR_SPLIT_CURRENT : MR_REPAIR_SPLIT_EARLIER) &&
            mr_message_n_calls(message) && mr_message_has_text(message)) {
            push(r, out,
                 make_message("assistant", json_incref(json_object_get(message, "content"))));
            put(r, message, "content", json_string(""));
            if (r->repairs & MR_REPAIR_ALTERNATE)
                push(r, out, make_message("user", json_string("")));
        }
        push(r, out, json_incref(message));
    }
}

json_t *mr_messages_repair(json_t *messages, unsigned repairs, const mr_call_syntax *syntax,
                           const json_t *trusted)
{
    /* The first pass copies the messages, so the others may change them. */
    static const struct {
        unsigned repairs;
        void (*run)(repairer *r, json_t *out, json_t *messages);
    } PASSES[] = {
        {~0u, repair_each},
        {MR_REPAIR_MERGE_SYSTEM | MR_REPAIR_FOLD_SYSTEM, join_system},
        {MR_REPAIR_SINGLE_CALLS, split_calls},
        {MR_REPAIR_PAIR_RESULTS, pair_results},
        {MR_REPAIR_SPLIT_CURRENT | MR_REPAIR_SPLIT_EARLIER, split_content},
    };
    repairer r = {.repairs = repairs, .syntax = syntax, .trusted = trusted};
    json_incref(messages);
    for (size_t i = 0; i < MR_COUNT(PASSES) && !r.failed; i++) {
        if (!(repairs & PASSES[i].repairs)) continue;
        json_t *out = json_array();
        PASSES[i].run(&r, out, messages);
        json_decref(messages);
        messages = out;
    }
    if (!r.failed) return messages;
    json_decref(messages);
    return NULL;
}
