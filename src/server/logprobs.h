/* Log probabilities, in chat's form and in the older one of plain completions. */
#pragma once

#include "base/buffer.h"
#include "millrace.h"

/* The items of JSON arrays that have not been written yet. A zeroed one is empty. */
typedef struct api_logprobs {
    mr_buffer values; /* chat needs only this one */
    mr_buffer tokens, alternatives, offsets;
    size_t offset; /* characters of the choice's text before the next token */
} api_logprobs;

void api_logprobs_release(api_logprobs *logprobs);

void api_logprobs_add_chat(api_logprobs *logprobs, mr_model *model, const mr_event *event);
void api_logprobs_flush_chat(mr_buffer *out, api_logprobs *logprobs);

/* A token of kind MR_EVENT_NONE is the first of a prompt, and so has no probability. */
void api_logprobs_add_plain(api_logprobs *logprobs, mr_model *model, const mr_event *event);
void api_logprobs_flush_plain(mr_buffer *out, api_logprobs *logprobs);
