#include "text/reply/markers.h"

#include "base/memory.h"
#include "text/reply/converter.h"

bool mr_take_opener(mr_cursor *in, const mr_call_syntax *syntax)
{
    return cursor_take(in, syntax->group_open) || cursor_take(in, syntax->open);
}

bool mr_take_message_end(mr_cursor *in, const mr_message_syntax *messages)
{
    return cursor_take(in, messages->end) || cursor_take(in, messages->last_ends[0]) ||
           cursor_take(in, messages->last_ends[1]);
}

bool mr_take_header_start(mr_cursor *in, const mr_message_syntax *messages)
{
    return cursor_take(in, messages->starts[0]) || cursor_take(in, messages->starts[1]);
}

static bool take_call_end(mr_cursor *in, const mr_call_syntax *syntax)
{
    /* Only as a tag is `arguments_close` enough: otherwise it is a code fence. */
    if (cursor_take_spaced(in, syntax->arguments_close) && syntax->style == MR_CALL_TAGS)
        return true;
    cursor_skip_space(in);
    if (in->at == in->end) return in->ending == MR_END_OF_TURN;
    const mr_message_syntax *messages = syntax->messages;
    if (messages && (mr_take_message_end(in, messages) || mr_take_header_start(in, messages)))
        return true;
    return cursor_take(in, syntax->close) || mr_take_opener(in, syntax) ||
           (syntax->group_open && cursor_take(in, syntax->group_close));
}

bool mr_sees_call_end(mr_cursor *in, const mr_call_syntax *syntax)
{
    const char *start = in->at;
    bool found = take_call_end(in, syntax);
    in->at = start;
    return found;
}

bool mr_is_call_marker(const mr_call_syntax *syntax, mr_slice token)
{
    const char *markers[] = {
        syntax->close,
        syntax->group_close,
        syntax->name_open,
        syntax->name_close,
        syntax->id_open,
        syntax->arguments_close,
        syntax->key_open,
        syntax->key_close,
        syntax->value_open,
        syntax->value_close,
        syntax->style == MR_CALL_GEMMA ? MR_GEMMA_QUOTE : NULL,
    };
    for (size_t i = 0; i < MR_COUNT(markers); i++)
        if (markers[i] && memmem(markers[i], strlen(markers[i]), token.data, token.length))
            return true;
    return false;
}
