/* Validates OpenAI-format messages, and adapts them to the format that a given template expects. */
#pragma once

#include "text/chat/values.h"

/* Roles, as bits. "developer" counts as a system message, and an unknown role as a user's. */
enum { MR_ROLE_SYSTEM = 1, MR_ROLE_USER = 2, MR_ROLE_ASSISTANT = 4, MR_ROLE_TOOL = 8 };

/* The fields in which clients and templates keep an assistant's reasoning. */
enum { MR_N_REASONING_KEYS = 3 };
extern const char *const MR_REASONING_KEYS[MR_N_REASONING_KEYS];

/* The message format that a template expects, as probes.c finds it. */
typedef struct mr_message_style {
    const char *source;      /* the template's source; searched for field and role names */
    unsigned takes_parts;    /* the roles whose content may stay a list of text parts */
    unsigned reasoning_keys; /* bit i: the template reads MR_REASONING_KEYS[i] */
    bool text_arguments;     /* a call's arguments are JSON text, rather than an object */
} mr_message_style;

/* Gives a new array with one adapted message for each of `messages`. Unchanged values are
 * shared. */
mr_status mr_messages_adapt(json_t **out, const json_t *messages, const mr_message_style *style,
                            mr_error *err);

/* Whether Jinja `source` has `word` in quotes or as an attribute. */
bool mr_source_names(const char *source, const char *word);

/* The functions below take messages that mr_messages_adapt() has produced. */

unsigned mr_message_role(const json_t *message);
size_t mr_message_n_calls(const json_t *message);
json_t *mr_message_reasoning(const json_t *message); /* a string that is not blank, or NULL */
bool mr_message_has_parts(const json_t *message);
bool mr_message_has_text(const json_t *message); /* other than whitespace */

/* Appends the content: parts with a newline between, and a tool's structured result as JSON. */
void mr_message_append_text(mr_buffer *out, const json_t *message);

/* The index at which the current turn's tool calls and results begin: just after the last
 * message that is neither. */
size_t mr_messages_current_turn(const json_t *messages);

/* The roles, other than "tool", whose messages carry more than one "name". Such names tell speakers
 * apart, so the prompt must show them. */
unsigned mr_messages_named_roles(const json_t *messages);
