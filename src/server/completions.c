/* POST /v1/completions */
#include <string.h>

#include "base/json.h"
#include "base/utf8.h"
#include "server/prompt.h"
#include "server/sampling.h"
#include "server/write.h"

enum { DEFAULT_MAX_TOKENS = 16 }; /* OpenAI's */

static void read_options(api_sampling *sampling, api_job *job, api_fields fields)
{
    mr_request_options *options = &sampling->options;
    api_sampling_read(sampling, job, fields);
    options->max_tokens = api_read_max_tokens(fields, DEFAULT_MAX_TOKENS, 0);
    options->prompt_only = !options->max_tokens;
    options->keep_special = !api_flag(fields, "skip_special_tokens", true);
    options->logprobs = job->logprobs =
        api_field(fields, "logprobs") && !json_is_false(api_field(fields, "logprobs"));
    if (job->logprobs)
        options->top_logprobs = api_integer(fields, "logprobs", 0, 0, MR_MAX_TOP_LOGPROBS);
    options->score_prompt = api_flag(fields, "echo", false) && job->logprobs;
    if (json_array_size(api_field(fields, "tools")))
        api_fail(&job->problem, 400, "tools", "tools are supported only by /v1/chat/completions");
}

/* With no "messages", the library reads the format alone. */
static mr_constraint *read_format(api_job *job, api_fields fields)
{
    json_t *format = api_object(fields, "response_format").object;
    if (!format) return NULL;
    mr_constraint *constraint = NULL;
    char *chat;
    mr_error err;
    mr_status status = mr_json_finish(&chat, json_pack("{sO}", "response_format", format), &err);
    if (status == MR_OK)
        status = mr_constraint_from_chat(&constraint, job->service->model, chat, &err);
    api_check(&job->problem, status, "response_format", &err);
    mr_free(chat);
    return constraint;
}

static void read_echo(mr_buffer *echo, api_job *job, const json_t *value, const api_prompt *prompt)
{
    if (json_is_string(value)) {
        mr_buffer_append(echo, json_string_value(value), json_string_length(value));
    } else if (job->service->has_tokenizer) {
        char *text;
        size_t length;
        mr_error err;
        mr_status status = mr_model_decode(&text, &length, job->service->model, prompt->ids,
                                           prompt->n_ids, true, &err);
        if (api_check(&job->problem, status, "prompt", &err)) mr_buffer_append(echo, text, length);
        mr_free(text);
    }
}

/* The tokenizer may begin with a token, or a space, that the echoed text does not have. */
static void score_echo(api_job *job, api_choice *choice, const mr_event *event)
{
    const char *bytes;
    size_t length;
    bool at_start = !choice->logprobs.offset;
    api_logprobs_add_plain(&choice->logprobs, job->service->model, event);
    mr_model_token_bytes(&bytes, &length, job->service->model, event->token, NULL);
    const char *echo = choice->text.data ? choice->text.data : "";
    if (at_start && length && strncmp(echo, bytes, length) != 0)
        choice->logprobs.offset = bytes[0] == ' ' ? choice->logprobs.offset - 1 : 0;
}

static void submit(api_job *job, api_fields fields, const api_sampling *sampling,
                   const json_t *value)
{
    api_prompt prompt = {0};
    mr_buffer echo = {0};
    size_t first = job->n_choices;
    if (api_prompt_from_text(&prompt, job, fields, value) && api_flag(fields, "echo", false))
        read_echo(&echo, job, value, &prompt);
    if (echo.failed) api_fail_memory(&job->problem);
    api_job_submit(job, prompt.ids, prompt.n_ids, sampling->options, sampling->n, "prompt");
    for (size_t i = first; i < job->n_choices; i++) {
        api_choice *choice = &job->choices[i];
        mr_buffer_append(&choice->text, echo.data, echo.length);
        if (sampling->options.score_prompt)
            score_echo(job, choice, &(mr_event){.token = prompt.ids[0]});
    }
    mr_buffer_release(&echo);
    api_prompt_release(&prompt);
}

static void prepare(api_job *job, api_fields fields)
{
    api_sampling sampling;
    read_options(&sampling, job, fields);
    mr_constraint *constraint = read_format(job, fields);
    sampling.options.constraint = constraint;

    const json_t *prompts = api_field(fields, "prompt"), *first = json_array_get(prompts, 0);
    bool several = json_is_string(first) || json_is_array(first);
    size_t count = several ? json_array_size(prompts) : 1;
    if (count * sampling.n > API_MAX_CHOICES)
        api_fail(&job->problem, 400, "prompt", "the number of prompts times n may be at most %d",
                 API_MAX_CHOICES);
    for (size_t i = 0; i < count && !job->problem.status; i++)
        submit(job, fields, &sampling, several ? json_array_get(prompts, i) : prompts);
    mr_constraint_free(constraint);
    api_sampling_release(&sampling);
}

static void absorb(api_job *job, api_choice *choice, const mr_event *event)
{
    if (event->kind == MR_EVENT_PROMPT) {
        score_echo(job, choice, event);
        return;
    }
    if (job->logprobs && event->kind == MR_EVENT_TOKEN) {
        if (!choice->n_generated)
            choice->logprobs.offset = mr_utf8_count(choice->text.data, choice->text.length);
        api_logprobs_add_plain(&choice->logprobs, job->service->model, event);
    }
    mr_buffer_append(&choice->text, event->text, event->length);
}

static void write_fields(mr_buffer *out, api_job *job, api_choice *choice)
{
    api_flush_string(out, "text", &choice->text);
    api_write_key(out, "logprobs");
    if (job->logprobs)
        api_logprobs_flush_plain(out, &choice->logprobs);
    else
        api_write_text(out, NULL);
}

const api_endpoint API_COMPLETIONS = {
    .prepare = prepare,
    .id_prefix = "cmpl",
    .object = "text_completion",
    .chunk_object = "text_completion",
    .absorb = absorb,
    .write = write_fields,
};
