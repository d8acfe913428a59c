/* The adapters for POST /tokenize, /detokenize and /v1/chat/completions/render, in vLLM's format.
 * They generate nothing. */
#include "base/numbers.h"
#include "server/openai/openai.h"
#include "server/request/chat.h"

/* The limit exceeds the context, so that a client can learn how much of a long text to cut. */
static size_t max_tokens(const api_generation *gen)
{
    return MR_MAX(gen->server->context, 1 << 20);
}

static void tokenize(api_generation *gen, api_fields fields)
{
    if (!api_check_supported(gen, fields)) return;
    api_prompt prompt = {0};
    const json_t *text = api_get(fields, "prompt");
    if (api_get(fields, "messages"))
        api_read_messages(&prompt, gen, fields, max_tokens(gen));
    else if (json_is_string(text))
        api_read_prompt(&prompt, gen, fields, text, max_tokens(gen));
    else
        http_fail(&gen->error, 400, "prompt", "give a string as prompt, or give messages");

    if (!gen->error.status) {
        mr_buffer_printf(&gen->output,
                         "{\"count\":%zu,\"max_model_len\":%d,\"tokens\":", prompt.n_ids,
                         gen->server->context);
        api_write_prompt_ids(&gen->output, &prompt);
        mr_buffer_append_byte(&gen->output, '}');
    }
    api_prompt_release(&prompt);
}

static void detokenize(api_generation *gen, api_fields fields)
{
    if (!api_check_supported(gen, fields)) return;
    const json_t *tokens = api_get(fields, "tokens");
    bool keep_special = !api_get_bool(fields, "skip_special_tokens", false);
    if (json_array_size(tokens) > max_tokens(gen))
        http_fail(&gen->error, 400, "tokens", "tokens may hold at most %zu ids", max_tokens(gen));
    size_t count, length;
    int32_t *ids = api_token_ids(&count, tokens, "tokens", &gen->error);
    if (!ids) return;
    char *text;
    mr_error err;
    mr_status status =
        mr_model_decode(&text, &length, gen->server->model, ids, count, keep_special, &err);
    if (http_check(&gen->error, status, "tokens", &err)) {
        mr_buffer_append_string(&gen->output, "{\"prompt\":");
        mr_json_append_string(&gen->output, text, length);
        mr_buffer_append_byte(&gen->output, '}');
    }
    mr_free(text);
    mr_free(ids);
}

const api_adapter OPENAI_TOKENIZE = {.parse = tokenize, .write_error = openai_write_error};
const api_adapter OPENAI_RENDER_CHAT = {.parse = api_render_chat,
                                        .write_error = openai_write_error};
const api_adapter OPENAI_DETOKENIZE = {.parse = detokenize, .write_error = openai_write_error};
