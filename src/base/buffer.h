/* A growable byte string, always NUL-terminated. A zeroed buffer is empty. Running out of memory
 * sets `failed` and makes later appends do nothing, so one check at the end is enough. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct mr_buffer {
    char *data; /* NULL until the first append */
    size_t length, capacity;
    bool failed;
} mr_buffer;

void mr_buffer_append(mr_buffer *buffer, const void *data, size_t length);
void mr_buffer_append_string(mr_buffer *buffer, const char *string);
void mr_buffer_append_byte(mr_buffer *buffer, char byte);
void mr_buffer_printf(mr_buffer *buffer, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

void mr_buffer_truncate(mr_buffer *buffer, size_t length);
void mr_buffer_drop_front(mr_buffer *buffer, size_t length);

/* Empties the buffer and gives its bytes to the caller, or NULL if it failed. */
char *mr_buffer_take(mr_buffer *buffer);
void mr_buffer_release(mr_buffer *buffer);

/* A formatted string for mr_free(), or NULL. */
char *mr_format(const char *format, ...) __attribute__((format(printf, 1, 2)));
