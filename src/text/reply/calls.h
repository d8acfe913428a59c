/* Reading whole tool calls. A call is reported only once it is complete and well formed, so its
 * arguments are always a JSON object, and the text of a broken one can still become content. */
#pragma once

#include "text/reply/cursor.h"
#include "text/reply/syntax.h"

typedef struct mr_call_reader {
    const mr_call_syntax *syntax;
    json_t *tools;
    mr_buffer calls; /* what was read: names and arguments by turns, each terminated */
} mr_call_reader;

/* Reads what follows the syntax's `open`, up to the end of its `close`. A `bare` call had no
 * `open`, and could be ordinary JSON: it must name one of the tools, and have arguments. */
bool mr_read_calls(mr_call_reader *reader, mr_cursor *in, bool bare);

/* The header of a harmony message, which ends with <|message|>. */
typedef struct mr_harmony_header {
    bool is_reasoning;
    mr_slice recipient;
} mr_harmony_header;

bool mr_read_harmony_header(mr_harmony_header *header, mr_cursor *in);

/* Reads the body of a message to `recipient`, which must be a function. */
bool mr_read_harmony_call(mr_call_reader *reader, mr_cursor *in, mr_slice recipient);
