#include "base/buffer.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

static bool make_room(mr_buffer *buffer, size_t length)
{
    if (!buffer->failed)
        buffer->failed = !mr_reserve(&buffer->data, &buffer->capacity, buffer->length + length + 1);
    return !buffer->failed;
}

void mr_buffer_append(mr_buffer *buffer, const void *data, size_t length)
{
    if (!make_room(buffer, length)) return;
    if (length) memcpy(buffer->data + buffer->length, data, length);
    buffer->length += length;
    buffer->data[buffer->length] = '\0';
}

void mr_buffer_append_string(mr_buffer *buffer, const char *string)
{
    mr_buffer_append(buffer, string, strlen(string));
}

void mr_buffer_append_byte(mr_buffer *buffer, char byte)
{
    mr_buffer_append(buffer, &byte, 1);
}

static void append_formatted(mr_buffer *buffer, const char *format, va_list arguments)
{
    va_list counting;
    va_copy(counting, arguments);
    int length = vsnprintf(NULL, 0, format, counting);
    va_end(counting);
    if (length < 0) buffer->failed = true;
    if (make_room(buffer, length))
        buffer->length += vsnprintf(buffer->data + buffer->length, length + 1, format, arguments);
}

void mr_buffer_printf(mr_buffer *buffer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    append_formatted(buffer, format, arguments);
    va_end(arguments);
}

void mr_buffer_truncate(mr_buffer *buffer, size_t length)
{
    assert(length <= buffer->length);
    buffer->length = length;
    if (buffer->data) buffer->data[length] = '\0';
}

void mr_buffer_drop_front(mr_buffer *buffer, size_t length)
{
    assert(length <= buffer->length);
    buffer->length -= length;
    if (buffer->data) memmove(buffer->data, buffer->data + length, buffer->length + 1);
}

char *mr_buffer_take(mr_buffer *buffer)
{
    mr_buffer_append(buffer, "", 0);
    char *data = buffer->failed ? NULL : buffer->data;
    if (data) buffer->data = NULL;
    mr_buffer_release(buffer);
    return data;
}

void mr_buffer_release(mr_buffer *buffer)
{
    mr_free(buffer->data);
    *buffer = (mr_buffer){0};
}

char *mr_format(const char *format, ...)
{
    mr_buffer buffer = {0};
    va_list arguments;
    va_start(arguments, format);
    append_formatted(&buffer, format, arguments);
    va_end(arguments);
    return mr_buffer_take(&buffer);
}
