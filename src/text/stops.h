/* Stop-string matching for streamed text. Text is passed on up to the first stop string, and a tail
 * that could still become one is held back. "First" means the match that ends earliest, and the
 * longest of those, so the result does not depend on how the stream is split into chunks. */
#pragma once

#include "base/memory.h"
#include "text/slice.h"

/* A zeroed struct has no stop strings. */
typedef struct mr_stops {
    struct mr_stop *items;
    size_t count;
    mr_arena arena;
    mr_buffer held; /* withheld text: a prefix of some stop string */
    mr_slice match; /* the stop string that mr_stops_filter() last found */
} mr_stops;

/* Refuses a string that is NULL, empty or not UTF-8. */
mr_status mr_stops_check(const char *const *strings, size_t count, mr_error *err);

/* Copies `strings`, which must have passed mr_stops_check(). Returns false when memory runs out. */
bool mr_stops_init(mr_stops *stops, const char *const *strings, size_t count);
void mr_stops_release(mr_stops *stops);

/* Replaces `text`, the next chunk of the reply, with the part that can be emitted now. Returns
 * whether the chunk completed a stop string. Unless `armed`, complete matches are ignored. */
bool mr_stops_filter(mr_buffer *text, mr_stops *stops, bool armed);

/* Appends the withheld text and resets the matcher. For text that ends without a stop string. */
void mr_stops_flush(mr_buffer *text, mr_stops *stops);

/* The stop string that equals `marker` once its surrounding whitespace is trimmed; else empty. */
mr_slice mr_stops_find(const mr_stops *stops, mr_slice marker);

/* Whether `text` is a substring of some stop string. */
bool mr_stops_mention(const mr_stops *stops, mr_slice text);
