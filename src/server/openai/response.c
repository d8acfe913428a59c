#include "server/openai/response.h"

#include <inttypes.h>
#include <time.h>

#include "base/numbers.h"
#include "server/json_writer.h"

static const char *const FINISH_REASONS[] = {[API_FINISH_STOP] = "stop",
                                             [API_FINISH_LENGTH] = "length",
                                             [API_FINISH_TOOL_CALLS] = "tool_calls"};

void openai_read_response_options(mr_request_options *options, api_generation *gen,
                                  api_fields fields)
{
    openai_response *response = gen->state;
    api_fields stream_options = api_get_object(fields, "stream_options");
    response->include_usage = api_get_bool(stream_options, "include_usage", false);
    response->continuous_usage = api_get_bool(stream_options, "continuous_usage_stats", false);
    response->token_ids =
        api_get_bool(fields, "return_token_ids", false) || !gen->server->has_tokenizer;

    const char *name = "prompt_logprobs";
    response->prompt_logprobs = api_get(fields, name);
    response->n_prompt_top = api_get_int(fields, name, 0, 0, MR_MAX_TOP_LOGPROBS);
    response->n_top = options->top_logprobs;
    if (response->prompt_logprobs && gen->stream)
        http_fail(&gen->error, 400, name, "%s cannot be streamed", name);
    options->score_prompt |= response->prompt_logprobs;
    options->top_logprobs = MR_MAX(response->n_top, response->n_prompt_top);
}

mr_event openai_keep_top(const mr_event *token, int32_t n_top)
{
    mr_event kept = *token;
    kept.n_top = MR_MIN(kept.n_top, n_top);
    return kept;
}

void openai_reserve_choices(api_generation *gen, const openai_format *format, size_t count,
                            const char *param)
{
    openai_response *response = gen->state;
    response->format = format;
    if (!api_reserve_choices(gen, count, param)) return;
    response->choices = mr_alloc(count, sizeof *response->choices);
    if (!response->choices) http_fail_memory(&gen->error);
}

static void release_choice(openai_choice *choice)
{
    openai_logprobs *logprobs = &choice->logprobs;
    mr_buffer *buffers[] = {&choice->text,     &choice->token_ids, &choice->reasoning,
                            &choice->calls,    &choice->arguments, &logprobs->values,
                            &logprobs->tokens, &logprobs->top,     &logprobs->offsets};
    for (size_t i = 0; i < MR_COUNT(buffers); i++) mr_buffer_release(buffers[i]);
}

void openai_release(api_generation *gen)
{
    openai_response *response = gen->state;
    for (size_t i = 0; i < gen->n_choices; i++) {
        release_choice(&response->choices[i]);
        mr_buffer_release(&response->choices[i].prompt_logprobs);
    }
    mr_free(response->choices);
    mr_buffer_release(&response->envelope);
}

static void add_prompt_logprobs(api_generation *gen, const api_event *event)
{
    const openai_response *response = gen->state;
    if (!response->prompt_logprobs || (response->format->one_prompt && event->index)) return;
    mr_event token = openai_keep_top(event->token, response->n_prompt_top);
    openai_add_prompt_logprobs(&response->choices[event->index].prompt_logprobs, gen->server->model,
                               &token);
}

static void flush_prompt_logprobs(mr_buffer *out, mr_buffer *items)
{
    mr_buffer_append_string(out, ",\"prompt_logprobs\":[null");
    mr_buffer_append(out, items->data, items->length);
    mr_buffer_append_byte(out, ']');
    out->failed |= items->failed;
    mr_buffer_release(items);
}

static void begin(api_generation *gen, openai_response *response)
{
    const openai_format *format = response->format;
    mr_buffer *out = gen->stream ? &response->envelope : &gen->output;
    mr_buffer_printf(out, "%s{\"id\":\"%s\",\"object\":\"%s\",\"created\":%lld",
                     gen->stream ? "data: " : "", gen->id,
                     gen->stream ? format->chunk_object : format->object, (long long)time(NULL));
    api_write_field(out, "model", gen->server->options.names[0]);
    mr_buffer_append_string(out, ",\"choices\":[");
    if (out->failed) http_fail_memory(&gen->error);
}

static void write_choice(api_generation *gen, const openai_response *response, size_t index)
{
    mr_buffer *out = &gen->output;
    openai_choice *choice = &response->choices[index];
    api_write_comma(out);
    mr_buffer_printf(out, "{\"index\":%zu", index);
    response->format->write_fields(gen, choice);
    if (response->token_ids) api_flush_array(out, "token_ids", &choice->token_ids);
    if (response->prompt_logprobs && !response->format->one_prompt)
        flush_prompt_logprobs(out, &choice->prompt_logprobs);
    api_write_field(out, "finish_reason", choice->finish_reason);
    mr_buffer_append_byte(out, '}');
}

static void write_usage(api_generation *gen)
{
    int64_t reasoning = 0;
    for (size_t i = 0; i < gen->n_choices; i++) reasoning += gen->choices[i].n_reasoning;
    mr_buffer_printf(&gen->output,
                     ",\"usage\":{\"prompt_tokens\":%" PRId64 ",\"completion_tokens\":%" PRId64
                     ",\"total_tokens\":%" PRId64
                     ",\"prompt_tokens_details\":{\"cached_tokens\":%" PRId64
                     "},\"completion_tokens_details\":{\"reasoning_tokens\":%" PRId64 "}}",
                     gen->usage.prompt, gen->usage.generated,
                     gen->usage.prompt + gen->usage.generated, gen->usage.cached, reasoning);
}

/* Ends "choices" and the object around it. */
static void close_with_usage(api_generation *gen)
{
    const openai_response *response = gen->state;
    mr_buffer_append_byte(&gen->output, ']');
    if (response->prompt_logprobs && response->format->one_prompt)
        flush_prompt_logprobs(&gen->output, &response->choices[0].prompt_logprobs);
    write_usage(gen);
    mr_buffer_append_string(&gen->output, gen->stream ? "}\n\n" : "}");
}

void openai_write_chunk(api_generation *gen, size_t index)
{
    if (!gen->stream) return;
    const openai_response *response = gen->state;
    mr_buffer *out = &gen->output;
    mr_buffer_append(out, response->envelope.data, response->envelope.length);
    write_choice(gen, response, index);
    if (response->continuous_usage)
        close_with_usage(gen);
    else
        mr_buffer_append_string(out, response->include_usage ? "],\"usage\":null}\n\n" : "]}\n\n");
}

/* Writes a chunk if the choice has new output, and returns whether there is no error. A buffer that
 * ran out of memory while empty would pass for one with nothing new, so that is checked first. */
static bool write_delta(api_generation *gen, const openai_choice *choice, size_t index)
{
    if (choice->text.failed || choice->reasoning.failed || choice->calls.failed ||
        choice->arguments.failed || choice->token_ids.failed || choice->logprobs.values.failed)
        http_fail_memory(&gen->error);
    if (gen->error.status) return false;
    if (choice->text.length || choice->reasoning.length || choice->calls.length ||
        choice->arguments.length || choice->token_ids.length || choice->logprobs.values.length)
        openai_write_chunk(gen, index);
    return true;
}

static void end_stream(api_generation *gen, const openai_response *response)
{
    mr_buffer *out = &gen->output;
    if (gen->error.status) {
        mr_buffer_append_string(out, "data: ");
        openai_write_error(out, &gen->error);
        mr_buffer_append_string(out, "\n\n");
    } else if (response->include_usage) {
        mr_buffer_append(out, response->envelope.data, response->envelope.length);
        close_with_usage(gen);
    }
    mr_buffer_append_string(out, "data: [DONE]\n\n");
}

void openai_on_event(api_generation *gen, const api_event *event)
{
    openai_response *response = gen->state;
    openai_choice *choice = &response->choices[event->index];
    switch (event->kind) {
    case API_EVENT_START: begin(gen, response); break;
    case API_EVENT_PROMPT_LOGPROBS: add_prompt_logprobs(gen, event); break;
    case API_EVENT_CONTENT: mr_buffer_append(&choice->text, event->text, event->length); break;
    case API_EVENT_TOKEN:
        if (response->token_ids)
            mr_buffer_printf(&choice->token_ids, choice->token_ids.length ? ",%d" : "%d",
                             event->token->token);
        write_delta(gen, choice, event->index);
        break;
    case API_EVENT_FINISH: /* the finish reason has a chunk to itself */
        if (!write_delta(gen, choice, event->index)) break;
        choice->finish_reason = FINISH_REASONS[gen->choices[event->index].finish];
        openai_write_chunk(gen, event->index);
        break;
    case API_EVENT_CHOICE_END:
        if (!gen->stream) write_choice(gen, response, event->index);
        release_choice(choice);
        break;
    case API_EVENT_END: gen->stream ? end_stream(gen, response) : close_with_usage(gen); break;
    default: break;
    }
}
