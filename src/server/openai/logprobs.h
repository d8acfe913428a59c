/* The "logprobs" field of a choice, in the formats of chat completions and of text completions.
 * An add function formats one token; a flush function writes the field and empties the buffers. */
#pragma once

#include "base/buffer.h"
#include "millrace.h"

/* Items of JSON arrays that have not been written yet. A zeroed struct is empty. */
typedef struct openai_logprobs {
    mr_buffer values; /* "token_logprobs"; or a chat's "content", its only array */
    mr_buffer tokens, top, offsets;
    size_t offset; /* the next token's "text_offset", in characters */
} openai_logprobs;

void openai_add_chat_logprobs(openai_logprobs *logprobs, mr_model *model, const mr_event *event);
void openai_flush_chat_logprobs(mr_buffer *out, openai_logprobs *logprobs);

/* An item of vLLM's "prompt_logprobs": the token and the likeliest, by id and with their ranks. */
void openai_add_prompt_logprobs(mr_buffer *out, mr_model *model, const mr_event *event);

/* An event of kind MR_EVENT_NONE stands for a prompt's first token, whose logprob is null. */
void openai_add_text_logprobs(openai_logprobs *logprobs, mr_model *model, const mr_event *event);
void openai_flush_text_logprobs(mr_buffer *out, openai_logprobs *logprobs);
