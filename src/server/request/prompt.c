#include "server/request/prompt.h"

#include "base/error.h"

void api_prompt_release(api_prompt *prompt)
{
    mr_free(prompt->ids);
    mr_chat_free(prompt->chat);
}

static bool check_encoded(api_generation *gen, mr_status status, const char *param,
                          size_t max_tokens, mr_error *err)
{
    /* Agents recognise OpenAI's wording of this error, and react by shortening their history. */
    if (status == MR_ERR_TOO_LONG && max_tokens == (size_t)gen->server->context)
        mr_error_set(err, status,
                     "This model's maximum context length is %d tokens, and the prompt has more; "
                     "shorten it",
                     gen->server->context);
    return http_check(&gen->error, status, param, err);
}

bool api_read_prompt(api_prompt *out, api_generation *gen, api_fields fields, const json_t *value,
                     size_t max_tokens)
{
    out->param = "prompt";
    bool add_special = api_get_bool(fields, "add_special_tokens", true);
    if (!json_is_string(value) && !json_is_array(value))
        http_fail(&gen->error, 400, "prompt", "prompt must be a string or an array of token ids");
    if (!api_should_continue(gen)) return false;
    if (json_is_array(value)) {
        out->ids = api_token_ids(&out->n_ids, value, "prompt", &gen->error);
        return out->ids;
    }
    mr_error err;
    mr_status status =
        mr_model_encode_within(&out->ids, &out->n_ids, gen->server->model, json_string_value(value),
                               json_string_length(value), add_special, max_tokens, &err);
    return check_encoded(gen, status, "prompt", max_tokens, &err);
}

/* The fields that mr_chat_create() reads. */
static const char *const CHAT_FIELDS[] = {"messages",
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
                                          "chat_template_kwargs"};

/* The "param" for an error of mr_chat_create(), whose message begins with the field at fault. */
static const char *refused_field(const mr_error *err)
{
    const char *words = err->message + (*err->message == '"');
    for (size_t i = 0; i < MR_COUNT(CHAT_FIELDS); i++)
        if (!strncmp(words, CHAT_FIELDS[i], strlen(CHAT_FIELDS[i]))) return CHAT_FIELDS[i];
    return "messages";
}

/* Moves CHAT_FIELDS out of the request into JSON text, for mr_free(). */
static char *take_chat(api_fields fields)
{
    json_t *chat = json_object();
    int failed = !chat;
    for (size_t i = 0; i < MR_COUNT(CHAT_FIELDS); i++) {
        json_t *value = api_get(fields, CHAT_FIELDS[i]);
        if (value) failed |= json_object_set(chat, CHAT_FIELDS[i], value);
        json_object_del(fields.object, CHAT_FIELDS[i]);
    }
    char *text = failed ? NULL : mr_json_print(chat, JSON_COMPACT);
    json_decref(chat);
    if (!text) http_fail_memory(fields.error);
    return text;
}

bool api_read_messages(api_prompt *out, api_generation *gen, api_fields fields, size_t max_tokens)
{
    out->param = "messages";
    if (!json_array_size(api_get(fields, "messages")))
        http_fail(&gen->error, 400, "messages", "messages must be an array that is not empty");
    bool add_special = api_get_bool(fields, "add_special_tokens", false);
    char *text = api_should_continue(gen) ? take_chat(fields) : NULL;
    mr_error err;
    if (api_should_continue(gen) &&
        mr_chat_create(&out->chat, gen->server->model, text, &err) != MR_OK)
        http_check(&gen->error, err.status, refused_field(&err), &err);
    mr_free(text);
    if (!api_should_continue(gen)) return false;
    mr_status status =
        mr_chat_encode(&out->ids, &out->n_ids, out->chat, add_special, max_tokens, &err);
    return check_encoded(gen, status, "messages", max_tokens, &err);
}
