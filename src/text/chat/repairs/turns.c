/* Repairs to the roles and the order of turns. */
#include "text/chat/repairs/passes.h"

static unsigned role_at(const json_t *messages, size_t index)
{
    const json_t *message = json_array_get(messages, index);
    return message ? mr_message_role(message) : 0;
}

/* Its "index" tells it from others of its kind: Mistral's templates list the tools before every
 * message that equals the last user message. */
static void push_empty_turn(mr_repairer *r, json_t *out, unsigned role)
{
    bool user = role == MR_ROLE_USER, space = !user && r->repairs & MR_REPAIR_EMPTY_ANSWER;
    json_t *message = make_message(user ? "user" : "assistant", json_string(space ? " " : ""));
    put(r, message, "index", json_integer((json_int_t)json_array_size(out)));
    push(r, out, message);
}

/* Puts the texts of the messages from `start` up to `last` before the content of that one. */
static json_t *join(mr_repairer *r, json_t *messages, size_t start, size_t last)
{
    json_t *joined = json_array_get(messages, last);
    mr_buffer text = {0};
    for (size_t i = start; i < last; i++) {
        if (!mr_message_has_text(json_array_get(messages, i))) continue;
        if (text.length) mr_buffer_append_string(&text, "\n\n");
        mr_message_append_text(&text, json_array_get(messages, i));
    }
    if (start < last) prepend(r, joined, &text, "\n\n");
    return json_incref(joined);
}

static json_t *as_user(const json_t *message, const char *before, const char *after)
{
    mr_buffer text = {0};
    mr_buffer_append_string(&text, before);
    mr_message_append_text(&text, message);
    mr_buffer_append_string(&text, after);
    return make_message("user", mr_json_take_string(&text));
}

/* A stray result keeps tags around it, so that the model does not take it for the user's words. */
void mr_repair_roles(mr_repairer *r, json_t *out, json_t *messages)
{
    bool leading = true, after_call = false;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        unsigned role = mr_message_role(message);
        leading &= role == MR_ROLE_SYSTEM;
        if (role != MR_ROLE_TOOL) after_call = mr_message_n_calls(message);
        if (r->repairs & MR_REPAIR_LATE_SYSTEM && role == MR_ROLE_SYSTEM && !leading)
            push(r, out, as_user(message, "", ""));
        else if (r->repairs & MR_REPAIR_STRAY_RESULTS && role == MR_ROLE_TOOL && !after_call)
            push(r, out, as_user(message, "<tool_response>\n", "\n</tool_response>"));
        else
            push(r, out, json_incref(message));
    }
}

void mr_repair_opening(mr_repairer *r, json_t *out, json_t *messages)
{
    size_t n_system = 0, next = 0;
    while (role_at(messages, n_system) == MR_ROLE_SYSTEM) n_system++;
    bool has_user = role_at(messages, n_system) == MR_ROLE_USER;
    if (n_system && r->repairs & MR_REPAIR_FOLD_SYSTEM) {
        next = n_system + has_user;
        json_t *first = join(r, messages, 0, next - 1);
        if (!has_user) put(r, first, "role", json_string("user"));
        push(r, out, first);
        has_user = true;
    } else if (n_system && r->repairs & MR_REPAIR_MERGE_SYSTEM) {
        next = n_system;
        json_t *first = join(r, messages, 0, next - 1);
        put(r, first, "role", json_string("system"));
        push(r, out, first);
    }
    for (; next < n_system; next++) push(r, out, json_incref(json_array_get(messages, next)));
    if (!has_user && r->repairs & MR_REPAIR_USER_FIRST) push_empty_turn(r, out, MR_ROLE_USER);
    for (; next < json_array_size(messages); next++)
        push(r, out, json_incref(json_array_get(messages, next)));
}

/* Whether the message at `index` is plain text that the next one, of the same role, can take in. */
static bool joins_next(const json_t *messages, size_t index)
{
    const json_t *message = json_array_get(messages, index);
    return mr_message_role(message) & (MR_ROLE_USER | MR_ROLE_ASSISTANT) &&
           !mr_message_n_calls(message) &&
           json_equal(json_object_get(message, "role"),
                      json_object_get(json_array_get(messages, index + 1), "role"));
}

void mr_repair_runs(mr_repairer *r, json_t *out, json_t *messages)
{
    for (size_t start = 0, last = 0; start < json_array_size(messages); start = ++last) {
        while (joins_next(messages, last)) last++;
        push(r, out, join(r, messages, start, last));
    }
}

/* Calls and results do not count as turns, but calls must follow a user's turn. */
void mr_repair_alternation(mr_repairer *r, json_t *out, json_t *messages)
{
    unsigned latest = MR_ROLE_ASSISTANT;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        unsigned role = mr_message_role(message);
        if (role == latest) {
            latest = role == MR_ROLE_USER ? MR_ROLE_ASSISTANT : MR_ROLE_USER;
            push_empty_turn(r, out, latest);
        }
        if (role & (MR_ROLE_USER | MR_ROLE_ASSISTANT) && !mr_message_n_calls(message))
            latest = role;
        push(r, out, json_incref(message));
    }
}
