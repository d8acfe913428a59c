/* The adapters for POST /v1/messages and /v1/messages/count_tokens. Both translate the request into
 * one for chat completions, so that a conversation has the same prompt in either API. */
#include "base/numbers.h"
#include "server/anthropic/anthropic.h"
#include "server/anthropic/conversation.h"
#include "server/anthropic/options.h"
#include "server/anthropic/response.h"
#include "server/request/chat.h"

static const api_field_name FIELD_NAMES[] = {
    {"messages", "messages"},
    {"tools", "tools"},
    {"stop", "stop_sequences"},
    {"enable_thinking", "thinking"},
    {"thinking_token_budget", "thinking.budget_tokens"},
    {"reasoning_effort", "output_config.effort"},
    {"response_format", "output_config.format"},
    {0},
};

/* Returns whether the response should omit its thinking. */
static bool translate(api_fields request)
{
    bool omit_thinking = anthropic_translate_options(request);
    anthropic_tools tools;
    anthropic_tools_read(&tools, request);
    anthropic_translate_conversation(request, &tools);
    anthropic_tools_write(&tools, request);
    anthropic_tools_release(&tools);
    anthropic_manage_context(request);
    return omit_thinking;
}

/* Claude Code reads both numbers, and shortens its history by their difference. A prompt that
 * exactly fills the context is one token too long, since the reply needs one. */
static void refuse_length(api_generation *gen, size_t n_tokens, const char *remark)
{
    gen->error = (http_error){.cause = HTTP_PROMPT_TOO_LONG};
    http_fail(&gen->error, 400, NULL, "prompt is too long: %zu tokens > %zu maximum%s", n_tokens,
              MR_MIN(n_tokens - 1, (size_t)gen->server->context), remark);
}

/* Tokens are counted far beyond the context, so that a client can learn how much to cut. */
static bool read_prompt(api_prompt *prompt, api_generation *gen, api_fields request)
{
    size_t most = MR_MAX(2 * (size_t)gen->server->context, 1 << 20);
    if (api_check_supported(gen, request) && api_read_messages(prompt, gen, request, most))
        return true;
    if (gen->error.cause == HTTP_PROMPT_TOO_LONG)
        refuse_length(gen, most + 1, " (the count stopped there)");
    return false;
}

static void create_message(api_generation *gen, api_fields request)
{
    anthropic_response *response = gen->state;
    api_require(request, "max_tokens");
    api_get_int(request, "max_tokens", 1, 1, INT64_MAX);
    response->stop_sequences = json_incref(api_get(request, "stop_sequences"));
    response->omit_thinking = translate(request);
    if (gen->error.status) return;

    api_prompt prompt = {0};
    if (read_prompt(&prompt, gen, request)) {
        if (prompt.n_ids < (size_t)gen->server->context)
            api_submit_chat(gen, request, &prompt);
        else
            refuse_length(gen, prompt.n_ids, "");
    }
    api_rename_error(&gen->error, FIELD_NAMES);
    api_prompt_release(&prompt);
}

static void count_tokens(api_generation *gen, api_fields request)
{
    translate(request);
    if (gen->error.status) return;
    api_prompt prompt = {0};
    if (read_prompt(&prompt, gen, request))
        mr_buffer_printf(&gen->output, "{\"input_tokens\":%zu}", prompt.n_ids);
    api_rename_error(&gen->error, FIELD_NAMES);
    api_prompt_release(&prompt);
}

const api_adapter ANTHROPIC_MESSAGES = {
    .parse = create_message,
    .write_error = anthropic_write_error,
    .on_event = anthropic_on_event,
    .release = anthropic_release,
    .state_size = sizeof(anthropic_response),
    .id_prefix = "msg_",
};

const api_adapter ANTHROPIC_COUNT_TOKENS = {
    .parse = count_tokens,
    .write_error = anthropic_write_error,
};
