/* Refuses request fields, of OpenAI's API or of other servers, that would change the reply and that
 * we do not implement. Each is a 400 that names it, unless its value makes it a no-op. */
#pragma once

#include "server/generation.h"

/* The first step of every parse(): refuses a "model" that is not served, and the fields that no
 * endpoint supports, and resolves aliases. Returns whether parsing should continue. */
bool api_check_supported(api_generation *gen, api_fields fields);

/* Fields that only /v1/chat/completions supports, and those that only /v1/completions does. */
void api_refuse_chat_fields(api_fields fields);
void api_refuse_completion_fields(api_fields fields);

/* Fields of chat completions that the APIs which are translated to it cannot obey. */
void api_refuse_untranslated_fields(api_fields fields);

/* Fields that have an effect only when a repetition, presence or frequency penalty is in use. */
void api_refuse_penalty_fields(api_fields fields);
