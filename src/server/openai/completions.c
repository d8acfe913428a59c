/* The adapter for POST /v1/completions. */
#include <stdio.h>

#include "base/error.h"
#include "base/utf8.h"
#include "server/json_writer.h"
#include "server/openai/response.h"
#include "server/request/aliases.h"
#include "server/request/prompt.h"
#include "server/request/sampling.h"
#include "server/request/unsupported.h"

/* ---- The response ---------------------------------------------------------------------------- */

/* Adds the logprobs of an echoed prompt token. The tokenizer may have put a BOS token or a space
 * before the text. The echoed text has neither, so they must not count in "text_offset". */
static void add_echo_logprobs(mr_model *model, openai_choice *choice, const mr_event *token)
{
    const char *bytes;
    size_t length;
    bool at_start = !choice->logprobs.offset;
    openai_add_text_logprobs(&choice->logprobs, model, token);
    mr_model_token_bytes(&bytes, &length, model, token->token, NULL);
    const char *echo = choice->text.data ? choice->text.data : "";
    if (at_start && length && strncmp(echo, bytes, length) != 0)
        choice->logprobs.offset = bytes[0] == ' ' ? choice->logprobs.offset - 1 : 0;
}

/* An echo waits in the choice's buffers, and so goes out whole in the choice's first chunk. */
static void on_event(api_generation *gen, const api_event *event)
{
    const openai_response *response = gen->state;
    openai_choice *choice = &response->choices[event->index];
    if (event->kind == API_EVENT_PROMPT_LOGPROBS && response->echo_logprobs) {
        mr_event token = openai_keep_top(event->token, response->n_top);
        add_echo_logprobs(gen->server->model, choice, &token);
    } else if (event->kind == API_EVENT_LOGPROBS) {
        mr_event token = openai_keep_top(event->token, response->n_top);
        if (!gen->choices[event->index].n_generated)
            choice->logprobs.offset = mr_utf8_count(choice->text.data, choice->text.length);
        openai_add_text_logprobs(&choice->logprobs, gen->server->model, &token);
    }
    openai_on_event(gen, event);
}

static void write_fields(api_generation *gen, openai_choice *choice)
{
    api_flush_string(&gen->output, "text", &choice->text);
    if (gen->logprobs)
        openai_flush_text_logprobs(&gen->output, &choice->logprobs);
    else
        api_write_field(&gen->output, "logprobs", NULL);
}

static const openai_format FORMAT = {"text_completion", "text_completion", write_fields,
                                     .one_prompt = false};

/* ---- The request ----------------------------------------------------------------------------- */

static void read_options(api_sampling *sampling, api_generation *gen, api_fields fields)
{
    openai_response *response = gen->state;
    mr_request_options *options = &sampling->options;
    api_sampling_read(sampling, gen, fields, API_RAW_PROMPT);
    options->keep_special = !api_get_bool(fields, "skip_special_tokens", true);
    options->logprobs = api_get(fields, "logprobs") && !json_is_false(api_get(fields, "logprobs"));
    if (options->logprobs)
        options->top_logprobs = api_get_int(fields, "logprobs", 0, 0, MR_MAX_TOP_LOGPROBS);
    response->echo_logprobs = api_get_bool(fields, "echo", false) && options->logprobs;
    options->score_prompt = response->echo_logprobs;
    openai_read_response_options(options, gen, fields);
    api_refuse_chat_fields(fields);
}

/* The constraint for "response_format" or "structured_outputs", or NULL. The library reads it from
 * a chat without messages. */
static mr_constraint *read_constraint(api_generation *gen, api_fields fields)
{
    json_t *format = api_get_object(fields, "response_format").object;
    json_t *outputs = api_get_object(fields, "structured_outputs").object;
    if (!(format || outputs) || !api_should_continue(gen)) return NULL;
    mr_constraint *constraint = NULL;
    json_t *object =
        json_pack("{sO*sO*}", "response_format", format, "structured_outputs", outputs);
    char *chat = mr_json_print(object, JSON_COMPACT);
    json_decref(object);
    mr_error err;
    mr_status status = chat ? mr_constraint_from_chat(&constraint, gen->server->model, chat, &err)
                            : mr_fail_memory(&err);
    http_check(&gen->error, status, outputs ? "structured_outputs" : "response_format", &err);
    mr_free(chat);
    return constraint;
}

/* `value` is the prompt as it was given, or NULL if it may have been truncated. */
static void read_echo(mr_buffer *echo, api_generation *gen, const json_t *value,
                      const api_prompt *prompt)
{
    if (json_is_string(value)) {
        mr_buffer_append(echo, json_string_value(value), json_string_length(value));
    } else if (gen->server->has_tokenizer) {
        char *text;
        size_t length;
        mr_error err;
        mr_status status = mr_model_decode(&text, &length, gen->server->model, prompt->ids,
                                           prompt->n_ids, true, &err);
        if (http_check(&gen->error, status, "prompt", &err)) mr_buffer_append(echo, text, length);
        mr_free(text);
    }
}

/* Submits the choices of one prompt, and starts each with any echo. */
static void submit(api_generation *gen, api_fields fields, const api_sampling *sampling,
                   const json_t *value)
{
    const openai_response *response = gen->state;
    api_prompt prompt = {0};
    mr_buffer echo = {0};
    size_t first = gen->n_choices;
    if (api_read_prompt(&prompt, gen, fields, value, gen->server->context) &&
        api_check_fits(gen, &prompt, &sampling->options) &&
        api_submit(gen, &prompt, sampling->options, sampling->n) &&
        api_get_bool(fields, "echo", false))
        read_echo(&echo, gen, api_get(fields, "truncate_prompt_tokens") ? NULL : value, &prompt);
    if (echo.failed) http_fail_memory(&gen->error);
    for (size_t i = first; i < gen->n_choices; i++) {
        openai_choice *choice = &response->choices[i];
        mr_buffer_append(&choice->text, echo.data, echo.length);
        if (response->echo_logprobs) /* the engine has no event for the first token */
            add_echo_logprobs(gen->server->model, choice, &(mr_event){.token = prompt.ids[0]});
    }
    mr_buffer_release(&echo);
    api_prompt_release(&prompt);
}

static void blame_prompt(http_error *error, size_t index)
{
    size_t used = strlen(error->message);
    snprintf(error->message + used, sizeof error->message - used, " (prompt %zu)", index);
}

static void parse(api_generation *gen, api_fields fields)
{
    if (!api_check_supported(gen, fields)) return;
    api_sampling sampling;
    read_options(&sampling, gen, fields);
    const json_t *prompts = api_get(fields, "prompt"), *first = json_array_get(prompts, 0);
    bool is_batch = json_is_string(first) || json_is_array(first);
    size_t count = is_batch ? json_array_size(prompts) : 1;
    openai_reserve_choices(gen, &FORMAT, count * sampling.n, count > 1 ? "prompt" : "n");
    mr_constraint *constraint = read_constraint(gen, fields);
    sampling.options.constraint = constraint;

    for (size_t i = 0; i < count && api_should_continue(gen); i++) {
        submit(gen, fields, &sampling, is_batch ? json_array_get(prompts, i) : prompts);
        if (count > 1 && gen->error.status == 400) blame_prompt(&gen->error, i);
    }
    mr_constraint_free(constraint);
    api_sampling_release(&sampling);
    api_blame_alias(fields);
}

const api_adapter OPENAI_COMPLETIONS = {
    .parse = parse,
    .write_error = openai_write_error,
    .on_event = on_event,
    .release = openai_release,
    .state_size = sizeof(openai_response),
    .id_prefix = "cmpl-",
};
