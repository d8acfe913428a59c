#include "text/reply/harmony.h"

/* After this much stray text, <|message|> is taken to be missing. */
enum { MAX_STRAY_BYTES = 48 };

static const char NAMESPACE[] = "functions.";

static bool take_channel_name(mr_message_header *header, mr_cursor *in)
{
    bool is_reasoning = cursor_take(in, "analysis");
    if (!is_reasoning && !cursor_take(in, "commentary") && !cursor_take(in, "final")) return false;
    header->is_reasoning = is_reasoning;
    return true;
}

static bool take_recipient(mr_message_header *header, mr_cursor *in)
{
    if (!cursor_take(in, "to=") && !cursor_sees(in, NAMESPACE)) return false;
    cursor_skip_space(in);
    mr_slice word = cursor_take_word(in, " <{");
    while (word.length && strchr("?!,:;.", word.data[word.length - 1])) word.length--;
    if (!header->recipient.length) header->recipient = word;
    return true;
}

/* Moves over a part of a header that ordinary text would not have. */
static bool take_part(mr_message_header *header, mr_cursor *in)
{
    if (cursor_take(in, "<|channel|>")) {
        header->has_channel = true;
        cursor_skip_space(in);
        take_channel_name(header, in);
    } else if (cursor_take(in, "<|start|>")) {
        cursor_take_spaced(in, "assistant");
    } else if (cursor_take(in, "<|constrain|>")) {
        cursor_take_spaced(in, "json");
    } else {
        return take_recipient(header, in);
    }
    return true;
}

static bool sees_message_end(mr_cursor *in, const mr_message_syntax *messages)
{
    const char *start = in->at;
    bool found = mr_take_message_end(in, messages);
    in->at = start;
    return found;
}

/* Moves over the parts after the first, and over stray text that proves not to be the body. */
static void read_parts(mr_message_header *header, mr_cursor *in, const mr_message_syntax *messages)
{
    const char *stray = NULL; /* since the last part */
    bool has_word = false;
    for (size_t n_stray = 0; n_stray < MAX_STRAY_BYTES;) {
        cursor_skip_space(in);
        header->has_body = cursor_take(in, "<|message|>");
        if (header->has_body) return;
        if (has_word && cursor_sees(in, "<|start|>")) break;
        if (take_part(header, in)) {
            stray = NULL;
            has_word = false;
            continue;
        }
        if (sees_message_end(in, messages) || in->hit_end) break;
        if (*in->at == '{' && (header->recipient.length || !has_word)) return;
        if (!stray) stray = in->at;
        has_word |= !ispunct((unsigned char)*in->at++);
        n_stray++;
    }
    bool is_cut_call = header->recipient.length && in->ending != MR_END_OF_TURN;
    if (cursor_ran_out(in) && (!has_word || is_cut_call))
        in->at = in->end;
    else if (has_word)
        in->at = stray;
}

void mr_read_harmony_header(mr_message_header *header, mr_cursor *in,
                            const mr_message_syntax *messages)
{
    const char *start = in->at;
    *header = (mr_message_header){.recipient = {"", 0}};
    cursor_skip_space(in);
    take_channel_name(header, in); /* whose marker is missing */
    cursor_skip_space(in);
    if (cursor_sees(in, "<|message|>") || take_part(header, in)) {
        read_parts(header, in, messages);
        return;
    }
    header->is_reasoning = false;
    bool is_cut_marker = cursor_ran_out(in) && cursor_peek(in) == '<';
    in->at = is_cut_marker ? in->end : start;
}

bool mr_sees_harmony_header(mr_cursor *in, const mr_message_syntax *messages)
{
    const char *start = in->at;
    if (!mr_take_header_start(in, messages)) return false;
    mr_message_header header;
    in->at = start;
    mr_read_harmony_header(&header, in, messages);
    in->at = start;
    return header.has_channel || header.has_body;
}

mr_slice mr_harmony_function(const mr_message_header *header, const json_t *tools)
{
    mr_slice name = header->recipient;
    if (mr_slice_starts(name, mr_slice_of(NAMESPACE)))
        return mr_slice_part(name, strlen(NAMESPACE), name.length);
    return mr_tools_find(tools, name) ? name : mr_slice_of("");
}
