#include "text/reply/calls.h"

#include "text/reply/malformed.h"

static const json_t *find_in_tool(const mr_call_reader *reader, const char *field)
{
    return json_object_get(mr_tools_find(reader->rules.tools, mr_slice_buffer(&reader->name)),
                           field);
}

static void forget_call(mr_call_reader *reader)
{
    reader->has_arguments = reader->is_announced = reader->is_malformed = false;
    reader->n_sent = 0;
    mr_buffer_truncate(&reader->name, 0);
    mr_buffer_truncate(&reader->written, 0);
    mr_arguments_clear(&reader->arguments);
}

/* ---- Output ---------------------------------------------------------------------------------- */

/* A name goes out with the opening brace, since clients read empty arguments as {}. */
static void send(mr_call_reader *reader)
{
    mr_slice json = mr_slice_buffer(&reader->arguments.json);
    if (!reader->name.length || !reader->arguments.is_object || !json.length) return;
    if (reader->parts && !reader->is_announced)
        mr_parts_add_call(reader->parts, mr_slice_buffer(&reader->name));
    if (reader->parts)
        mr_parts_add_arguments(reader->parts, mr_slice_part(json, reader->n_sent, json.length));
    reader->is_announced = true;
    reader->n_sent = json.length;
}

static void complete(mr_call_reader *reader)
{
    mr_buffer *json = &reader->arguments.json;
    if (reader->is_malformed)
        mr_end_malformed(json, find_in_tool(reader, "parameters"),
                         mr_slice_trim(mr_slice_buffer(&reader->written)));
    else
        mr_buffer_append_byte(json, '}');
    send(reader);
}

/* ---- Up to the end of the arguments ---------------------------------------------------------- */

/* A function here that returns false has changed nothing but the cursor. */

static void end_arguments(mr_call_reader *reader)
{
    reader->phase = reader->in_object ? MR_AT_MEMBER : MR_AT_TAIL;
}

static void begin_arguments(mr_call_reader *reader, mr_arguments_form form)
{
    reader->has_arguments = true;
    reader->is_strict = json_is_true(find_in_tool(reader, "strict"));
    reader->phase = MR_IN_ARGUMENTS;
    mr_arguments_begin(&reader->arguments, form, find_in_tool(reader, "parameters"));
    if (form == MR_ARGUMENTS_NONE) end_arguments(reader);
}

static bool follow_head(mr_call_reader *reader, const mr_head *head)
{
    if (head->name.length && reader->name.length) return false;
    if (head->next == MR_NEXT_ARGUMENTS && reader->has_arguments) return false;
    /* Without its opener, an object that has only a name could be ordinary JSON. */
    if (head->next == MR_NEXT_TAIL &&
        !(reader->name.length && (reader->has_arguments || reader->rules.opened)))
        return false;

    for (size_t i = 0; i < head->name.length; i++) {
        i += head->name_is_escaped && head->name.data[i] == '\\';
        mr_buffer_append_byte(&reader->name, head->name.data[i]);
    }
    reader->in_array |= head->in_array;
    reader->in_fence |= head->in_fence;
    reader->in_object |= head->next == MR_NEXT_MEMBER;
    if (head->next == MR_NEXT_ARGUMENTS) {
        begin_arguments(reader, head->form);
    } else if (head->next == MR_NEXT_MEMBER) {
        reader->phase = MR_AT_MEMBER;
    } else {
        if (!reader->has_arguments) begin_arguments(reader, MR_ARGUMENTS_NONE);
        reader->phase = MR_AT_TAIL;
    }
    return true;
}

/* From after one call of a list, over what begins the next. */
static bool read_next_head(mr_head *head, const mr_call_reader *reader, mr_cursor *in)
{
    bool has_comma = cursor_take_spaced(in, ",");
    if (reader->in_object) return cursor_take_spaced(in, "{");
    return has_comma && mr_read_python_call(head, &reader->rules, in);
}

static bool read_head(mr_call_reader *reader, mr_cursor *in)
{
    const mr_call_rules *rules = &reader->rules;
    mr_head head = {.name = {"", 0}};
    bool valid = true;
    if (reader->phase == MR_AT_HEAD) {
        valid = mr_read_head(&head, rules, in);
    } else if (reader->phase == MR_AT_BODY) {
        valid = mr_read_body(&head, rules, in);
    } else if (reader->phase == MR_AT_NEXT_CALL) {
        valid = read_next_head(&head, reader, in);
    } else if (reader->is_announced && !cursor_sees(in, ",") && !cursor_sees(in, "\"")) {
        head.next = MR_NEXT_TAIL;
    } else {
        valid = mr_read_member(&head, rules, in);
    }
    return valid && !cursor_waits(in) && follow_head(reader, &head);
}

static bool read_arguments(mr_call_reader *reader, mr_cursor *in)
{
    mr_progress result = mr_arguments_step(&reader->arguments, in);
    if (result == MR_PROGRESS_DONE) end_arguments(reader);
    return result != MR_PROGRESS_FAILED;
}

static bool skip_malformed(mr_call_reader *reader, mr_cursor *in)
{
    bool ends = mr_sees_call_end(in, reader->rules.syntax);
    if (cursor_waits(in) || (!ends && in->at == in->end)) return false;
    if (ends) {
        cursor_skip_space(in);
        reader->phase = MR_AT_TAIL;
    } else {
        cursor_take_run(in, "<[`");
    }
    return true;
}

/* ---- After the arguments --------------------------------------------------------------------- */

/* Moves over closing brackets, however many the model wrote, and any trailing comma. */
static void skip_brackets(const mr_call_reader *reader, mr_cursor *in)
{
    for (;;) {
        const char *start = in->at;
        bool comma = cursor_take_spaced(in, ",");
        if (cursor_take_spaced(in, "}") || (reader->in_array && cursor_take_spaced(in, "]")))
            continue;
        if (!comma || !mr_sees_call_end(in, reader->rules.syntax)) in->at = start;
        return;
    }
}

static bool sees_next_call(const mr_call_reader *reader, mr_cursor *in)
{
    const char *start = in->at;
    bool is_list = reader->in_object || reader->rules.syntax->style == MR_CALL_PYTHON;
    bool found = is_list && read_next_head(&(mr_head){0}, reader, in);
    in->at = start;
    return found;
}

/* Gives MR_CALL_READING if the text shows that the arguments were closed too early. */
static mr_call_outcome read_tail(const mr_call_reader *reader, mr_cursor *in)
{
    const mr_call_syntax *syntax = reader->rules.syntax;
    skip_brackets(reader, in);
    if (sees_next_call(reader, in)) return MR_CALL_NEXT;
    bool goes_on = cursor_sees_any(in, "\"'") || cursor_sees(in, ",");
    if (goes_on && !cursor_ran_out(in)) return MR_CALL_READING;
    bool closed = cursor_take_spaced(in, syntax->arguments_close);
    if (reader->in_fence) cursor_take_spaced(in, "```");
    if (syntax->close) closed = cursor_take_spaced(in, syntax->close);
    if (closed) return MR_CALL_CLOSED;
    if (cursor_sees_last(in) || !cursor_ran_out(in)) return MR_CALL_UNCLOSED;
    in->at = in->end; /* part of a marker */
    return MR_CALL_CUT;
}

/* ---- Text that does not fit ------------------------------------------------------------------ */

/* Whether the model finished a reply that ends inside a call. Unless the parser was told, the sign
 * is a closing marker, which a missing quote has put inside a string. */
static bool was_finished(const mr_call_reader *reader, const mr_cursor *in)
{
    if (in->ending != MR_END_UNEXPLAINED) return in->ending == MR_END_OF_TURN;
    const mr_call_syntax *syntax = reader->rules.syntax;
    const char *closer = mr_call_closer(syntax);
    mr_slice text = mr_slice_trim(mr_slice_buffer(&reader->written));
    return closer && (mr_slice_ends(text, mr_slice_of(closer)) ||
                      (syntax->group_open && syntax->group_close &&
                       mr_slice_ends(text, mr_slice_of(syntax->group_close))));
}

static mr_call_outcome run_out(mr_call_reader *reader, mr_cursor *in)
{
    mr_slice_append(&reader->written, (mr_slice){in->at, in->end - in->at});
    in->at = in->end;
    bool finished = was_finished(reader, in);
    if (!reader->is_announced) return finished ? MR_CALL_REJECTED : MR_CALL_CUT;
    reader->is_malformed |= finished;
    if (reader->is_malformed || reader->phase == MR_AT_MEMBER) complete(reader);
    return MR_CALL_CUT;
}

static mr_call_outcome recover(mr_call_reader *reader, mr_cursor *in)
{
    if (cursor_ran_out(in)) return run_out(reader, in);
    if (!reader->is_announced) return MR_CALL_REJECTED;
    reader->is_malformed = true;
    reader->phase = MR_IN_MALFORMED;
    return MR_CALL_READING;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

mr_call_outcome mr_call_reader_step(mr_call_reader *reader, mr_cursor *in)
{
    const char *start = in->at;
    bool had_arguments = reader->has_arguments;
    mr_call_outcome outcome = MR_CALL_READING;
    bool fits;
    if (reader->phase == MR_AT_TAIL) {
        outcome = read_tail(reader, in);
        fits = outcome != MR_CALL_READING;
    } else if (reader->phase == MR_IN_ARGUMENTS) {
        fits = read_arguments(reader, in);
    } else {
        fits =
            reader->phase == MR_IN_MALFORMED ? skip_malformed(reader, in) : read_head(reader, in);
    }
    if (cursor_waits(in)) return MR_CALL_READING;
    if (!fits) {
        in->at = start;
        return recover(reader, in);
    }
    if (outcome == MR_CALL_READING) {
        if (had_arguments) mr_slice_append(&reader->written, cursor_since(in, start));
        send(reader);
        return outcome;
    }
    complete(reader);
    if (outcome == MR_CALL_NEXT) {
        forget_call(reader);
        reader->phase = MR_AT_NEXT_CALL;
    }
    return outcome;
}

void mr_call_reader_begin(mr_call_reader *reader, mr_parts *parts, mr_names names, bool opened,
                          const mr_slice *name)
{
    forget_call(reader);
    reader->parts = parts;
    reader->rules.names = names;
    reader->rules.opened = opened;
    reader->in_object = reader->in_array = reader->in_fence = false;
    reader->phase = name ? MR_AT_BODY : MR_AT_HEAD;
    if (name) mr_slice_append(&reader->name, *name);
}

void mr_call_reader_init(mr_call_reader *reader, const mr_call_syntax *syntax, json_t *tools)
{
    *reader = (mr_call_reader){.rules = {.syntax = syntax, .tools = json_incref(tools)},
                               .arguments.syntax = syntax};
}

void mr_call_reader_release(mr_call_reader *reader)
{
    json_decref(reader->rules.tools);
    mr_buffer_release(&reader->name);
    mr_buffer_release(&reader->written);
    mr_arguments_release(&reader->arguments);
}

bool mr_call_reader_failed(const mr_call_reader *reader)
{
    return reader->name.failed || reader->written.failed || reader->arguments.json.failed;
}
