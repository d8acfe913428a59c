/* The adapter for POST /v1/chat/completions. */
#include <inttypes.h>

#include "base/numbers.h"
#include "server/json_writer.h"
#include "server/openai/response.h"
#include "server/request/aliases.h"
#include "server/request/prompt.h"
#include "server/request/sampling.h"
#include "server/request/unsupported.h"

/* ---- The response ---------------------------------------------------------------------------- */

/* Begins an item of "tool_calls". Without a name, it is a stream's item that carries only more
 * arguments of the latest call. */
static void open_call(api_generation *gen, openai_choice *choice, size_t index, const char *name,
                      size_t length)
{
    mr_buffer *out = &choice->calls;
    int32_t n_calls = gen->choices[index].n_calls;
    api_write_comma(out);
    mr_buffer_append_byte(out, '{');
    if (gen->stream) mr_buffer_printf(out, "\"index\":%d", n_calls - 1);
    if (name) {
        uint64_t id = mr_mix(mr_mix(gen->random + 1 + index) + n_calls);
        api_write_key(out, "id");
        /* Nine letters and digits, because Mistral's templates refuse any other id in a history. */
        mr_buffer_printf(out, "\"c%08" PRIx32 "\",\"type\":\"function\"", (uint32_t)id);
    }
    api_write_key(out, "function");
    mr_buffer_append_string(out, name ? "{\"name\":" : "{");
    if (name) mr_json_append_string(out, name, length);
    choice->call_open = true;
}

static void close_call(openai_choice *choice)
{
    if (!choice->call_open) return;
    api_flush_string(&choice->calls, "arguments", &choice->arguments);
    mr_buffer_append_string(&choice->calls, "}}");
    choice->call_open = false;
}

static void on_event(api_generation *gen, const api_event *event)
{
    const openai_response *response = gen->state;
    openai_choice *choice = &response->choices[event->index];
    switch (event->kind) {
    case API_EVENT_CHOICE_START: openai_write_chunk(gen, event->index); break; /* the role, alone */
    case API_EVENT_LOGPROBS: {
        mr_event token = openai_keep_top(event->token, response->n_top);
        openai_add_chat_logprobs(&choice->logprobs, gen->server->model, &token);
        break;
    }
    case API_EVENT_REASONING:
        if (response->include_reasoning)
            mr_buffer_append(&choice->reasoning, event->text, event->length);
        break;
    case API_EVENT_CALL:
        close_call(choice);
        open_call(gen, choice, event->index, event->text, event->length);
        break;
    case API_EVENT_ARGUMENTS:
        if (!choice->call_open) open_call(gen, choice, event->index, NULL, 0);
        mr_buffer_append(&choice->arguments, event->text, event->length);
        break;
    default: openai_on_event(gen, event);
    }
}

static void write_fields(api_generation *gen, openai_choice *choice)
{
    mr_buffer *out = &gen->output;
    bool first = !choice->role_written;
    choice->role_written = true;
    api_write_key(out, gen->stream ? "delta" : "message");
    mr_buffer_append_string(out, first ? "{\"role\":\"assistant\"" : "{");
    if (choice->text.length || (first && !choice->calls.length))
        api_flush_string(out, "content", &choice->text);
    else if (first)
        api_write_field(out, "content", NULL);
    if (choice->reasoning.length) { /* clients read one name or the other */
        api_write_key(out, "reasoning");
        mr_json_append_string(out, choice->reasoning.data, choice->reasoning.length);
        api_flush_string(out, "reasoning_content", &choice->reasoning);
    }
    close_call(choice);
    if (choice->calls.length) api_flush_array(out, "tool_calls", &choice->calls);
    mr_buffer_append_string(out, gen->stream ? "}" : ",\"refusal\":null}");

    if (choice->logprobs.values.length)
        openai_flush_chat_logprobs(out, &choice->logprobs);
    else
        api_write_field(out, "logprobs", NULL);
}

static const openai_format FORMAT = {"chat.completion", "chat.completion.chunk", write_fields,
                                     .one_prompt = true};

/* ---- The request ----------------------------------------------------------------------------- */

static void read_options(api_sampling *sampling, api_generation *gen, api_fields fields)
{
    openai_response *response = gen->state;
    mr_request_options *options = &sampling->options;
    api_sampling_read(sampling, gen, fields, API_CHAT_PROMPT);
    options->logprobs = api_get_bool(fields, "logprobs", false);
    options->top_logprobs = api_get_int(fields, "top_logprobs", 0, 0, MR_MAX_TOP_LOGPROBS);
    response->include_reasoning = api_get_bool(fields, "include_reasoning", true);
    if (options->top_logprobs && !options->logprobs)
        http_fail(&gen->error, 400, "top_logprobs", "top_logprobs needs logprobs to be true");
    openai_read_response_options(options, gen, fields);
    if (!response->include_reasoning && (options->logprobs || response->token_ids))
        http_fail(&gen->error, 400, "include_reasoning",
                  "include_reasoning cannot be false with logprobs or return_token_ids, which "
                  "would show the reasoning");
    api_refuse_completion_fields(fields);
}

static void parse(api_generation *gen, api_fields fields)
{
    if (!api_check_supported(gen, fields)) return;
    api_sampling sampling;
    api_prompt prompt = {0};
    read_options(&sampling, gen, fields);
    openai_reserve_choices(gen, &FORMAT, sampling.n, "n");
    if (api_read_messages(&prompt, gen, fields, gen->server->context) &&
        api_check_fits(gen, &prompt, &sampling.options))
        api_submit(gen, &prompt, sampling.options, sampling.n);
    api_prompt_release(&prompt);
    api_sampling_release(&sampling);
    api_blame_alias(fields);
}

const api_adapter OPENAI_CHAT = {
    .parse = parse,
    .write_error = openai_write_error,
    .on_event = on_event,
    .release = openai_release,
    .state_size = sizeof(openai_response),
    .id_prefix = "chatcmpl-",
};
