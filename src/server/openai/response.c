#include "server/openai/response.h"

#include <inttypes.h>
#include <time.h>

#include "server/json_writer.h"

static const char *const FINISH_REASONS[] = {[API_FINISH_STOP] = "stop",
                                             [API_FINISH_LENGTH] = "length",
                                             [API_FINISH_TOOL_CALLS] = "tool_calls"};

void openai_read_response_options(api_generation *gen, api_fields fields)
{
    openai_response *response = gen->state;
    api_fields stream_options = api_get_object(fields, "stream_options");
    response->include_usage = api_get_bool(stream_options, "include_usage", false);
    response->continuous_usage = api_get_bool(stream_options, "continuous_usage_stats", false);
    response->token_ids =
        api_get_bool(fields, "return_token_ids", false) || !gen->server->has_tokenizer;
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
    for (size_t i = 0; i < gen->n_choices; i++) release_choice(&response->choices[i]);
    mr_free(response->choices);
    mr_buffer_release(&response->envelope);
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
    api_write_field(out, "finish_reason", choice->finish_reason);
    mr_buffer_append_byte(out, '}');
}

/* Ends "choices" and the object around it. */
static void close_with_usage(api_generation *gen)
{
    mr_buffer_printf(&gen->output,
                     "],\"usage\":{\"prompt_tokens\":%" PRId64 ",\"completion_tokens\":%" PRId64
                     ",\"total_tokens\":%" PRId64
                     ",\"prompt_tokens_details\":{\"cached_tokens\":%" PRId64 "}}}%s",
                     gen->usage.prompt, gen->usage.generated,
                     gen->usage.prompt + gen->usage.generated, gen->usage.cached,
                     gen->stream ? "\n\n" : "");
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
