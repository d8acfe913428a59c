/* A cursor for parsing a streamed reply, one step at a time.
 *
 * Any operation that looks at the end of the text sets `hit_end`. If more text may come, a step
 * that hit the end must change nothing but the cursor, and is repeated when there is more. So no
 * result depends on where the stream was split. A step sees only so far ahead, which keeps the
 * repetitions linear in the reply; long text is taken in runs, which need no lookahead. */
#pragma once

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

#include "text/slice.h"

/* What comes after the text that a cursor sees. */
typedef enum mr_text_end {
    MR_END_UNEXPLAINED, /* the reply ends here, for a reason that the parser was not told */
    MR_END_OF_TURN,     /* the model ended it */
    MR_END_CUT,         /* a limit ended it */
    MR_END_OF_CHUNK,    /* more may come */
    MR_END_OF_WINDOW,   /* there is more, but it is too far ahead to matter */
} mr_text_end;

typedef struct mr_cursor {
    const char *at, *end;
    const char *reply; /* the start of the text that is still kept, */
    size_t n_dropped;  /* and the bytes of the reply before it */
    mr_text_end ending;
    bool hit_end;
} mr_cursor;

/* The outcome of one step. A step that fails has changed nothing but the cursor. */
typedef enum mr_progress { MR_PROGRESS_FAILED, MR_PROGRESS_MORE, MR_PROGRESS_DONE } mr_progress;

/* ---- Where the cursor is --------------------------------------------------------------------- */

static inline size_t cursor_offset(const mr_cursor *in)
{
    return in->n_dropped + (in->at - in->reply);
}

static inline void cursor_rewind(mr_cursor *in, size_t offset)
{
    in->at = in->reply + (offset - in->n_dropped);
}

static inline mr_slice cursor_since(const mr_cursor *in, const char *start)
{
    return (mr_slice){start, in->at - start};
}

/* Whether the step must be repeated with more text. */
static inline bool cursor_waits(const mr_cursor *in)
{
    return in->hit_end && in->ending == MR_END_OF_CHUNK;
}

/* Whether the step needed text that the reply does not have. */
static inline bool cursor_ran_out(const mr_cursor *in)
{
    return in->hit_end && in->ending != MR_END_OF_CHUNK && in->ending != MR_END_OF_WINDOW;
}

/* ---- Reading --------------------------------------------------------------------------------- */

/* The next byte, or -1 at the end. */
static inline int cursor_peek(mr_cursor *in)
{
    in->hit_end |= in->at == in->end;
    return in->at < in->end ? (unsigned char)*in->at : -1;
}

static inline bool cursor_sees_any(mr_cursor *in, const char *bytes)
{
    return cursor_peek(in) > 0 && strchr(bytes, *in->at);
}

static inline void cursor_skip_space(mr_cursor *in)
{
    while (isspace(cursor_peek(in))) in->at++;
}

static inline bool cursor_take_slice(mr_cursor *in, mr_slice marker)
{
    size_t left = in->end - in->at;
    if (memcmp(in->at, marker.data, left < marker.length ? left : marker.length) != 0) return false;
    in->hit_end |= left < marker.length;
    if (left < marker.length) return false;
    in->at += marker.length;
    return true;
}

/* Moves over `marker` if it is next. NULL is never next. */
static inline bool cursor_take(mr_cursor *in, const char *marker)
{
    return marker && cursor_take_slice(in, mr_slice_of(marker));
}

/* The same, after any whitespace. Without the marker, the whitespace stays too. */
static inline bool cursor_take_spaced(mr_cursor *in, const char *marker)
{
    const char *start = in->at;
    if (marker) cursor_skip_space(in);
    if (cursor_take(in, marker)) return true;
    in->at = start;
    return false;
}

/* The same for a marker that a syntax need not have: NULL is always there. */
static inline bool cursor_expect(mr_cursor *in, const char *marker)
{
    return !marker || cursor_take_spaced(in, marker);
}

/* Whether `marker` is next, after any whitespace. */
static inline bool cursor_sees(mr_cursor *in, const char *marker)
{
    const char *start = in->at;
    bool found = cursor_take_spaced(in, marker);
    in->at = start;
    return found;
}

/* Whether only whitespace is left of a reply that is not known to have been cut off. */
static inline bool cursor_sees_last(mr_cursor *in)
{
    const char *start = in->at;
    cursor_skip_space(in);
    bool last = in->at == in->end && cursor_ran_out(in) && in->ending != MR_END_CUT;
    in->at = start;
    return last;
}

/* Moves over printable bytes that are not among `stops`, and gives them. */
static inline mr_slice cursor_take_word(mr_cursor *in, const char *stops)
{
    const char *start = in->at;
    while (cursor_peek(in) >= ' ' && !strchr(stops, *in->at)) in->at++;
    return cursor_since(in, start);
}

/* Whether `byte` may be in the name of a tool that the model has made up, or in a bare key. */
static inline bool mr_is_name_byte(int byte)
{
    return byte > 0 && byte < 128 && (isalnum(byte) || strchr("_-.", byte));
}

static inline mr_slice cursor_take_name(mr_cursor *in)
{
    const char *start = in->at;
    while (mr_is_name_byte(cursor_peek(in))) in->at++;
    return cursor_since(in, start);
}

/* Moves over the next byte, which must be there, and on to the next of `stops` or to the end. */
static inline mr_slice cursor_take_run(mr_cursor *in, const char *stops)
{
    const char *start = in->at++;
    while (in->at < in->end && !strchr(stops, *in->at)) in->at++;
    return cursor_since(in, start);
}
