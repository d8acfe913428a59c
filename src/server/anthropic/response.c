#include "server/anthropic/response.h"

#include <inttypes.h>

#include "base/numbers.h"
#include "server/anthropic/signature.h"
#include "server/json_writer.h"

static void open_object(mr_buffer *out, const char *key)
{
    api_write_key(out, key);
    mr_buffer_append_byte(out, '{');
}

static void close_object(mr_buffer *out)
{
    mr_buffer_append_byte(out, '}');
}

/* ---- Errors ---------------------------------------------------------------------------------- */

static const char *error_type(int status)
{
    switch (status) {
    case 401: return "authentication_error";
    case 403: return "permission_error";
    case 404: return "not_found_error";
    case 503: return "overloaded_error";
    default: return status < 500 ? "invalid_request_error" : "api_error";
    }
}

static void write_error_field(mr_buffer *out, const http_error *error)
{
    open_object(out, "error");
    api_write_field(out, "type", error_type(error->status));
    api_write_field(out, "message", error->message);
    close_object(out);
}

void anthropic_write_error(mr_buffer *out, const http_error *error)
{
    mr_buffer_append_string(out, "{\"type\":\"error\"");
    write_error_field(out, error);
    close_object(out);
}

/* ---- Content blocks -------------------------------------------------------------------------- */

static const struct {
    const char *type, *delta_type, *key; /* `key` holds the text of a delta */
} BLOCKS[] = {
    [ANTHROPIC_TEXT] = {"text", "text_delta", "text"},
    [ANTHROPIC_THINKING] = {"thinking", "thinking_delta", "thinking"},
    [ANTHROPIC_TOOL_USE] = {"tool_use", "input_json_delta", "partial_json"},
};

static void write_signature(mr_buffer *out, const char *omitted, size_t length)
{
    mr_buffer signature = {0};
    mr_buffer_append_string(&signature, ANTHROPIC_SIGNATURE);
    mr_buffer_append(&signature, omitted, length);
    api_flush_string(out, "signature", &signature);
    mr_buffer_release(&signature);
}

/* The fields of the current block: all of it in a whole response, and in a stream its start. */
static void write_block(api_generation *gen, const anthropic_response *response)
{
    mr_buffer *out = &gen->output;
    const mr_buffer *text = &response->text;
    api_write_field(out, "type", BLOCKS[response->block].type);
    if (response->block == ANTHROPIC_TEXT) {
        api_write_text(out, "text", text->data, text->length);
    } else if (response->block == ANTHROPIC_THINKING) {
        size_t omitted = response->omit_thinking ? text->length : 0;
        api_write_text(out, "thinking", text->data, text->length - omitted);
        if (gen->stream)
            api_write_field(out, "signature", "");
        else
            write_signature(out, text->data, omitted);
    } else {
        api_write_key(out, "id");
        mr_buffer_printf(out, "\"toolu_%016" PRIx64 "\"",
                         mr_mix(gen->random + 1 + response->index));
        api_write_text(out, "name", response->name.data, response->name.length);
        api_write_key(out, "input");
        mr_buffer_append_string(out, gen->stream ? "{}" : text->data);
    }
    close_object(out);
}

static void begin_block_event(api_generation *gen, const char *type)
{
    const anthropic_response *response = gen->state;
    api_begin_event(&gen->output, type);
    api_write_int(&gen->output, "index", response->index);
}

static void begin_delta(api_generation *gen, const char *type)
{
    begin_block_event(gen, "content_block_delta");
    open_object(&gen->output, "delta");
    api_write_field(&gen->output, "type", type);
}

static void end_delta(api_generation *gen)
{
    close_object(&gen->output);
    api_end_event(&gen->output);
}

static bool is_complete_object(api_generation *gen, const mr_buffer *text)
{
    json_t *value;
    if (mr_json_parse(&value, text->data, text->length, "", 0, NULL) == MR_ERR_MEMORY)
        http_fail_memory(&gen->error);
    bool is_object = json_is_object(value);
    json_decref(value);
    return is_object;
}

/* A whole response leaves out a call that was cut off, since its "input" must be an object. */
static void end_block(api_generation *gen, anthropic_response *response)
{
    mr_buffer *out = &gen->output;
    if (response->text.failed || response->name.failed) http_fail_memory(&gen->error);
    if (!response->block || gen->error.status) return;
    bool is_cut =
        response->block == ANTHROPIC_TOOL_USE && !is_complete_object(gen, &response->text);
    response->has_cut_call |= is_cut;

    if (gen->stream) {
        if (response->block == ANTHROPIC_THINKING) {
            begin_delta(gen, "signature_delta");
            write_signature(out, response->text.data, response->text.length);
            end_delta(gen);
        }
        begin_block_event(gen, "content_block_stop");
        api_end_event(out);
    } else if (!is_cut) {
        api_write_comma(out);
        mr_buffer_append_byte(out, '{');
        write_block(gen, response);
    }
    mr_buffer_truncate(&response->text, 0);
    mr_buffer_truncate(&response->name, 0);
    response->block = ANTHROPIC_NO_BLOCK;
    response->index++;
}

/* Omitted thinking still has its deltas, empty, so that clients see the stream advance. */
static void add_text(api_generation *gen, anthropic_response *response, const char *text,
                     size_t length)
{
    bool is_omitted = response->block == ANTHROPIC_THINKING && response->omit_thinking;
    if (!gen->stream || is_omitted || response->block == ANTHROPIC_TOOL_USE)
        mr_buffer_append(&response->text, text, length);
    if (!gen->stream || gen->error.status) return;
    begin_delta(gen, BLOCKS[response->block].delta_type);
    api_write_text(&gen->output, BLOCKS[response->block].key, text, is_omitted ? 0 : length);
    end_delta(gen);
}

/* `name` is that of a call's tool. */
static void begin_block(api_generation *gen, anthropic_response *response, anthropic_block block,
                        const char *name, size_t length)
{
    end_block(gen, response);
    response->block = block;
    mr_buffer_append(&response->name, name, length);
    if (response->name.failed) http_fail_memory(&gen->error);
    if (!gen->stream || gen->error.status) return;
    begin_block_event(gen, "content_block_start");
    open_object(&gen->output, "content_block");
    write_block(gen, response);
    api_end_event(&gen->output);
}

/* ---- The message ----------------------------------------------------------------------------- */

static void write_usage(api_generation *gen)
{
    mr_buffer *out = &gen->output;
    open_object(out, "usage");
    api_write_int(out, "input_tokens", gen->usage.prompt - gen->usage.cached);
    api_write_int(out, "cache_creation_input_tokens", 0);
    api_write_int(out, "cache_read_input_tokens", gen->usage.cached);
    api_write_int(out, "output_tokens", gen->usage.generated);
    open_object(out, "output_tokens_details");
    api_write_int(out, "thinking_tokens", gen->choices->n_reasoning);
    mr_buffer_append_string(out, "}}");
}

/* The model's own stop strings end a turn as its end tokens do. */
static bool is_stop_sequence(const anthropic_response *response, const char *stop)
{
    for (size_t i = 0; stop && i < json_array_size(response->stop_sequences); i++)
        if (!strcmp(stop, json_string_value(json_array_get(response->stop_sequences, i))))
            return true;
    return false;
}

/* Clients run the calls of a reply whose reason is "tool_use", so one with half a call never has
 * that reason, whatever ended it. */
static void write_stop_reason(api_generation *gen, const anthropic_response *response)
{
    static const char *const REASONS[] = {[API_FINISH_STOP] = "end_turn",
                                          [API_FINISH_LENGTH] = "max_tokens",
                                          [API_FINISH_TOOL_CALLS] = "tool_use"};
    const api_choice *choice = gen->choices;
    api_finish finish = response->has_cut_call ? API_FINISH_LENGTH : choice->finish;
    bool matched = finish == API_FINISH_STOP && is_stop_sequence(response, choice->stop);
    api_write_field(&gen->output, "stop_reason", matched ? "stop_sequence" : REASONS[finish]);
    api_write_field(&gen->output, "stop_sequence", matched ? choice->stop : NULL);
}

/* Ends the "content" that begin_message() opened, and the message around it. */
static void close_message(api_generation *gen, const anthropic_response *response)
{
    mr_buffer_append_byte(&gen->output, ']');
    write_stop_reason(gen, response);
    write_usage(gen);
    close_object(&gen->output);
}

static void begin_message(api_generation *gen, const anthropic_response *response)
{
    mr_buffer *out = &gen->output;
    if (gen->stream) {
        api_begin_event(out, "message_start");
        api_write_key(out, "message");
    }
    mr_buffer_printf(out, "{\"id\":\"%s\",\"type\":\"message\",\"role\":\"assistant\"", gen->id);
    api_write_field(out, "model", gen->server->options.names[0]);
    mr_buffer_append_string(out, ",\"content\":[");
    if (!gen->stream) return;
    close_message(gen, response);
    api_end_event(out);
}

static void end_stream(api_generation *gen, const anthropic_response *response)
{
    mr_buffer *out = &gen->output;
    if (gen->error.status) {
        api_begin_event(out, "error");
        write_error_field(out, &gen->error);
    } else {
        api_begin_event(out, "message_delta");
        open_object(out, "delta");
        write_stop_reason(gen, response);
        close_object(out);
        write_usage(gen);
        api_end_event(out);
        api_begin_event(out, "message_stop");
    }
    api_end_event(out);
}

void anthropic_on_event(api_generation *gen, const api_event *event)
{
    anthropic_response *response = gen->state;
    if (gen->error.status && event->kind != API_EVENT_END) return;
    anthropic_block block = event->kind == API_EVENT_CONTENT ? ANTHROPIC_TEXT : ANTHROPIC_THINKING;
    switch (event->kind) {
    case API_EVENT_START: begin_message(gen, response); break;
    case API_EVENT_CONTENT:
    case API_EVENT_REASONING:
        if (response->block != block) begin_block(gen, response, block, "", 0);
        add_text(gen, response, event->text, event->length);
        break;
    case API_EVENT_CALL:
        begin_block(gen, response, ANTHROPIC_TOOL_USE, event->text, event->length);
        add_text(gen, response, "", 0); /* every block has a delta, even a call that ends here */
        break;
    case API_EVENT_ARGUMENTS: add_text(gen, response, event->text, event->length); break;
    case API_EVENT_IDLE:
        api_begin_event(&gen->output, "ping");
        api_end_event(&gen->output);
        break;
    case API_EVENT_FINISH: end_block(gen, response); break;
    case API_EVENT_END:
        gen->stream ? end_stream(gen, response) : close_message(gen, response);
        break;
    default: break;
    }
}

void anthropic_release(api_generation *gen)
{
    anthropic_response *response = gen->state;
    json_decref(response->stop_sequences);
    mr_buffer_release(&response->text);
    mr_buffer_release(&response->name);
}
