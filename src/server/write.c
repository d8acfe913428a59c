#include "server/write.h"

#include <string.h>

#include "base/utf8.h"

void api_write_string(mr_buffer *out, const char *text, size_t length)
{
    static const char SHORT[] = {
        ['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't', ['"'] = '"', ['\\'] = '\\'};
    mr_buffer_append_byte(out, '"');
    for (size_t at = 0, used; at < length; at += used) {
        int32_t code;
        used = mr_utf8_read(&code, text + at, length - at);
        /* Some clients split a stream at anything that Unicode calls the end of a line. */
        bool ends_line = code == 0x85 || code == 0x2028 || code == 0x2029;
        if (code < 0)
            mr_utf8_append(out, 0xFFFD);
        else if (code <= '\\' && SHORT[code])
            mr_buffer_append(out, (char[]){'\\', SHORT[code]}, 2);
        else if (code < ' ' || ends_line)
            mr_buffer_printf(out, "\\u%04x", code);
        else
            mr_buffer_append(out, text + at, used);
    }
    mr_buffer_append_byte(out, '"');
}

void api_write_text(mr_buffer *out, const char *text)
{
    if (text)
        api_write_string(out, text, strlen(text));
    else
        mr_buffer_append_string(out, "null");
}

void api_write_comma(mr_buffer *out)
{
    if (out->length && !strchr("[{", out->data[out->length - 1])) mr_buffer_append_byte(out, ',');
}

void api_write_key(mr_buffer *out, const char *key)
{
    api_write_comma(out);
    api_write_text(out, key);
    mr_buffer_append_byte(out, ':');
}

static void empty_into(mr_buffer *out, mr_buffer *source)
{
    out->failed |= source->failed;
    mr_buffer_truncate(source, 0);
}

void api_flush_string(mr_buffer *out, const char *key, mr_buffer *text)
{
    api_write_key(out, key);
    api_write_string(out, text->data, text->length);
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

void api_write_ids(mr_buffer *out, const int32_t *ids, size_t count)
{
    mr_buffer_append_byte(out, '[');
    for (size_t i = 0; i < count; i++) mr_buffer_printf(out, i ? ",%d" : "%d", ids[i]);
    mr_buffer_append_byte(out, ']');
}
