/* Parses complete tool calls. A call is reported only once it is complete and well formed, so its
 * arguments are always a JSON object, and a malformed call can still be returned as content. */
#pragma once

#include "text/reply/cursor.h"
#include "text/reply/syntax.h"

typedef struct mr_call_reader {
    const mr_call_syntax *syntax;
    json_t *tools;
    mr_buffer calls; /* the result: alternating names and arguments, each NUL-terminated */
} mr_call_reader;

/* Reads what follows the syntax's `open`, up to the end of its `close`. A `bare` call had no
 * `open`, and could be ordinary JSON: it must name one of the tools, and have arguments. */
bool mr_read_calls(mr_call_reader *reader, mr_cursor *in, bool bare);

/* The header of a message in harmony, the format of gpt-oss. It ends with <|message|>. */
typedef struct mr_harmony_header {
    bool is_reasoning;
    mr_slice recipient;
} mr_harmony_header;

bool mr_read_harmony_header(mr_harmony_header *header, mr_cursor *in);

/* Reads the body of a message to `recipient`, which must be a function. */
bool mr_read_harmony_call(mr_call_reader *reader, mr_cursor *in, mr_slice recipient);
