/* OpenAI's Responses API, as a translation of chat completions: all that the rest of the server
 * needs of this folder. */
#pragma once

#include "server/generation.h"

extern const api_adapter RESPONSES_CREATE; /* POST /v1/responses */
extern const api_adapter RESPONSES_RENDER; /* POST /v1/responses/render */
