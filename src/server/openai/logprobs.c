#include "server/openai/logprobs.h"

#include <string.h>

#include "base/utf8.h"
#include "server/json_writer.h"

static const float LOWEST_LOGPROB = -9999; /* JSON has no infinity */

typedef struct token_bytes {
    const char *bytes;
    size_t length;
} token_bytes;

/* Empty for a token that the tokenizer lacks, and when there is no tokenizer. */
static token_bytes bytes_of(mr_model *model, int32_t token)
{
    token_bytes found;
    mr_model_token_bytes(&found.bytes, &found.length, model, token, NULL);
    return found;
}

static void write_value(mr_buffer *out, float logprob)
{
    mr_buffer_printf(out, "%#.9g", logprob > LOWEST_LOGPROB ? logprob : LOWEST_LOGPROB);
}

/* With `exact`, a token that is not valid UTF-8 is written as OpenAI does: bytes:\xe2\x80. */
static void write_token(mr_buffer *out, mr_model *model, int32_t token, bool exact)
{
    token_bytes name = bytes_of(model, token);
    if (!name.length) {
        mr_buffer_printf(out, "\"token_id:%d\"", token);
    } else if (exact && mr_utf8_valid_length(name.bytes, name.length) < name.length) {
        mr_buffer_append_string(out, "\"bytes:");
        for (size_t i = 0; i < name.length; i++)
            mr_buffer_printf(out, "\\\\x%02x", (uint8_t)name.bytes[i]);
        mr_buffer_append_byte(out, '"');
    } else {
        mr_json_append_string(out, name.bytes, name.length);
    }
}

/* Writes a chat's {"token", "logprob", "bytes"} without the closing brace. */
static void begin_entry(mr_buffer *out, mr_model *model, mr_token_value entry)
{
    api_write_comma(out);
    mr_buffer_append_string(out, "{\"token\":");
    write_token(out, model, entry.token, false);
    api_write_key(out, "logprob");
    write_value(out, entry.value);
    mr_buffer_append_string(out, ",\"bytes\":[");
    token_bytes name = bytes_of(model, entry.token);
    for (size_t i = 0; i < name.length; i++)
        mr_buffer_printf(out, i ? ",%d" : "%d", (uint8_t)name.bytes[i]);
    mr_buffer_append_byte(out, ']');
}

void openai_add_chat_logprobs(openai_logprobs *logprobs, mr_model *model, const mr_event *event)
{
    mr_buffer *out = &logprobs->values;
    begin_entry(out, model, (mr_token_value){event->token, event->logprob});
    mr_buffer_append_string(out, ",\"top_logprobs\":[");
    for (int32_t i = 0; i < event->n_top; i++) {
        begin_entry(out, model, event->top[i]);
        mr_buffer_append_byte(out, '}');
    }
    mr_buffer_append_string(out, "]}");
}

void openai_flush_chat_logprobs(mr_buffer *out, openai_logprobs *logprobs)
{
    mr_buffer_append_string(out, ",\"logprobs\":{");
    api_flush_array(out, "content", &logprobs->values);
    mr_buffer_append_string(out, ",\"refusal\":null}");
}

/* Whether one of the first `count` top tokens would have the same JSON key as `token`. */
static bool is_listed(mr_model *model, const mr_event *event, int32_t count, int32_t token)
{
    token_bytes name = bytes_of(model, token);
    for (int32_t i = 0; i < count; i++) {
        token_bytes other = bytes_of(model, event->top[i].token);
        if (event->top[i].token == token || (name.length && name.length == other.length &&
                                             !memcmp(name.bytes, other.bytes, name.length)))
            return true;
    }
    return false;
}

/* An item of a text completion's "top_logprobs": the likeliest tokens, and the actual token if it
 * is not among them. */
static void write_top_logprobs(mr_buffer *out, mr_model *model, const mr_event *event)
{
    mr_buffer_append_byte(out, '{');
    for (int32_t i = 0; i <= event->n_top; i++) {
        mr_token_value entry =
            i < event->n_top ? event->top[i] : (mr_token_value){event->token, event->logprob};
        if (is_listed(model, event, i, entry.token)) continue;
        api_write_comma(out);
        write_token(out, model, entry.token, true);
        mr_buffer_append_byte(out, ':');
        write_value(out, entry.value);
    }
    mr_buffer_append_byte(out, '}');
}

void openai_add_text_logprobs(openai_logprobs *logprobs, mr_model *model, const mr_event *event)
{
    api_write_comma(&logprobs->tokens);
    write_token(&logprobs->tokens, model, event->token, true);
    api_write_comma(&logprobs->offsets);
    mr_buffer_printf(&logprobs->offsets, "%zu", logprobs->offset);
    token_bytes name = bytes_of(model, event->token);
    logprobs->offset += mr_utf8_count(name.bytes, name.length);

    api_write_comma(&logprobs->values);
    api_write_comma(&logprobs->top);
    if (event->kind == MR_EVENT_NONE) {
        mr_buffer_append_string(&logprobs->values, "null");
        mr_buffer_append_string(&logprobs->top, "null");
    } else {
        write_value(&logprobs->values, event->logprob);
        write_top_logprobs(&logprobs->top, model, event);
    }
}

void openai_flush_text_logprobs(mr_buffer *out, openai_logprobs *logprobs)
{
    mr_buffer_append_string(out, ",\"logprobs\":{");
    api_flush_array(out, "tokens", &logprobs->tokens);
    api_flush_array(out, "token_logprobs", &logprobs->values);
    api_flush_array(out, "top_logprobs", &logprobs->top);
    api_flush_array(out, "text_offset", &logprobs->offsets);
    mr_buffer_append_byte(out, '}');
}

static void write_ranked(mr_buffer *out, mr_model *model, mr_token_value entry, int64_t rank)
{
    api_write_comma(out);
    mr_buffer_printf(out, "\"%d\":{\"logprob\":", entry.token);
    write_value(out, entry.value);
    api_write_int(out, "rank", rank);
    api_write_key(out, "decoded_token");
    write_token(out, model, entry.token, false);
    mr_buffer_append_byte(out, '}');
}

void openai_add_prompt_logprobs(mr_buffer *out, mr_model *model, const mr_event *event)
{
    int64_t rank = event->rank;
    for (int32_t i = 0; i < event->n_top; i++) /* so that tied tokens have a rank each */
        if (event->top[i].token == event->token) rank = i + 1;
    mr_buffer_append_string(out, ",{");
    write_ranked(out, model, (mr_token_value){event->token, event->logprob}, rank);
    for (int32_t i = 0; i < event->n_top; i++)
        if (event->top[i].token != event->token) write_ranked(out, model, event->top[i], i + 1);
    mr_buffer_append_byte(out, '}');
}
