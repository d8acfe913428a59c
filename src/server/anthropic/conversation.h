/* Translates the conversation of a Messages request into that of chat completions. */
#pragma once

#include "server/anthropic/tools.h"

/* Replaces the request's "system" and "messages" with the "messages" of chat completions. Blocks
 * that load, add or remove tools change `tools`. */
void anthropic_translate_conversation(api_fields request, anthropic_tools *tools);
