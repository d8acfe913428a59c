#include "server/request/chat_fields.h"

#include <string.h>

const char *const API_CHAT_FIELDS[] = {"messages",
                                       "tools",
                                       "tool_choice",
                                       "parallel_tool_calls",
                                       "response_format",
                                       "structured_outputs",
                                       "add_generation_prompt",
                                       "continue_final_message",
                                       "verbosity",
                                       "thinking_token_budget",
                                       "reasoning_effort",
                                       "enable_thinking",
                                       "chat_template_kwargs",
                                       NULL};

const char *api_refused_field(const mr_error *err, const char *otherwise)
{
    const char *words = err->message + (*err->message == '"');
    for (const char *const *field = API_CHAT_FIELDS; *field; field++)
        if (!strncmp(words, *field, strlen(*field))) return *field;
    return otherwise;
}
