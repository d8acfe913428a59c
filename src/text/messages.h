/* Messages in OpenAI's form, checked and changed into the form that a chat template expects. */
#pragma once

#include "base/json.h"

/* Roles, as bits. */
enum { MR_ROLE_SYSTEM = 1, MR_ROLE_USER = 2, MR_ROLE_ASSISTANT = 4, MR_ROLE_TOOL = 8 };

typedef struct mr_message_style {
    bool knows_developer; /* else that role becomes "system" */
    unsigned takes_parts; /* the roles whose content may stay a list of text parts */
    bool without_nulls;   /* null or missing content becomes "", and other null fields go */
    bool text_arguments;  /* a tool call's arguments are JSON text, rather than an object */
} mr_message_style;

/* Gives a new array, which shares what it can with `messages`. */
mr_status mr_messages_adapt(json_t **out, const json_t *messages, const mr_message_style *style,
                            mr_error *err);
