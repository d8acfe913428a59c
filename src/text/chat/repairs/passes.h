/* The passes of mr_messages_repair(), and what they share. */
#pragma once

#include "text/chat/messages.h"
#include "text/chat/repairs.h"

typedef struct mr_repairer {
    unsigned repairs;
    const mr_call_syntax *syntax;
    const json_t *trusted;
    bool failed; /* out of memory; jansson's functions accept the NULLs that result */
} mr_repairer;

/* A pass fills the array `out` from `messages`. The first copies each message and its calls, so the
 * others may change them. */
typedef void mr_repair_pass(mr_repairer *r, json_t *out, json_t *messages);

/* fields.c */
mr_repair_pass mr_repair_fields;
/* turns.c */
mr_repair_pass mr_repair_roles, mr_repair_opening, mr_repair_runs, mr_repair_alternation;
/* calls.c */
mr_repair_pass mr_repair_ids, mr_repair_single_calls, mr_repair_pairs, mr_repair_split_content,
    mr_repair_calls_as_text;

/* These three steal the reference to their last argument. */
static inline void put(mr_repairer *r, json_t *object, const char *key, json_t *value)
{
    r->failed |= json_object_set_new(object, key, value) != 0;
}

static inline void push(mr_repairer *r, json_t *array, json_t *value)
{
    r->failed |= json_array_append_new(array, value) != 0;
}

static inline json_t *make_message(const char *role, json_t *content)
{
    return json_pack("{s:s, s:o}", "role", role, "content", content);
}

/* Puts `text`, which it releases, and then `gap` before the content. */
static inline void prepend(mr_repairer *r, json_t *message, mr_buffer *text, const char *gap)
{
    if (text->length && mr_message_has_text(message)) mr_buffer_append_string(text, gap);
    mr_message_append_text(text, message);
    put(r, message, "content", mr_json_take_string(text));
}
