/* Rewrites a request of the Responses API as one of chat completions. */
#pragma once

#include "server/request/chat.h"
#include "server/responses/tools.h"

/* Fields that have another name or shape in chat completions. */
extern const api_field_name RESPONSES_FIELD_NAMES[];

/* Also fills the zeroed `tools`, which must be released even on an error. */
void responses_request_translate(api_fields request, responses_tools *tools);
