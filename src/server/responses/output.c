#include "server/responses/output.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/numbers.h"
#include "server/json_writer.h"

struct responses_item_type {
    const char *name, *id_prefix;
    const char *fields;       /* that every such item has, as JSON */
    const char *text_key;     /* the field that holds the text, in the item or in its part */
    const char *part;         /* how its one content part begins, or NULL for a call */
    const char *delta, *done; /* the events that bring its text, or NULL */
};

static const responses_item_type MESSAGE = {
    "message",
    "msg",
    .fields = ",\"role\":\"assistant\"",
    .text_key = "text",
    .part = "{\"type\":\"output_text\",\"annotations\":[],\"logprobs\":[]",
    .delta = "response.output_text.delta",
    .done = "response.output_text.done",
};

static const responses_item_type REASONING = {
    "reasoning",
    "rs",
    .fields = ",\"summary\":[]",
    .text_key = "text",
    .part = "{\"type\":\"reasoning_text\"",
    .delta = "response.reasoning_text.delta",
    .done = "response.reasoning_text.done",
};

static const responses_item_type CALLS[] = {
    [RESPONSES_FUNCTION] = {"function_call", "fc", .fields = "", .text_key = "arguments",
                            .delta = "response.function_call_arguments.delta",
                            .done = "response.function_call_arguments.done"},
    [RESPONSES_CUSTOM] = {"custom_tool_call", "ctc", .fields = "", .text_key = "input",
                          .delta = "response.custom_tool_call_input.delta",
                          .done = "response.custom_tool_call_input.done"},
    [RESPONSES_TOOL_SEARCH] = {"tool_search_call", "tsc", .fields = ",\"execution\":\"client\"",
                               .text_key = "arguments"},
};

typedef enum item_status { IN_PROGRESS, COMPLETED, INCOMPLETE } item_status;

/* ---- The open item as JSON ------------------------------------------------------------------- */

static void write_text(mr_buffer *out, const responses_output *output)
{
    api_write_text(out, output->type->text_key, output->text.data, output->text.length);
}

static void write_part(mr_buffer *out, const responses_output *output)
{
    mr_buffer_append_string(out, output->type->part);
    write_text(out, output);
    mr_buffer_append_byte(out, '}');
}

/* A search's arguments are an object; but those that were cut off can only be text. */
static void write_search_arguments(mr_buffer *out, const responses_output *output)
{
    const mr_buffer *text = &output->text;
    json_t *object;
    mr_status status = text->length ? mr_json_decode(&object, text->data, text->length, "", 0, NULL)
                                    : mr_json_argument(&object, "{}", "", NULL);
    out->failed |= status == MR_ERR_MEMORY;
    if (object)
        api_write_value(out, output->type->text_key, object);
    else
        write_text(out, output);
    json_decref(object);
}

static void write_item(mr_buffer *out, const responses_output *output, item_status status)
{
    static const char *const STATUSES[] = {"in_progress", "completed", "incomplete"};
    const responses_item_type *type = output->type;
    mr_buffer_printf(out, "{\"id\":\"%s\",\"type\":\"%s\",\"status\":\"%s\"%s", output->id,
                     type->name, STATUSES[status], type->fields);
    if (type->part) {
        mr_buffer_append_string(out, ",\"content\":[");
        if (status != IN_PROGRESS) write_part(out, output);
        mr_buffer_append_byte(out, ']');
    } else {
        api_write_comma(out);
        mr_buffer_append(out, output->fields.data, output->fields.length);
        (type == &CALLS[RESPONSES_TOOL_SEARCH] ? write_search_arguments : write_text)(out, output);
    }
    mr_buffer_append_byte(out, '}');
}

/* ---- Its events ------------------------------------------------------------------------------ */

void responses_begin_event(responses_output *output, const char *type)
{
    api_begin_event(&output->gen->output, type);
    api_write_int(&output->gen->output, "sequence_number", output->n_events++);
}

static void send_item(responses_output *output, const char *event, item_status status)
{
    mr_buffer *out = &output->gen->output;
    if (!output->gen->stream) return;
    responses_begin_event(output, event);
    api_write_int(out, "output_index", output->n_items);
    api_write_key(out, "item");
    write_item(out, output, status);
    api_end_event(out);
}

static void begin_inner_event(responses_output *output, const char *event)
{
    mr_buffer *out = &output->gen->output;
    responses_begin_event(output, event);
    api_write_int(out, "output_index", output->n_items);
    api_write_field(out, "item_id", output->id);
    if (output->type->part) api_write_int(out, "content_index", 0);
}

static void send_part(responses_output *output, const char *event)
{
    mr_buffer *out = &output->gen->output;
    if (!output->gen->stream || !output->type->part) return;
    begin_inner_event(output, event);
    api_write_key(out, "part");
    write_part(out, output);
    api_end_event(out);
}

/* Sends the item's text from the offset `start` on. */
static void send_text(responses_output *output, const char *event, const char *key, size_t start)
{
    mr_buffer *out = &output->gen->output;
    const mr_buffer *text = &output->text;
    if (!output->gen->stream || !event) return;
    begin_inner_event(output, event);
    api_write_text(out, key, text->length ? text->data + start : "", text->length - start);
    if (output->type == &MESSAGE) mr_buffer_append_string(out, ",\"logprobs\":[]");
    api_end_event(out);
}

static void send_delta(responses_output *output, size_t start)
{
    if (output->text.length > start) send_text(output, output->type->delta, "delta", start);
}

/* ---- Opening and closing --------------------------------------------------------------------- */

bool responses_output_has_failed(const responses_output *output)
{
    return output->items.failed || output->fields.failed || output->text.failed;
}

static uint64_t random_id(const responses_output *output)
{
    return mr_mix(mr_mix(output->gen->random + 1) + output->n_items);
}

/* Clients act on an item when it is done, so one that lost text to a lack of memory stays open. */
static void close_item(responses_output *output, item_status status)
{
    if (!output->type) return;
    if (output->type == &CALLS[RESPONSES_CUSTOM]) {
        size_t start = output->text.length;
        responses_custom_input_finish(&output->text, &output->custom, status == INCOMPLETE);
        send_delta(output, start);
    }
    if (responses_output_has_failed(output)) return;
    send_text(output, output->type->done, output->type->text_key, 0);
    send_part(output, "response.content_part.done");
    send_item(output, "response.output_item.done", status);
    api_write_comma(&output->items);
    write_item(&output->items, output, status);
    output->n_items++;
    output->type = NULL;
    mr_buffer_truncate(&output->fields, 0);
    mr_buffer_truncate(&output->text, 0);
}

static void open_item(responses_output *output, const responses_item_type *type)
{
    if (responses_output_has_failed(output)) return;
    output->type = type;
    output->has_answer |= type != &REASONING;
    snprintf(output->id, sizeof output->id, "%s_%016" PRIx64, type->id_prefix, random_id(output));
    send_item(output, "response.output_item.added", IN_PROGRESS);
    send_part(output, "response.content_part.added");
}

static void add_text(responses_output *output, const responses_item_type *type, const char *text,
                     size_t length)
{
    if (output->type != type) {
        close_item(output, COMPLETED);
        open_item(output, type);
    }
    if (responses_output_has_failed(output)) return;
    size_t start = output->text.length;
    if (type == &CALLS[RESPONSES_CUSTOM])
        responses_custom_input_feed(&output->text, &output->custom, text, length);
    else
        mr_buffer_append(&output->text, text, length);
    send_delta(output, start);
}

void responses_output_add_content(responses_output *output, const char *text, size_t length)
{
    add_text(output, &MESSAGE, text, length);
}

void responses_output_add_reasoning(responses_output *output, const char *text, size_t length)
{
    add_text(output, &REASONING, text, length);
}

void responses_output_add_arguments(responses_output *output, const char *text, size_t length)
{
    add_text(output, output->type, text, length);
}

void responses_output_add_call(responses_output *output, responses_tool tool, const char *name,
                               size_t length)
{
    close_item(output, COMPLETED);
    mr_buffer *fields = &output->fields;
    /* Nine letters and digits, as in chat completions: Mistral's templates take no other id. */
    mr_buffer_printf(fields, "\"call_id\":\"c%08" PRIx32 "\"", (uint32_t)random_id(output));
    if (!tool.name)
        api_write_text(fields, "name", name, length);
    else if (tool.kind != RESPONSES_TOOL_SEARCH)
        api_write_field(fields, "name", tool.name);
    if (tool.namespace) api_write_field(fields, "namespace", tool.namespace);
    open_item(output, &CALLS[tool.kind]);
}

void responses_output_finish(responses_output *output, bool is_cut)
{
    /* An agent that gets neither a message nor a call asks again, so an empty answer is an item. */
    if (!output->has_answer && !is_cut) responses_output_add_content(output, "", 0);
    close_item(output, is_cut ? INCOMPLETE : COMPLETED);
}

void responses_output_write(mr_buffer *out, const responses_output *output)
{
    mr_buffer_append_string(out, ",\"output\":[");
    if (!responses_output_has_failed(output)) {
        mr_buffer_append(out, output->items.data, output->items.length);
        if (output->type) {
            api_write_comma(out);
            write_item(out, output, INCOMPLETE);
        }
    }
    mr_buffer_append_byte(out, ']');
}

void responses_output_release(responses_output *output)
{
    mr_buffer_release(&output->items);
    mr_buffer_release(&output->fields);
    mr_buffer_release(&output->text);
    mr_buffer_release(&output->custom.arguments);
}
