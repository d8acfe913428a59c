/* A borrowed view of bytes, like std::string_view. It may hold NULs, and need not end with one. */
#pragma once

#include <ctype.h>
#include <jansson.h>
#include <string.h>

#include "base/buffer.h"

typedef struct mr_slice {
    const char *data;
    size_t length;
} mr_slice;

static inline mr_slice mr_slice_of(const char *string)
{
    return (mr_slice){string, strlen(string)};
}

/* Valid until the buffer changes. */
static inline mr_slice mr_slice_buffer(const mr_buffer *buffer)
{
    return (mr_slice){buffer->data ? buffer->data : "", buffer->length};
}

/* The bytes of a JSON string; empty for any other value, and for NULL. */
static inline mr_slice mr_json_slice(const json_t *value)
{
    const char *text = json_string_value(value);
    return (mr_slice){text ? text : "", json_string_length(value)};
}

static inline mr_slice mr_slice_part(mr_slice slice, size_t start, size_t end)
{
    return (mr_slice){slice.data + start, end - start};
}

static inline bool mr_slice_starts(mr_slice slice, mr_slice prefix)
{
    return slice.length >= prefix.length && memcmp(slice.data, prefix.data, prefix.length) == 0;
}

static inline bool mr_slice_ends(mr_slice slice, mr_slice suffix)
{
    return slice.length >= suffix.length &&
           memcmp(slice.data + slice.length - suffix.length, suffix.data, suffix.length) == 0;
}

static inline bool mr_slice_equal(mr_slice a, mr_slice b)
{
    return a.length == b.length && mr_slice_starts(a, b);
}

static inline bool mr_slice_is(mr_slice slice, const char *word)
{
    return mr_slice_equal(slice, mr_slice_of(word));
}

/* Without the ASCII white space at its ends. */
static inline mr_slice mr_slice_trim(mr_slice slice)
{
    while (slice.length && isspace((unsigned char)slice.data[0])) slice.data++, slice.length--;
    while (slice.length && isspace((unsigned char)slice.data[slice.length - 1])) slice.length--;
    return slice;
}

static inline void mr_slice_append(mr_buffer *out, mr_slice slice)
{
    mr_buffer_append(out, slice.data, slice.length);
}

/* Appends `text` with `to` in place of each `from`, which is not empty. */
static inline void mr_slice_append_replacing(mr_buffer *out, mr_slice text, mr_slice from,
                                             mr_slice to)
{
    for (const char *hit; (hit = memmem(text.data, text.length, from.data, from.length));) {
        mr_buffer_append(out, text.data, hit - text.data);
        mr_slice_append(out, to);
        text = mr_slice_part(text, hit - text.data + from.length, text.length);
    }
    mr_slice_append(out, text);
}
