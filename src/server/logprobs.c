#include "server/logprobs.h"

#include <stdio.h>
#include <string.h>

#include "base/utf8.h"
#include "server/write.h"

static const float LOWEST_LOGPROB = -9999; /* JSON has no infinity */

typedef struct spelling {
    const char *bytes;
    size_t length;
} spelling;

/* Empty for a token that the tokenizer lacks, and when there is no tokenizer. */
static spelling spelling_of(mr_model *model, int32_t token)
{
    spelling found;
    mr_model_token_bytes(&found.bytes, &found.length, model, token, NULL);
    return found;
}

static void write_value(mr_buffer *out, float logprob)
{
    mr_buffer_printf(out, "%#.9g", logprob > LOWEST_LOGPROB ? logprob : LOWEST_LOGPROB);
}

/* With `exact`, part of a character is written as OpenAI does, as bytes:\xe2\x80. */
static void write_token(mr_buffer *out, mr_model *model, int32_t token, bool exact)
{
    spelling name = spelling_of(model, token);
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

/* An object that is still open. */
static void begin_entry(mr_buffer *out, mr_model *model, mr_token_value entry)
{
    api_write_comma(out);
    mr_buffer_append_string(out, "{\"token\":");
    write_token(out, model, entry.token, false);
    api_write_key(out, "logprob");
    write_value(out, entry.value);
    mr_buffer_append_string(out, ",\"bytes\":[");
    spelling name = spelling_of(model, entry.token);
    for (size_t i = 0; i < name.length; i++)
        mr_buffer_printf(out, i ? ",%d" : "%d", (uint8_t)name.bytes[i]);
    mr_buffer_append_byte(out, ']');
}

void api_logprobs_add_chat(api_logprobs *logprobs, mr_model *model, const mr_event *event)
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

void api_logprobs_flush_chat(mr_buffer *out, api_logprobs *logprobs)
{
    mr_buffer_append_byte(out, '{');
    api_flush_array(out, "content", &logprobs->values);
    mr_buffer_append_string(out, ",\"refusal\":null}");
}

/* Whether one of the first `count` alternatives would have the same key as `token`. */
static bool is_listed(mr_model *model, const mr_event *event, int32_t count, int32_t token)
{
    spelling name = spelling_of(model, token);
    for (int32_t i = 0; i < count; i++) {
        spelling other = spelling_of(model, event->top[i].token);
        if (event->top[i].token == token || (name.length && name.length == other.length &&
                                             !memcmp(name.bytes, other.bytes, name.length)))
            return true;
    }
    return false;
}

/* The likeliest, and the token itself if it is not among them. */
static void write_alternatives(mr_buffer *out, mr_model *model, const mr_event *event)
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

void api_logprobs_add_plain(api_logprobs *logprobs, mr_model *model, const mr_event *event)
{
    api_write_comma(&logprobs->tokens);
    write_token(&logprobs->tokens, model, event->token, true);
    api_write_comma(&logprobs->offsets);
    mr_buffer_printf(&logprobs->offsets, "%zu", logprobs->offset);
    spelling name = spelling_of(model, event->token);
    logprobs->offset += mr_utf8_count(name.bytes, name.length);

    api_write_comma(&logprobs->values);
    api_write_comma(&logprobs->alternatives);
    if (event->kind == MR_EVENT_NONE) {
        api_write_text(&logprobs->values, NULL);
        api_write_text(&logprobs->alternatives, NULL);
    } else {
        write_value(&logprobs->values, event->logprob);
        write_alternatives(&logprobs->alternatives, model, event);
    }
}

void api_logprobs_flush_plain(mr_buffer *out, api_logprobs *logprobs)
{
    mr_buffer_append_byte(out, '{');
    api_flush_array(out, "tokens", &logprobs->tokens);
    api_flush_array(out, "token_logprobs", &logprobs->values);
    api_flush_array(out, "top_logprobs", &logprobs->alternatives);
    api_flush_array(out, "text_offset", &logprobs->offsets);
    mr_buffer_append_byte(out, '}');
}

void api_logprobs_release(api_logprobs *logprobs)
{
    mr_buffer_release(&logprobs->values);
    mr_buffer_release(&logprobs->tokens);
    mr_buffer_release(&logprobs->alternatives);
    mr_buffer_release(&logprobs->offsets);
}
