/* Repairs to tool calls and their results. */
#include "base/numbers.h"
#include "text/chat/repairs/passes.h"

/* ---- Ids ------------------------------------------------------------------------------------- */

enum { ID_LENGTH = 9 };

typedef struct id_table {
    json_t *by_given; /* the new id for each id of the request */
    json_t *taken;    /* the new ids, as keys */
    uint64_t n_drawn; /* ids that could not be derived from the given one */
} id_table;

static bool is_short_id(mr_slice id)
{
    size_t n = 0;
    while (n < id.length && isalnum((unsigned char)id.data[n])) n++;
    return n == ID_LENGTH && n == id.length;
}

static void spell_id(char *id, uint64_t hash)
{
    static const char DIGITS[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    enum { BASE = sizeof DIGITS - 1 };
    for (int i = 0; i < ID_LENGTH; i++, hash /= BASE) id[i] = DIGITS[hash % BASE];
}

/* A new reference to the short id for `given`, or to a fresh one if that is empty or NULL. It
 * depends only on earlier messages, and so is the same in every turn. */
static json_t *short_id(mr_repairer *r, id_table *table, const json_t *given)
{
    mr_buffer text = {0};
    mr_json_append(&text, given);
    r->failed |= text.failed;
    mr_slice key = mr_slice_buffer(&text);
    json_t *id = json_incref(json_object_getn(table->by_given, key.data, key.length));
    if (!id) {
        char letters[ID_LENGTH + 1] = {0};
        if (is_short_id(key))
            memcpy(letters, key.data, ID_LENGTH);
        else
            spell_id(letters, mr_hash(0, key.data, key.length));
        while (json_object_get(table->taken, letters)) spell_id(letters, mr_mix(++table->n_drawn));
        id = json_string(letters);
        put(r, table->taken, letters, json_true());
        if (key.length)
            r->failed |= json_object_setn(table->by_given, key.data, key.length, id) != 0;
    }
    mr_buffer_release(&text);
    return id;
}

/* A result without an id gets that of the call at its place in the round. */
void mr_repair_ids(mr_repairer *r, json_t *out, json_t *messages)
{
    id_table table = {.by_given = json_object(), .taken = json_object()};
    json_t *round = json_array();
    size_t n_results = 0;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (mr_message_role(message) == MR_ROLE_TOOL) {
            const json_t *given = mr_json_field(message, "tool_call_id");
            json_t *by_place = json_array_get(round, n_results++);
            bool has_id = json_is_number(given) || mr_json_is_set(given);
            put(r, message, "tool_call_id",
                has_id || !by_place ? short_id(r, &table, given) : json_incref(by_place));
        } else if (n_results || !mr_message_n_calls(message)) {
            json_array_clear(round);
            n_results = 0;
        }
        for (size_t j = 0; j < mr_message_n_calls(message); j++) {
            json_t *call = json_array_get(json_object_get(message, "tool_calls"), j);
            json_t *id = short_id(r, &table, mr_json_field(call, "id"));
            push(r, round, json_incref(id));
            put(r, call, "id", id);
        }
        push(r, out, json_incref(message));
    }
    json_decref(table.by_given);
    json_decref(table.taken);
    json_decref(round);
}

/* ---- Rounds of calls and results ------------------------------------------------------------- */

/* The first call keeps the message's content and reasoning. */
void mr_repair_single_calls(mr_repairer *r, json_t *out, json_t *messages)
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
static size_t pair_round(mr_repairer *r, json_t *out, json_t *messages, size_t at)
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

void mr_repair_pairs(mr_repairer *r, json_t *out, json_t *messages)
{
    for (size_t at = 0; at < json_array_size(messages);)
        if (mr_message_n_calls(json_array_get(messages, at)))
            at = pair_round(r, out, messages, at);
        else
            push(r, out, json_incref(json_array_get(messages, at++)));
}

void mr_repair_split_content(mr_repairer *r, json_t *out, json_t *messages)
{
    size_t current = mr_messages_current_turn(messages);
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (r->repairs & (i >= current ? MR_REPAIR_SPLIT_CURRENT : MR_REPAIR_SPLIT_EARLIER) &&
            mr_message_n_calls(message) && mr_message_has_text(message)) {
            push(r, out,
                 make_message("assistant", json_incref(json_object_get(message, "content"))));
            put(r, message, "content", json_string(""));
        }
        push(r, out, json_incref(message));
    }
}

/* ---- Calls as text --------------------------------------------------------------------------- */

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

static void push_trusted(mr_repairer *r, json_t *pieces, const char *text)
{
    size_t i = 0;
    while (!mr_slice_is(mr_json_slice(json_array_get(r->trusted, i)), text)) i++;
    push(r, pieces, json_incref(json_array_get(r->trusted, i)));
}

/* As in a Python call: key="text", flag=True. */
static void append_keywords(mr_buffer *text, json_t *arguments)
{
    for (void *at = json_object_iter(arguments); at; at = json_object_iter_next(arguments, at)) {
        const json_t *value = json_object_iter_value(at);
        mr_buffer_printf(text, "%s%s=", text->length ? ", " : "", json_object_iter_key(at));
        if (json_is_boolean(value) || json_is_null(value))
            mr_buffer_append_string(text, json_is_null(value)   ? "None"
                                          : json_is_true(value) ? "True"
                                                                : "False");
        else if (json_is_string(value))
            mr_json_append_string(text, json_string_value(value), json_string_length(value));
        else
            mr_json_append(text, value);
    }
}

/* Writes the tool calls into the content, in the model's own syntax. The content becomes an array
 * for mr_jinja_render() to concatenate, so that the markers stay trusted and can be encoded as
 * control tokens while the names and arguments cannot. */
static void write_calls(mr_repairer *r, json_t *message)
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
        json_t *arguments = json_object_get(function, "arguments");
        if (r->syntax->style == MR_CALL_PYTHON && json_is_object(arguments))
            append_keywords(&text, arguments);
        else
            mr_json_append(&text, arguments);
        push(r, pieces, mr_json_take_string(&text));
        push_trusted(r, pieces, form->after_arguments);
    }
    push_trusted(r, pieces, form->after_calls);
    put(r, message, "content", pieces);
    json_object_del(message, "tool_calls");
}

void mr_repair_calls_as_text(mr_repairer *r, json_t *out, json_t *messages)
{
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (mr_message_n_calls(message)) write_calls(r, message);
        push(r, out, json_incref(message));
    }
}
