/* A cursor for parsing a streamed reply that may be incomplete.
 *
 * Any operation that looks at the end of the text sets `hit_end`. Unless the reply has ended, a
 * parse that hit the end is discarded, and repeated when more text arrives. So no result depends on
 * where the stream was split, and the parsing functions are written as if they had the whole
 * text. */
#pragma once

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

#include "text/slice.h"

typedef struct mr_cursor {
    const char *at, *end;
    bool hit_end;
} mr_cursor;

/* The next byte, or -1 at the end. */
static inline int cursor_peek(mr_cursor *in)
{
    in->hit_end |= in->at == in->end;
    return in->at < in->end ? (unsigned char)*in->at : -1;
}

static inline void cursor_skip_space(mr_cursor *in)
{
    while (isspace(cursor_peek(in))) in->at++;
}

/* Whether the rest of the text is a proper prefix of `marker`. */
static inline bool cursor_ends_within(const mr_cursor *in, mr_slice marker)
{
    size_t left = in->end - in->at;
    return left < marker.length && !memcmp(in->at, marker.data, left);
}

static inline bool cursor_take_slice(mr_cursor *in, mr_slice marker)
{
    in->hit_end |= cursor_ends_within(in, marker);
    if ((size_t)(in->end - in->at) < marker.length ||
        memcmp(in->at, marker.data, marker.length) != 0)
        return false;
    in->at += marker.length;
    return true;
}

/* Moves over `marker` if it is next. NULL is never next. */
static inline bool cursor_take(mr_cursor *in, const char *marker)
{
    return marker && cursor_take_slice(in, mr_slice_of(marker));
}

/* Moves over whitespace and then `marker`, which must be there unless it is NULL. */
static inline bool cursor_expect(mr_cursor *in, const char *marker)
{
    if (!marker) return true;
    cursor_skip_space(in);
    return cursor_take(in, marker);
}

/* Moves up to the next `marker`, or to the end if there is none. */
static inline bool cursor_seek(mr_cursor *in, const char *marker)
{
    const char *found = memmem(in->at, in->end - in->at, marker, strlen(marker));
    in->at = found ? found : in->end;
    in->hit_end |= !found;
    return found;
}

/* Moves over printable bytes that are not among `stops`, and gives them. */
static inline mr_slice cursor_take_word(mr_cursor *in, const char *stops)
{
    const char *start = in->at;
    while (cursor_peek(in) >= ' ' && !strchr(stops, *in->at)) in->at++;
    return (mr_slice){start, in->at - start};
}
