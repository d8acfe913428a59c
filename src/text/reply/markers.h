/* Questions about the markers of a call that several readers ask. */
#pragma once

#include "text/reply/cursor.h"
#include "text/reply/syntax.h"

/* The last marker of a call, or NULL if the syntax has none. */
static inline const char *mr_call_closer(const mr_call_syntax *syntax)
{
    return syntax->close ? syntax->close : syntax->arguments_close;
}

/* Whether a call's arguments can go no further, because after any whitespace there is a marker that
 * closes the call or opens the next, or the model has ended its turn. */
bool mr_sees_call_end(mr_cursor *in, const mr_call_syntax *syntax);

/* Moves over the marker that opens a call or a group of calls. */
bool mr_take_opener(mr_cursor *in, const mr_call_syntax *syntax);

/* Moves over a marker that ends a message, or over one that begins a header. */
bool mr_take_message_end(mr_cursor *in, const mr_message_syntax *messages);
bool mr_take_header_start(mr_cursor *in, const mr_message_syntax *messages);

/* Whether a special token is part of some marker inside a call, or after it. */
bool mr_is_call_marker(const mr_call_syntax *syntax, mr_slice token);
