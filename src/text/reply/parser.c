/* A state machine. Each step looks at the front of the unread text, and either waits for more or
 * classifies some of it. cursor.h explains why chunk boundaries cannot affect the result. Tool
 * calls are the job of detector.h. */
#include "text/reply/parser.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "text/reply/detector.h"
#include "text/reply/muse.h"

/* How far one step can see: enough for a call's markers with its name, a key or a number. */
enum { WINDOW_BYTES = 512 };

struct mr_reply_parser {
    mr_reply_form form;
    mr_slice *specials; /* the text of each special token */
    size_t n_specials;
    bool begins_special[256];
    bool ends_plain_text[256]; /* the bytes that may begin a marker, a special token or a call */

    mr_place place;
    bool has_reasoned, has_called;
    bool in_answer_tags;
    bool in_tool_message; /* whose body names the tools again, as Muse Glimmer's does */
    bool quotes_call; /* an opener was text, so the call's other markers are too, even if special */
    mr_detector detector;
    mr_parts parts;

    mr_buffer partial; /* an incomplete UTF-8 sequence */
    mr_buffer text;    /* whole characters: those not yet read, and any that may be read again */
    size_t n_dropped;  /* bytes of the reply before `text` */
    size_t n_read;     /* bytes of the reply */
    mr_text_end ending;
    bool ended;
};

/* ---- Text ------------------------------------------------------------------------------------ */

/* A take_ function that returns bool says whether it recognised the text. If the cursor then waits,
 * it has changed nothing else, and the step is repeated later. */

static bool is_harmony(const mr_reply_parser *parser)
{
    return parser->form.calls->style == MR_CALL_HARMONY;
}

/* Whether text at this place would begin a value whose every byte counts. */
static bool begins_exact_content(const mr_reply_parser *parser)
{
    return parser->form.answer == MR_ANSWER_EXACT && parser->place == MR_AT_START &&
           !parser->has_called;
}

static void begin_content(mr_reply_parser *parser)
{
    parser->place = MR_IN_CONTENT;
    if (parser->form.answer == MR_ANSWER_EXACT) mr_parts_resume(&parser->parts);
}

static void add_text(mr_reply_parser *parser, mr_slice text)
{
    if (begins_exact_content(parser)) begin_content(parser);
    mr_parts_add_text(&parser->parts,
                      parser->place == MR_IN_REASONING ? MR_PART_REASONING : MR_PART_CONTENT, text);
    if (parser->form.may_call) mr_prose_add(&parser->detector.prose, text);
    if (parser->place == MR_AT_START && mr_slice_trim(text).length) parser->place = MR_IN_CONTENT;
    /* Without tools no call can follow, so trailing whitespace is released at once. A stop string
     * that ends in whitespace can then match without delay. */
    if (parser->place == MR_IN_CONTENT && !parser->form.may_call)
        mr_parts_keep_space(&parser->parts);
}

static void take_plain_text(mr_reply_parser *parser, mr_cursor *in)
{
    const char *start = in->at++;
    while (in->at < in->end && !parser->ends_plain_text[(unsigned char)*in->at]) in->at++;
    add_text(parser, cursor_since(in, start));
}

static bool take_special(mr_reply_parser *parser, mr_cursor *in)
{
    const char *start = in->at;
    if (!parser->begins_special[(unsigned char)*start]) return false;
    mr_slice longest = {start, 0};
    for (size_t i = 0; i < parser->n_specials; i++) {
        mr_slice token = parser->specials[i];
        if (token.data[0] == *start && token.length > longest.length &&
            cursor_take_slice(in, token))
            longest = token;
        in->at = start;
    }
    if (!longest.length || cursor_waits(in)) return false;
    in->at += longest.length;
    parser->detector.has_begun |= parser->place == MR_AT_START;
    if (parser->quotes_call && mr_is_call_marker(parser->form.calls, longest))
        add_text(parser, longest);
    else if (parser->place != MR_IN_REASONING)
        mr_parts_add_special(&parser->parts, longest);
    return true;
}

static void note_close(mr_reply_parser *parser, const char *marker)
{
    if (marker) mr_parts_close(&parser->parts, mr_slice_of(marker), parser->form.may_call);
}

/* Begins a new stretch of text, after a marker or a call. */
static void move_to(mr_reply_parser *parser, mr_place place)
{
    parser->place = place;
    parser->quotes_call = false;
    parser->detector.prose = (mr_prose){0};
}

/* ---- Messages -------------------------------------------------------------------------------- */

static void take_harmony_header(mr_reply_parser *parser, mr_cursor *in)
{
    const char *start = in->at;
    size_t offset = cursor_offset(in);
    mr_message_header header;
    mr_read_harmony_header(&header, in, parser->form.calls->messages);
    if (cursor_waits(in)) return;
    mr_slice name = mr_harmony_function(&header, parser->detector.reader.rules.tools);
    if (parser->form.may_call && name.length &&
        mr_detector_begin_message(&parser->detector, offset, name))
        return;
    if (header.recipient.length && !header.has_body && cursor_ran_out(in)) return; /* cut off */
    if (header.is_reasoning)
        parser->place = MR_IN_REASONING;
    else
        begin_content(parser);
    /* A call that cannot be read, or one to a tool that was not offered. */
    if (header.recipient.length) add_text(parser, cursor_since(in, start));
}

static void take_muse_header(mr_reply_parser *parser, mr_cursor *in)
{
    size_t offset = cursor_offset(in);
    mr_message_header header;
    mr_read_muse_header(&header, in);
    bool is_call = parser->form.may_call && header.recipient.length;
    bool has_json = is_call && cursor_sees(in, "{");
    if (cursor_waits(in)) return;
    if (has_json && mr_detector_begin_message(&parser->detector, offset, header.recipient)) return;
    parser->in_tool_message = is_call;
    if (header.is_reasoning || is_call)
        move_to(parser, is_call ? MR_AT_START : MR_IN_REASONING);
    else
        begin_content(parser);
}

static bool take_message_end(mr_reply_parser *parser, mr_cursor *in)
{
    const mr_message_syntax *messages = parser->form.calls->messages;
    const char *start = in->at;
    bool ends =
        mr_take_message_end(in, messages) ||
        (is_harmony(parser) ? mr_sees_harmony_header(in, messages) : mr_sees_muse_header(in));
    if (!ends || cursor_waits(in)) return false;
    parser->in_tool_message = false;
    if (parser->place == MR_IN_REASONING)
        mr_parts_break(&parser->parts);
    else
        mr_parts_close(&parser->parts, cursor_since(in, start), parser->form.may_call);
    if (parser->place == MR_IN_CONTENT && parser->parts.has_content) /* sets two messages apart */
        mr_parts_add_text(&parser->parts, MR_PART_CONTENT, mr_slice_of("\n"));
    parser->place = MR_AT_HEADER;
    return true;
}

/* ---- Reasoning ------------------------------------------------------------------------------- */

static bool take_reasoning_open(mr_reply_parser *parser, mr_cursor *in)
{
    /* A model may repeat the marker with which its prompt ended. */
    bool may_open = parser->place == MR_AT_START ||
                    (parser->place == MR_IN_REASONING && parser->parts.after_marker);
    if (begins_exact_content(parser))
        may_open = parser->form.reasoning_state == MR_REASONING_OPTIONAL && !parser->has_reasoned;
    mr_slice marker = mr_slice_trim(mr_slice_of(parser->form.reasoning->open));
    if (!may_open || !cursor_take_slice(in, marker)) return false;
    mr_parts_break(&parser->parts);
    move_to(parser, MR_IN_REASONING);
    return true;
}

static bool take_reasoning_close(mr_reply_parser *parser, mr_cursor *in)
{
    const mr_reasoning_syntax *syntax = parser->form.reasoning;
    if (parser->place != MR_IN_REASONING || !cursor_take(in, syntax->close)) return false;
    if (parser->form.answer == MR_ANSWER_EXACT) cursor_take(in, syntax->gap);
    if (cursor_waits(in)) return false;
    mr_parts_break(&parser->parts);
    note_close(parser, syntax->close);
    move_to(parser, MR_AT_START);
    parser->has_reasoned = true;
    return true;
}

static bool take_answer_tag(mr_reply_parser *parser, mr_cursor *in)
{
    const mr_reasoning_syntax *syntax = parser->form.reasoning;
    bool may_open = parser->place == MR_AT_START && parser->has_reasoned &&
                    parser->form.answer == MR_ANSWER_FREE;
    if (parser->in_answer_tags ? !cursor_take(in, syntax->answer_close)
                               : !may_open || !cursor_take(in, syntax->answer_open))
        return false;
    parser->in_answer_tags = !parser->in_answer_tags;
    mr_parts_break(&parser->parts);
    return true;
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static bool take_call(mr_reply_parser *parser, mr_cursor *in)
{
    const mr_call_syntax *syntax = parser->form.calls;
    const char *start = in->at;
    bool follows_call = parser->has_called && parser->parts.after_marker;
    if (follows_call && cursor_take(in, syntax->group_close)) {
        note_close(parser, syntax->group_close);
        return true;
    }
    if (cursor_waits(in)) return false;
    if (follows_call && syntax->group_open && cursor_ran_out(in)) { /* part of a marker */
        in->at = in->end;
        return true;
    }
    if (mr_detector_begin(&parser->detector, in, parser->place)) return true;
    if (parser->in_tool_message && parser->place == MR_AT_START && cursor_ran_out(in)) {
        in->at = in->end; /* part of the opener */
        return true;
    }
    if (cursor_waits(in) || !mr_take_opener(in, syntax)) return false;
    if (syntax->bare && syntax->group_open) { /* Llama 4's markers may be around content */
        parser->detector.has_begun = true;
        return true;
    }
    mr_prose_quote_call(&parser->detector.prose);
    add_text(parser, cursor_since(in, start));
    parser->quotes_call = true;
    return true;
}

static void read_call(mr_reply_parser *parser, mr_cursor *in)
{
    if (!mr_detector_step(&parser->detector, in)) return;
    note_close(parser, mr_call_closer(parser->form.calls));
    move_to(parser, parser->place == MR_IN_REASONING ? MR_IN_REASONING : MR_AT_START);
    parser->has_called = true;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static bool take_marker(mr_reply_parser *parser, mr_cursor *in)
{
    /* In a constrained value, text that looks like a marker is just text. */
    if (parser->place == MR_IN_CONTENT && parser->form.answer != MR_ANSWER_FREE) return false;
    if (parser->form.calls->messages) {
        if (take_message_end(parser, in) || cursor_waits(in)) return true;
        if (parser->in_tool_message && (take_call(parser, in) || cursor_waits(in))) return true;
        return take_special(parser, in);
    }
    if (parser->form.reasoning) {
        if (take_reasoning_open(parser, in) || cursor_waits(in)) return true;
        if (take_reasoning_close(parser, in) || cursor_waits(in)) return true;
        if (take_answer_tag(parser, in) || cursor_waits(in)) return true;
    }
    if (parser->form.may_call && (take_call(parser, in) || cursor_waits(in))) return true;
    return !begins_exact_content(parser) && take_special(parser, in);
}

static void step(mr_reply_parser *parser, mr_cursor *in)
{
    if (parser->detector.is_active)
        read_call(parser, in);
    else if (parser->place == MR_AT_HEADER)
        (is_harmony(parser) ? take_harmony_header : take_muse_header)(parser, in);
    else if (!take_marker(parser, in) && !cursor_waits(in))
        take_plain_text(parser, in);
}

static mr_cursor open_window(const mr_reply_parser *parser)
{
    mr_slice text = mr_slice_buffer(&parser->text);
    mr_cursor in = {.end = text.data + text.length,
                    .reply = text.data,
                    .n_dropped = parser->n_dropped,
                    .ending = parser->ended ? parser->ending : MR_END_OF_CHUNK};
    cursor_rewind(&in, parser->n_read);
    if (in.end - in.at > WINDOW_BYTES) {
        in.end = in.at + WINDOW_BYTES - mr_utf8_unfinished(in.at, WINDOW_BYTES);
        in.ending = MR_END_OF_WINDOW;
    }
    return in;
}

static bool has_failed(const mr_reply_parser *parser)
{
    return parser->partial.failed || parser->text.failed || mr_parts_failed(&parser->parts) ||
           mr_call_reader_failed(&parser->detector.reader);
}

static void read_text(mr_reply_parser *parser)
{
    const mr_detector *detector = &parser->detector;
    while (!has_failed(parser)) {
        mr_cursor in = open_window(parser);
        if (in.at == in.end && !detector->is_active) break;
        step(parser, &in);
        if (cursor_waits(&in)) break;
        parser->n_read = cursor_offset(&in);
    }
    size_t keep_from = detector->is_active ? detector->start : parser->n_read;
    if (keep_from > parser->n_dropped)
        mr_buffer_drop_front(&parser->text, keep_from - parser->n_dropped);
    parser->n_dropped = keep_from;
}

/* ---- Feeding --------------------------------------------------------------------------------- */

void mr_reply_parser_set_finish(mr_reply_parser *parser, mr_finish finish)
{
    if (parser) parser->ending = finish == MR_FINISH_STOP ? MR_END_OF_TURN : MR_END_CUT;
}

mr_status mr_reply_parser_feed(mr_reply_parser *parser, const char *text, size_t length, bool last,
                               mr_error *err)
{
    if (!parser) return mr_fail(err, MR_ERR_ARGUMENT, "the parser is NULL");
    if (!text && length) return mr_fail(err, MR_ERR_ARGUMENT, "the text is NULL");
    if (parser->ended)
        return mr_fail(err, MR_ERR_ARGUMENT, "text was fed after the last of the reply");
    parser->ended = last;
    mr_buffer *partial = &parser->partial;
    mr_buffer_append(partial, text, length);
    if (partial->length) {
        size_t unfinished = last ? 0 : mr_utf8_unfinished(partial->data, partial->length);
        mr_utf8_append_repaired(&parser->text, partial->data, partial->length - unfinished);
        mr_buffer_drop_front(partial, partial->length - unfinished);
    }
    read_text(parser);
    if (last && parser->place != MR_IN_REASONING && parser->place != MR_AT_HEADER)
        mr_parts_keep_space(&parser->parts);
    if (last) mr_parts_drop_stops(&parser->parts);
    return has_failed(parser) ? mr_fail_memory(err) : MR_OK;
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
        parser->begins_special[(unsigned char)token.data[0]] = true;
    }
    return true;
}

mr_status mr_reply_parser_set_stops(mr_reply_parser *parser, const char *const *stop, size_t n_stop,
                                    mr_error *err)
{
    if (!parser) return mr_fail(err, MR_ERR_ARGUMENT, "the parser is NULL");
    MR_TRY(mr_stops_check(stop, n_stop, err));
    if (parser->form.answer != MR_ANSWER_FREE) return MR_OK;
    mr_parts_drop_stops(&parser->parts);
    bool copied = mr_stops_init(&parser->parts.stops, stop, n_stop);
    return copied && !mr_parts_failed(&parser->parts) ? MR_OK : mr_fail_memory(err);
}

static mr_place first_place(const mr_reply_parser *parser)
{
    const mr_reply_form *form = &parser->form;
    if (form->reasoning_state == MR_REASONING_OPEN) return MR_IN_REASONING;
    if (form->calls->messages) return form->continues ? MR_IN_CONTENT : MR_AT_HEADER;
    /* A constraint lets calls come in place of its value, even after continued text. */
    return form->prose.run && form->answer == MR_ANSWER_FREE ? MR_IN_CONTENT : MR_AT_START;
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
    parser->form = *form;
    mr_detector_init(&parser->detector, &parser->form, tools, &parser->parts);
    /* These are the first bytes of every syntax's markers. */
    for (int byte = 1; byte < 256; byte++)
        parser->ends_plain_text[byte] = strchr("<[;", byte) || parser->begins_special[byte] ||
                                        (form->may_call && parser->detector.begins_call[byte]);
    parser->place = first_place(parser);
    if (parser->place == MR_IN_REASONING && !form->prose.run) mr_parts_break(&parser->parts);
    *out = parser;
    return MR_OK;
}

void mr_reply_parser_free(mr_reply_parser *parser)
{
    if (!parser) return;
    mr_detector_release(&parser->detector);
    mr_buffer_release(&parser->partial);
    mr_buffer_release(&parser->text);
    mr_parts_release(&parser->parts);
    mr_free(parser->specials);
    mr_free(parser);
}
