/* Anthropic's Messages API: all that the rest of the server needs of this folder. */
#pragma once

#include "server/generation.h"

extern const api_adapter ANTHROPIC_MESSAGES, ANTHROPIC_COUNT_TOKENS;
