/* From a request's fields to the tokens that the model is given. Each function returns whether
 * there is still no problem. */
#pragma once

#include "server/job.h"

/* A zeroed one is empty. */
typedef struct api_prompt {
    int32_t *ids;
    size_t n_ids;
    char *chat; /* the conversation, as the library takes it */
} api_prompt;

void api_prompt_release(api_prompt *prompt);

/* `value` is the "prompt", or an item of it: a string or an array of ids. */
bool api_prompt_from_text(api_prompt *out, api_job *job, api_fields fields, const json_t *value);

bool api_prompt_from_messages(api_prompt *out, api_job *job, api_fields fields);
