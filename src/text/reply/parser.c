/* A state machine. Each step looks at the front of the unread text, and either waits for more or
 * classifies some of it for good. cursor.h explains why chunk boundaries cannot affect the
 * result. */
#include "text/reply/parser.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "text/reply/arguments.h"
#include "text/reply/calls.h"
#include "text/reply/parts.h"

/* An incomplete tool call is parsed again as text arrives, which would be quadratic. So beyond
 * LONG_CALL_BYTES of unread text, it is parsed only after a byte that could end it, and each byte
 * received pays for READINGS_PER_BYTE bytes of parsing. That keeps the total linear. */
enum { LONG_CALL_BYTES = 4096, READINGS_PER_BYTE = 64 };

typedef enum parser_state {
    AT_START, /* no content since the start or the last marker: reasoning or a bare call may come */
    AT_HEADER, /* of a harmony message */
    IN_CONTENT,
    IN_REASONING,
} parser_state;

struct mr_reply_parser {
    mr_reply_form form;
    mr_call_reader reader;
    mr_slice *specials; /* the text of each special token */
    size_t n_specials;
    bool begins_marker[256]; /* the bytes at which plain text may end */

    parser_state state;
    bool in_broken_call; /* in a malformed call, whose markers are content even if special */
    bool ended;
    mr_buffer raw;    /* an incomplete UTF-8 sequence */
    mr_buffer unread; /* whole characters */
    bool may_end;     /* a byte that could end a call has come since it was last read */
    size_t credit;    /* how many bytes of a long call may still be parsed again */
    mr_parts parts;
};

/* ---- Steps ----------------------------------------------------------------------------------- */

/* A take_ function that returns bool says whether it recognised the text. If it hit the end of the
 * text, it changes nothing but the cursor, and the step is repeated later. */

static bool must_wait(const mr_reply_parser *parser, const mr_cursor *in)
{
    return in->hit_end && !parser->ended;
}

static bool is_harmony(const mr_reply_parser *parser)
{
    return parser->form.calls->style == MR_CALL_HARMONY;
}

static void add_text(mr_reply_parser *parser, const char *from, const char *to)
{
    mr_slice text = {from, to - from};
    mr_parts_add_text(&parser->parts,
                      parser->state == IN_REASONING ? MR_PART_REASONING : MR_PART_CONTENT, text);
    if (parser->state == AT_START && mr_slice_trim(text).length) parser->state = IN_CONTENT;
    /* Without tools no call can follow, so trailing whitespace is released at once. A stop string
     * that ends in whitespace can then match without delay. */
    if (parser->state == IN_CONTENT && !parser->form.may_call) mr_parts_keep_space(&parser->parts);
}

static void note_close(mr_reply_parser *parser, const char *marker)
{
    if (marker) mr_parts_close(&parser->parts, mr_slice_of(marker), parser->form.may_call);
}

static void add_calls(mr_reply_parser *parser)
{
    const mr_buffer *calls = &parser->reader.calls;
    for (size_t at = 0; at < calls->length && !calls->failed;) {
        mr_slice name = mr_slice_of(calls->data + at),
                 arguments = mr_slice_of(name.data + name.length + 1);
        mr_parts_add_call(&parser->parts, name, arguments);
        at += name.length + arguments.length + 2;
    }
    const mr_call_syntax *syntax = parser->form.calls;
    note_close(parser, syntax->close ? syntax->close : syntax->arguments_close);
    parser->state = AT_START;
    parser->in_broken_call = false;
}

/* A call truncated by the end of the reply is returned as content. Stop strings are disabled for
 * it, because a match inside it would hide the truncation. */
static void keep_truncated_call(mr_reply_parser *parser, const mr_cursor *in)
{
    if (in->hit_end) mr_parts_drop_stops(&parser->parts);
}

static void take_header(mr_reply_parser *parser, mr_cursor *in)
{
    const char *start = in->at;
    mr_harmony_header header;
    bool valid = mr_read_harmony_header(&header, in);
    const char *body = in->at;
    bool is_call = valid && header.recipient.length && parser->form.may_call &&
                   mr_read_harmony_call(&parser->reader, in, header.recipient);
    if (must_wait(parser, in)) return;
    if (is_call) {
        add_calls(parser);
        return;
    }
    parser->state = valid && header.is_reasoning ? IN_REASONING : IN_CONTENT;
    if (header.recipient.length) { /* a malformed call, or a call to a tool that was not offered */
        keep_truncated_call(parser, in);
        add_text(parser, start, body);
        in->at = body;
    } else if (!valid) { /* plain text, unless the reply was cut off in a header */
        in->at = in->hit_end && memchr(start, '<', body - start) ? in->end : start;
    }
}

static bool take_message_end(mr_reply_parser *parser, mr_cursor *in)
{
    const char *start = in->at;
    bool begins_next = cursor_take(in, "<|start|>") || cursor_take(in, "<|channel|>");
    if (!begins_next && !cursor_take(in, "<|end|>") && !cursor_take(in, "<|call|>") &&
        !cursor_take(in, "<|return|>"))
        return false;
    if (begins_next) {
        mr_harmony_header header;
        in->at = start;
        bool valid = mr_read_harmony_header(&header, in);
        in->at = start;
        if (!valid || must_wait(parser, in)) return false;
    }
    if (parser->state == IN_REASONING)
        mr_parts_break(&parser->parts);
    else
        mr_parts_close(&parser->parts, (mr_slice){start, in->at - start}, parser->form.may_call);
    if (parser->state == IN_CONTENT && parser->parts.has_content) /* sets two messages apart */
        mr_parts_add_text(&parser->parts, MR_PART_CONTENT, mr_slice_of("\n"));
    parser->state = AT_HEADER;
    return true;
}

static bool take_reasoning_marker(mr_reply_parser *parser, mr_cursor *in)
{
    const mr_reasoning_syntax *syntax = parser->form.reasoning;
    if (!syntax) return false;
    /* A model may repeat the marker with which its prompt ended. */
    bool may_open =
        parser->state == AT_START || (parser->state == IN_REASONING && parser->parts.after_marker);
    if (may_open && cursor_take_slice(in, mr_slice_trim(mr_slice_of(syntax->open))))
        parser->state = IN_REASONING;
    else if (parser->state == IN_REASONING && !must_wait(parser, in) &&
             cursor_take(in, syntax->close))
        parser->state = AT_START;
    else
        return false;
    mr_parts_break(&parser->parts);
    if (parser->state == AT_START) note_close(parser, syntax->close);
    return true;
}

static bool take_calls(mr_reply_parser *parser, mr_cursor *in)
{
    const mr_call_syntax *syntax = parser->form.calls;
    if (!parser->form.may_call || parser->state == IN_REASONING) return false;
    if (parser->state == AT_START && parser->parts.after_marker &&
        cursor_take(in, syntax->group_close)) {
        note_close(parser, syntax->group_close);
        return true;
    }

    const char *start = in->at;
    bool marked = cursor_take(in, syntax->group_open);
    const char *after_marker = in->at;
    if (marked) cursor_skip_space(in);
    bool opened = cursor_take(in, syntax->open);
    if (opened) after_marker = in->at;
    bool bare =
        !opened && syntax->bare && parser->state == AT_START && (*start == '{' || *start == '[');
    bool valid = (opened || bare) && mr_read_calls(&parser->reader, in, bare);
    if (must_wait(parser, in)) return true;
    if (valid) {
        add_calls(parser);
        return true;
    }
    if (marked || opened || bare) keep_truncated_call(parser, in);
    in->at = after_marker;
    if (!marked && !opened) return false;
    add_text(parser, start, after_marker);
    parser->in_broken_call = true;
    return true;
}

static bool belongs_to_calls(const mr_call_syntax *syntax, mr_slice token)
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

static bool take_special(mr_reply_parser *parser, mr_cursor *in)
{
    const char *start = in->at;
    mr_slice longest = {start, 0};
    for (size_t i = 0; i < parser->n_specials; i++) {
        mr_slice token = parser->specials[i];
        if (token.data[0] == *start && token.length > longest.length &&
            cursor_take_slice(in, token))
            longest = token;
        in->at = start;
    }
    if (!longest.length || must_wait(parser, in)) return false;
    in->at += longest.length;
    if (parser->in_broken_call && belongs_to_calls(parser->form.calls, longest))
        add_text(parser, start, in->at);
    else if (parser->state != IN_REASONING)
        mr_parts_add_special(&parser->parts, longest);
    return true;
}

static void take_plain_text(mr_reply_parser *parser, mr_cursor *in)
{
    const char *start = in->at++;
    while (in->at < in->end && !parser->begins_marker[(unsigned char)*in->at]) in->at++;
    add_text(parser, start, in->at);
}

static bool take_marker(mr_reply_parser *parser, mr_cursor *in)
{
    /* Under "response_format" the content is JSON, so marker-like text in its strings is just
     * text. */
    if (parser->state == IN_CONTENT && parser->form.json_content) return false;
    if (is_harmony(parser)) {
        if (take_message_end(parser, in) || must_wait(parser, in)) return true;
    } else {
        if (take_reasoning_marker(parser, in) || must_wait(parser, in)) return true;
        if (take_calls(parser, in) || must_wait(parser, in)) return true;
    }
    return take_special(parser, in) || must_wait(parser, in);
}

static void step(mr_reply_parser *parser, mr_cursor *in)
{
    if (parser->state == AT_HEADER)
        take_header(parser, in);
    else if (!take_marker(parser, in))
        take_plain_text(parser, in);
}

/* ---- Feeding --------------------------------------------------------------------------------- */

static void read_unread(mr_reply_parser *parser)
{
    const char *at = parser->unread.data, *end = at + parser->unread.length;
    while (at < end) {
        mr_cursor in = {.at = at, .end = end};
        step(parser, &in);
        if (must_wait(parser, &in)) break;
        at = in.at;
    }
    mr_buffer_drop_front(&parser->unread, at - parser->unread.data);
}

static bool could_end_call(mr_slice text)
{
    return memchr(text.data, '}', text.length) || memchr(text.data, ']', text.length) ||
           memchr(text.data, '>', text.length);
}

static bool is_worth_reading(mr_reply_parser *parser, mr_slice fresh)
{
    size_t length = parser->unread.length;
    parser->credit += READINGS_PER_BYTE * fresh.length;
    parser->may_end |= could_end_call(fresh);
    if (parser->ended || length < LONG_CALL_BYTES + fresh.length) return length;
    if (!parser->may_end || parser->credit < length) return false;
    parser->credit -= length;
    parser->may_end = false;
    return true;
}

mr_status mr_reply_parser_feed(mr_reply_parser *parser, const char *text, size_t length, bool last,
                               mr_error *err)
{
    if (!parser) return mr_fail(err, MR_ERR_ARGUMENT, "the parser is NULL");
    if (!text && length) return mr_fail(err, MR_ERR_ARGUMENT, "the text is NULL");
    if (parser->ended)
        return mr_fail(err, MR_ERR_ARGUMENT, "text was fed after the last of the reply");
    parser->ended = last;
    mr_buffer *raw = &parser->raw;
    mr_slice fresh = {text ? text : "", length};
    mr_slice_append(raw, fresh);
    if (raw->length) {
        size_t whole = raw->length - (last ? 0 : mr_utf8_unfinished(raw->data, raw->length));
        mr_utf8_append_repaired(&parser->unread, raw->data, whole);
        mr_buffer_drop_front(raw, whole);
    }
    if (is_worth_reading(parser, fresh)) read_unread(parser);
    if (last && parser->state != IN_REASONING && parser->state != AT_HEADER)
        mr_parts_keep_space(&parser->parts);
    if (last) mr_parts_drop_stops(&parser->parts);
    bool failed = raw->failed || parser->unread.failed || parser->reader.calls.failed ||
                  mr_parts_failed(&parser->parts);
    return failed ? mr_fail_memory(err) : MR_OK;
}

mr_part_kind mr_reply_parser_next(const char **text, size_t *length, mr_reply_parser *parser)
{
    mr_slice part = mr_slice_of("");
    mr_part_kind kind = parser ? mr_parts_take(&part, &parser->parts) : MR_PART_NONE;
    *text = part.data;
    if (length) *length = part.length;
    return kind;
}

/* ---- Setting up ------------------------------------------------------------------------------ */

static bool collect_specials(mr_reply_parser *parser, const mr_tokenizer *tokenizer)
{
    size_t capacity = 0;
    for (int32_t id = 0, size = mr_tokenizer_size(tokenizer); id < size; id++) {
        if (!mr_tokenizer_is_special(tokenizer, id)) continue;
        mr_slice token;
        token.data = mr_tokenizer_bytes(&token.length, tokenizer, id);
        if (!token.length) continue;
        if (!mr_reserve(&parser->specials, &capacity, parser->n_specials + 1)) return false;
        parser->specials[parser->n_specials++] = token;
        parser->begins_marker[(unsigned char)token.data[0]] = true;
    }
    return true;
}

mr_status mr_reply_parser_set_stops(mr_reply_parser *parser, const char *const *stop, size_t n_stop,
                                    mr_error *err)
{
    if (!parser) return mr_fail(err, MR_ERR_ARGUMENT, "the parser is NULL");
    MR_TRY(mr_stops_check(stop, n_stop, err));
    if (parser->form.json_content) return MR_OK;
    mr_parts_drop_stops(&parser->parts);
    bool copied = mr_stops_init(&parser->parts.stops, stop, n_stop);
    return copied && !mr_parts_failed(&parser->parts) ? MR_OK : mr_fail_memory(err);
}

mr_status mr_reply_parser_start(mr_reply_parser **out, const mr_reply_form *form, json_t *tools,
                                const mr_tokenizer *tokenizer, mr_error *err)
{
    *out = NULL;
    mr_reply_parser *parser = mr_alloc(1, sizeof *parser);
    if (!parser || !collect_specials(parser, tokenizer)) {
        mr_reply_parser_free(parser);
        return mr_fail_memory(err);
    }
    /* The first bytes of every syntax's markers. */
    for (const char *first = "<[{;"; *first; first++)
        parser->begins_marker[(unsigned char)*first] = true;
    parser->form = *form;
    parser->reader = (mr_call_reader){.syntax = form->calls, .tools = json_incref(tools)};
    parser->state = is_harmony(parser) ? AT_HEADER : AT_START;
    if (form->reasoning_state == MR_REASONING_OPEN) {
        parser->state = IN_REASONING;
        mr_parts_break(&parser->parts);
    }
    *out = parser;
    return MR_OK;
}

void mr_reply_parser_free(mr_reply_parser *parser)
{
    if (!parser) return;
    json_decref(parser->reader.tools);
    mr_buffer_release(&parser->reader.calls);
    mr_buffer_release(&parser->raw);
    mr_buffer_release(&parser->unread);
    mr_parts_release(&parser->parts);
    mr_free(parser->specials);
    mr_free(parser);
}
