/* Writes the generation's events as a message of Anthropic's API, whole or as a stream. */
#pragma once

#include "server/generation.h"

typedef enum anthropic_block {
    ANTHROPIC_NO_BLOCK,
    ANTHROPIC_TEXT,
    ANTHROPIC_THINKING,
    ANTHROPIC_TOOL_USE,
} anthropic_block;

/* The adapter's state, which api_generation.state points to. */
typedef struct anthropic_response {
    /* Set by parse(): */
    bool omit_thinking;
    json_t *stop_sequences; /* an array, or NULL */

    anthropic_block block; /* the content block that is being written */
    int32_t index;         /* of that block */
    mr_buffer text;        /* as much of its text, reasoning or arguments as its end will need */
    mr_buffer name;        /* of its tool */
    bool has_cut_call;     /* the reply ended inside a call's arguments */
} anthropic_response;

void anthropic_on_event(api_generation *gen, const api_event *event);
void anthropic_release(api_generation *gen);

/* {"type": "error", "error": {"type", "message"}} */
void anthropic_write_error(mr_buffer *out, const http_error *error);
