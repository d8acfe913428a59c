#include "server/json_writer.h"

#include <inttypes.h>
#include <string.h>

#include "base/memory.h"

void api_write_comma(mr_buffer *out)
{
    if (out->length && !strchr("[{", out->data[out->length - 1])) mr_buffer_append_byte(out, ',');
}

void api_write_key(mr_buffer *out, const char *key)
{
    api_write_comma(out);
    mr_buffer_append_byte(out, '"');
    mr_buffer_append_string(out, key);
    mr_buffer_append_string(out, "\":");
}

void api_write_field(mr_buffer *out, const char *key, const char *text)
{
    api_write_key(out, key);
    if (text)
        mr_json_append_string(out, text, strlen(text));
    else
        mr_buffer_append_string(out, "null");
}

void api_write_text(mr_buffer *out, const char *key, const char *text, size_t length)
{
    api_write_key(out, key);
    mr_json_append_string(out, text, length);
}

void api_write_int(mr_buffer *out, const char *key, int64_t number)
{
    api_write_key(out, key);
    mr_buffer_printf(out, "%" PRId64, number);
}

/* As ASCII, because some clients split a stream at anything that Unicode calls a line's end. */
void api_write_value(mr_buffer *out, const char *key, const json_t *value)
{
    char *text = mr_json_print(value, JSON_COMPACT | JSON_ENSURE_ASCII);
    out->failed |= !text;
    api_write_key(out, key);
    if (text) mr_buffer_append_string(out, text);
    mr_free(text);
}

static void empty_into(mr_buffer *out, mr_buffer *source)
{
    out->failed |= source->failed;
    mr_buffer_truncate(source, 0);
}

void api_flush_string(mr_buffer *out, const char *key, mr_buffer *text)
{
    api_write_text(out, key, text->data, text->length);
    empty_into(out, text);
}

void api_flush_array(mr_buffer *out, const char *key, mr_buffer *items)
{
    api_write_key(out, key);
    mr_buffer_append_byte(out, '[');
    mr_buffer_append(out, items->data, items->length);
    mr_buffer_append_byte(out, ']');
    empty_into(out, items);
}

void api_begin_event(mr_buffer *out, const char *type)
{
    mr_buffer_printf(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

void api_end_event(mr_buffer *out)
{
    mr_buffer_append_string(out, "}\n\n");
}
