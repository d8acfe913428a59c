/* Translates "instructions" and the items of "input" into a chat's "messages". */
#pragma once

#include "server/responses/tools.h"

/* Replaces the two fields with "messages". Tools that the items declare are added to `tools`. */
void responses_input_translate(api_fields request, responses_tools *tools);
