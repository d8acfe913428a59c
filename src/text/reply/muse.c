#include "text/reply/muse.h"

static const char BODY[] = "<|message|>";

bool mr_is_muse_channel(mr_slice recipient)
{
    return mr_slice_is(recipient, "self") || mr_slice_is(recipient, "user");
}

/* Moves over whatever stands before <|message|> on this line, and over that. */
static bool take_body_open(mr_cursor *in)
{
    const char *start = in->at;
    cursor_take_word(in, "<");
    if (cursor_take_spaced(in, BODY)) return true;
    in->at = start;
    return false;
}

void mr_read_muse_header(mr_message_header *header, mr_cursor *in)
{
    const char *start = in->at;
    *header = (mr_message_header){.recipient = {"", 0}};
    if (cursor_take_spaced(in, "<|start|>")) cursor_take_spaced(in, "assistant");
    bool is_addressed = cursor_take_spaced(in, "to=");
    mr_slice recipient = is_addressed ? cursor_take_word(in, " <{") : header->recipient;
    header->has_body = is_addressed ? take_body_open(in) : cursor_take_spaced(in, BODY);
    header->is_reasoning = mr_slice_is(recipient, "self");
    if (!mr_is_muse_channel(recipient)) header->recipient = recipient;

    bool is_cut = !header->has_body && cursor_ran_out(in) && in->ending != MR_END_OF_TURN;
    if (is_cut && (in->at != start || cursor_sees_any(in, " <"))) in->at = in->end;
}

bool mr_sees_muse_header(mr_cursor *in)
{
    const char *start = in->at;
    if (!cursor_take(in, "<|start|>")) return false;
    mr_message_header header;
    in->at = start;
    mr_read_muse_header(&header, in);
    in->at = start;
    return header.has_body;
}
