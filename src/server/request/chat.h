/* The one path from a conversation to its reply, for the APIs that are translations of chat
 * completions. Sharing it gives them the same prompt, and so the same cached prefixes.
 *
 * Such an adapter's parse() rewrites the request's object in place: it replaces its API's own
 * fields with those of chat completions ("messages", "tools", "tool_choice", "response_format",
 * "reasoning_effort", "stop", "max_tokens", ...), and leaves the rest. So sampling parameters and
 * vLLM's extensions are obeyed or refused alike in every API. It then calls api_check_supported(),
 * api_read_messages() and api_submit_chat(). */
#pragma once

#include "server/request/prompt.h"
#include "server/request/unsupported.h"

/* Reads the sampling parameters, "stream" and "max_tokens", and submits one choice.
 * Returns false on an error. */
bool api_submit_chat(api_generation *gen, api_fields fields, const api_prompt *prompt);

/* The whole parse() of a /render route: responds with the "token_ids" of the chat's prompt, by
 * which a router finds the replica that has its prefix. */
void api_render_chat(api_generation *gen, api_fields fields);

typedef struct api_field_name {
    const char *chat, *own; /* in chat completions, and in the adapter's API */
} api_field_name;

/* Makes an error that blames a field of chat completions blame the API's own field instead.
 * `names` ends with a zeroed row. */
void api_rename_error(http_error *error, const api_field_name *names);
