/* The server's default variables for the chat template. */
#pragma once

#include "base/json.h"

/* Adds `defaults`, which may be NULL, to the "chat_template_kwargs" of the conversation `chat`.
 * What the conversation itself asks for wins, under whichever name it asks for or against
 * reasoning. Returns false if memory ran out. */
bool api_add_template_kwargs(json_t *chat, json_t *defaults);
