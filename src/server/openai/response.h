/* What the responses of chat completions and text completions share: the JSON object around
 * "choices", usage, and the chunks of a stream. */
#pragma once

#include "server/openai/logprobs.h"
#include "server/openai/openai.h"

/* The output of one choice that has not been written yet. A stream writes and empties these buffers
 * after each token, and any other response once at the end, so the two cannot differ. */
typedef struct openai_choice {
    mr_buffer text, token_ids;
    openai_logprobs logprobs;
    mr_buffer prompt_logprobs; /* the items after the first token's null */
    const char *finish_reason;

    /* Chat only: */
    mr_buffer reasoning;
    mr_buffer calls; /* items of "tool_calls"; if `call_open`, the last lacks its arguments */
    mr_buffer arguments;
    bool call_open, role_written;
} openai_choice;

/* What differs between the two endpoints' responses. */
typedef struct openai_format {
    const char *object, *chunk_object; /* the "object" of a whole response, and of a chunk */
    /* Writes the endpoint's own fields of a choice to the output, and empties their buffers. */
    void (*write_fields)(api_generation *gen, openai_choice *choice);
    bool one_prompt; /* so "prompt_logprobs" is a field of the response, not of each choice */
} openai_format;

/* The adapter's state, which api_generation.state points to. */
typedef struct openai_response {
    const openai_format *format;
    bool include_usage, continuous_usage, token_ids, include_reasoning; /* the request's options */
    bool prompt_logprobs, echo_logprobs;
    int32_t n_top, n_prompt_top; /* alternatives to show: in "logprobs", and in "prompt_logprobs" */
    mr_buffer envelope;          /* how the response, or each chunk, begins: up to "choices":[ */
    openai_choice *choices;
} openai_response;

/* Reads the fields that shape the response. `options` has what "logprobs" needs, and gains what
 * "prompt_logprobs" does. */
void openai_read_response_options(mr_request_options *options, api_generation *gen,
                                  api_fields fields);

/* The engine reports as many alternatives as either field needs. This keeps the first `n_top`. */
mr_event openai_keep_top(const mr_event *token, int32_t n_top);

/* Does api_reserve_choices(), and allocates as many of our own. */
void openai_reserve_choices(api_generation *gen, const openai_format *format, size_t count,
                            const char *param);

/* Handles the events that both endpoints treat alike, and ignores the rest. */
void openai_on_event(api_generation *gen, const api_event *event);

/* In a stream, writes the choice's buffers as a chunk, even if they are empty. */
void openai_write_chunk(api_generation *gen, size_t index);

void openai_release(api_generation *gen);
