/* Turns a request's "prompt" or "messages" into token ids.
 *
 * Each reader fills a zeroed api_prompt, which must be released even on failure, and returns
 * whether parsing should continue. A text of more than `max_tokens` is refused before all of it has
 * been tokenised. Both obey "truncate_prompt_tokens". */
#pragma once

#include "server/generation.h"

/* `value` is the "prompt", or one item of a batch of prompts: a string or an array of token ids. */
bool api_read_prompt(api_prompt *out, api_generation *gen, api_fields fields, const json_t *value,
                     size_t max_tokens);

/* Applies the chat template. Removes the conversation from `fields`, to save memory. */
bool api_read_messages(api_prompt *out, api_generation *gen, api_fields fields, size_t max_tokens);

/* Refuses a prompt that does not fit the context, with a token of any reply. Returns whether there
 * is no error. */
bool api_check_fits(api_generation *gen, const api_prompt *prompt,
                    const mr_request_options *options);

/* Appends the ids as a JSON array. */
void api_write_prompt_ids(mr_buffer *out, const api_prompt *prompt);

void api_prompt_release(api_prompt *prompt);
