/* Translates the fields of a Messages request, other than its conversation and tools, into those of
 * chat completions. */
#pragma once

#include "server/fields.h"

/* Translates "stop_sequences", "thinking" and "output_config", and refuses the fields that need
 * Anthropic's own services. Returns whether the response should omit its thinking. */
bool anthropic_translate_options(api_fields request);

/* Applies "context_management" to the request's "messages", which have been translated. */
void anthropic_manage_context(api_fields request);
