#include "base/utf8.h"

size_t mr_utf8_read(int32_t *code, const char *text, size_t length)
{
    const uint8_t *bytes = (const uint8_t *)text;
    uint8_t lead = bytes[0];
    *code = lead < 0x80 ? lead : MR_UTF8_INVALID;
    if (lead < 0xC2 || lead > 0xF4) return 1;

    size_t width = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    /* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    int32_t value = lead & (0x7F >> width);
    for (size_t i = 1; i < width; i++, low = 0x80, high = 0xBF) {
        if (i == length) *code = MR_UTF8_UNFINISHED;
        if (i == length || bytes[i] < low || bytes[i] > high) return i;
        value = value << 6 | (bytes[i] & 0x3F);
    }
    *code = value;
    return width;
}

size_t mr_utf8_valid_length(const char *text, size_t length)
{
    size_t at = 0;
    while (at < length) {
        int32_t code;
        size_t width = mr_utf8_read(&code, text + at, length - at);
        if (code < 0) break;
        at += width;
    }
    return at;
}

size_t mr_utf8_count(const char *text, size_t length)
{
    size_t count = 0;
    for (size_t i = 0; i < length; i++) count += (text[i] & 0xC0) != 0x80;
    return count;
}

size_t mr_utf8_unfinished(const char *text, size_t length)
{
    for (size_t tail = 1; tail <= 3 && tail <= length; tail++) {
        int32_t code;
        mr_utf8_read(&code, text + length - tail, tail);
        if (code == MR_UTF8_UNFINISHED) return tail;
    }
    return 0;
}

void mr_utf8_append(mr_buffer *buffer, int32_t code)
{
    static const uint8_t LEADS[] = {0, 0, 0xC0, 0xE0, 0xF0};
    size_t width = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    uint8_t bytes[4];
    for (size_t i = width - 1; i > 0; i--, code >>= 6) bytes[i] = 0x80 | (code & 0x3F);
    bytes[0] = LEADS[width] | code;
    mr_buffer_append(buffer, bytes, width);
}

void mr_utf8_append_repaired(mr_buffer *buffer, const char *text, size_t length)
{
    for (size_t at = 0; at < length;) {
        size_t valid = mr_utf8_valid_length(text + at, length - at);
        mr_buffer_append(buffer, text + at, valid);
        at += valid;
        if (at == length) break;
        int32_t code;
        at += mr_utf8_read(&code, text + at, length - at);
        mr_utf8_append(buffer, 0xFFFD);
    }
}
