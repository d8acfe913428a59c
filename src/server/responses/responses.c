/* The adapter for POST /v1/responses, and the response object around the output. */
#include "server/responses/responses.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "server/json_writer.h"
#include "server/openai/openai.h"
#include "server/responses/output.h"
#include "server/responses/request.h"

typedef struct response {
    mr_buffer head; /* how the response object begins: the fields that do not change */
    responses_tools tools;
    responses_output output;
} response;

/* ---- The response ---------------------------------------------------------------------------- */

/* The request's fields that the response repeats, with the JSON of their defaults. */
static const struct {
    const char *name, *fallback;
} ECHOED[] = {
    {"instructions", "null"},
    {"max_output_tokens", "null"},
    {"metadata", "{}"},
    {"parallel_tool_calls", "true"},
    {"reasoning", "null"},
    {"temperature", "null"},
    {"text", "{\"format\":{\"type\":\"text\"}}"},
    {"tool_choice", "\"auto\""},
    {"tools", "[]"},
    {"top_p", "null"},
};

static void write_head(mr_buffer *out, api_generation *gen, api_fields fields)
{
    mr_buffer_printf(out, "{\"id\":\"%s\",\"object\":\"response\"", gen->id);
    api_write_int(out, "created_at", time(NULL));
    api_write_field(out, "model", gen->server->options.names[0]);
    mr_buffer_append_string(out, ",\"store\":false,\"truncation\":\"disabled\"");
    for (size_t i = 0; i < MR_COUNT(ECHOED); i++) {
        const json_t *value = api_get(fields, ECHOED[i].name);
        if (value)
            api_write_value(out, ECHOED[i].name, value);
        else
            mr_buffer_printf(out, ",\"%s\":%s", ECHOED[i].name, ECHOED[i].fallback);
    }
    if (out->failed) http_fail_memory(&gen->error);
}

/* Caching a prefix costs nothing extra here, so no tokens count as cache writes. */
static void write_usage(mr_buffer *out, const api_generation *gen)
{
    mr_buffer_printf(
        out,
        ",\"usage\":{\"input_tokens\":%" PRId64 ",\"output_tokens\":%" PRId64
        ",\"total_tokens\":%" PRId64 ",\"input_tokens_details\":{\"cached_tokens\":%" PRId64
        ",\"cache_write_tokens\":0},\"output_tokens_details\":{\"reasoning_tokens\":%d}}",
        gen->usage.prompt, gen->usage.generated, gen->usage.prompt + gen->usage.generated,
        gen->usage.cached, gen->choices[0].n_reasoning);
}

typedef enum response_status { IN_PROGRESS, COMPLETED, INCOMPLETE, FAILED } response_status;

static void write_response(api_generation *gen, response_status status)
{
    static const char *const STATUSES[] = {"in_progress", "completed", "incomplete", "failed"};
    const response *state = gen->state;
    mr_buffer *out = &gen->output;
    mr_buffer_append(out, state->head.data, state->head.length);
    api_write_field(out, "status", STATUSES[status]);
    api_write_key(out, "incomplete_details");
    mr_buffer_append_string(out,
                            status == INCOMPLETE ? "{\"reason\":\"max_output_tokens\"}" : "null");
    if (status == FAILED) {
        mr_buffer_append_string(out, ",\"error\":{\"code\":\"server_error\"");
        api_write_field(out, "message", gen->error.message);
        mr_buffer_append_byte(out, '}');
    } else {
        api_write_field(out, "error", NULL);
    }
    responses_output_write(out, &state->output);
    if (status == IN_PROGRESS)
        api_write_field(out, "usage", NULL);
    else
        write_usage(out, gen);
    mr_buffer_append_byte(out, '}');
}

static void send_response(api_generation *gen, const char *event, response_status status)
{
    response *state = gen->state;
    responses_begin_event(&state->output, event);
    api_write_key(&gen->output, "response");
    write_response(gen, status);
    api_end_event(&gen->output);
}

static void begin_stream(api_generation *gen)
{
    send_response(gen, "response.created", IN_PROGRESS);
    send_response(gen, "response.in_progress", IN_PROGRESS);
}

/* Codex's idle timeout counts only events, so a long queue or prefill repeats one. Later it would
 * have to repeat the output as well, and a comment does for proxies. */
static void keep_alive(api_generation *gen, const responses_output *output)
{
    if (output->type || output->n_items)
        mr_buffer_append_string(&gen->output, ":\n\n");
    else
        send_response(gen, "response.in_progress", IN_PROGRESS);
}

static void end(api_generation *gen, bool is_cut)
{
    static const char *const EVENTS[] = {[COMPLETED] = "response.completed",
                                         [INCOMPLETE] = "response.incomplete",
                                         [FAILED] = "response.failed"};
    response_status status = gen->error.status ? FAILED : is_cut ? INCOMPLETE : COMPLETED;
    if (gen->stream)
        send_response(gen, EVENTS[status], status);
    else if (status != FAILED)
        write_response(gen, status);
}

static void on_event(api_generation *gen, const api_event *event)
{
    response *state = gen->state;
    responses_output *output = &state->output;
    const char *text = event->text;
    size_t length = event->length;
    bool is_cut = gen->choices[0].finish == API_FINISH_LENGTH;
    if (gen->error.status && event->kind != API_EVENT_END) return;
    switch (event->kind) {
    case API_EVENT_START:
        if (gen->stream) begin_stream(gen);
        break;
    case API_EVENT_IDLE: keep_alive(gen, output); break;
    case API_EVENT_CONTENT: responses_output_add_content(output, text, length); break;
    case API_EVENT_REASONING: responses_output_add_reasoning(output, text, length); break;
    case API_EVENT_CALL:
        responses_output_add_call(output, responses_tools_find(&state->tools, text, length), text,
                                  length);
        break;
    case API_EVENT_ARGUMENTS: responses_output_add_arguments(output, text, length); break;
    case API_EVENT_FINISH: responses_output_finish(output, is_cut); break;
    case API_EVENT_END: end(gen, is_cut); break;
    default: break;
    }
    if (responses_output_has_failed(output)) http_fail_memory(&gen->error);
}

/* ---- The request ----------------------------------------------------------------------------- */

/* "truncation": "auto" changes nothing while the prompt fits, so it is refused only now. */
static void refuse_truncation(http_error *error)
{
    size_t length = strlen(error->message);
    snprintf(error->message + length, sizeof error->message - length,
             " (truncation \"auto\" is not supported)");
}

static void parse(api_generation *gen, api_fields fields)
{
    static const char *const TRUNCATIONS[] = {"disabled", "auto", NULL};
    response *state = gen->state;
    state->output.gen = gen;
    bool truncates = api_get_enum(fields, "truncation", TRUNCATIONS, 0);
    api_get_object(fields, "metadata");
    write_head(&state->head, gen, fields);
    responses_request_translate(fields, &state->tools);
    if (gen->error.status) return;

    api_prompt prompt = {0};
    if (api_check_supported(gen, fields) &&
        api_read_messages(&prompt, gen, fields, gen->server->context))
        api_submit_chat(gen, fields, &prompt);
    api_prompt_release(&prompt);
    api_rename_error(&gen->error, RESPONSES_FIELD_NAMES);
    if (truncates && gen->error.cause == HTTP_PROMPT_TOO_LONG) refuse_truncation(&gen->error);
}

static void release(api_generation *gen)
{
    response *state = gen->state;
    mr_buffer_release(&state->head);
    responses_tools_release(&state->tools);
    responses_output_release(&state->output);
}

static void render(api_generation *gen, api_fields fields)
{
    responses_tools tools = {0};
    responses_request_translate(fields, &tools);
    if (!gen->error.status) {
        api_render_chat(gen, fields);
        api_rename_error(&gen->error, RESPONSES_FIELD_NAMES);
    }
    responses_tools_release(&tools);
}

const api_adapter RESPONSES_RENDER = {.parse = render, .write_error = openai_write_error};

const api_adapter RESPONSES_CREATE = {
    .parse = parse,
    .write_error = openai_write_error,
    .on_event = on_event,
    .release = release,
    .state_size = sizeof(response),
    .id_prefix = "resp_",
};
