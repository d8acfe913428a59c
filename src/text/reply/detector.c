#include "text/reply/detector.h"

#include "base/numbers.h"

/* ---- Where a call may begin ------------------------------------------------------------------ */

static bool sees_opener(const mr_detector *detector, mr_cursor *in)
{
    const char *start = in->at;
    bool found = mr_take_opener(in, detector->form->calls);
    in->at = start;
    return found;
}

/* Whether the syntax itself lets a call begin here without an opener. */
static bool is_bare(const mr_detector *detector, mr_place place)
{
    return detector->form->calls->bare && place == MR_AT_START;
}

static bool may_lack_opener(const mr_detector *detector, mr_cursor *in, mr_place place)
{
    const mr_call_syntax *syntax = detector->form->calls;
    int byte = cursor_peek(in);
    if (byte < 0 || !detector->begins_call[byte]) return false;
    if (isalnum(byte) && mr_prose_in_word(&detector->prose)) return false;
    if (detector->form->answer != MR_ANSWER_FREE) return is_bare(detector, place);
    return syntax->style != MR_CALL_OBJECT || syntax->close || place == MR_AT_START;
}

static bool is_doubtful(const mr_detector *detector, mr_place place, bool opened)
{
    if (place == MR_IN_REASONING) return true;
    if (opened || place == MR_AT_START) return false;
    mr_call_style style = detector->form->calls->style;
    return style == MR_CALL_OBJECT || style == MR_CALL_PYTHON || detector->prose.in_sentence;
}

static bool sees_name_between(const mr_detector *detector, mr_cursor *in, const char *before)
{
    const json_t *tools = detector->reader.rules.tools;
    const char *after = detector->form->calls->forced.after_name;
    if (!cursor_take(in, before)) return false;
    const char *name = in->at;
    for (size_t i = 0; i < json_array_size(tools); i++, in->at = name)
        if (cursor_take(in, mr_tool_name(json_array_get(tools, i))) && cursor_take(in, after))
            return true;
    return false;
}

/* The names that a doubtful call may have. It can be to a strict tool if it begins exactly as a
 * mask expects one to, since the mask has then held it to the schema. */
static mr_names names_in_doubt(const mr_detector *detector, mr_cursor *in, mr_place place)
{
    const mr_reply_form *form = detector->form;
    const char *start = in->at;
    bool is_masked;
    if (place == MR_IN_REASONING)
        is_masked =
            mr_masks_calls_in_reasoning(form) && cursor_take(in, form->calls->forced.before_name);
    else if (is_bare(detector, place))
        is_masked = !detector->has_begun && !form->continues &&
                    (form->answer == MR_ANSWER_FREE
                         ? *start == *mr_bare_head(form->calls)
                         : sees_name_between(detector, in, mr_bare_head(form->calls)));
    else
        is_masked = sees_name_between(detector, in, mr_masked_head_without_opener(form));
    in->at = start;
    return is_masked ? MR_NAMES_OFFERED : MR_NAMES_NOT_STRICT;
}

bool mr_detector_begin(mr_detector *detector, mr_cursor *in, mr_place place)
{
    size_t offset = cursor_offset(in);
    if (offset < detector->text_until || mr_prose_is_code(&detector->prose)) return false;
    /* Under a constraint, an answer always follows the reasoning. */
    if (place == MR_IN_REASONING && detector->form->answer != MR_ANSWER_FREE) return false;
    bool opened = sees_opener(detector, in);
    if (cursor_waits(in) || !(opened || may_lack_opener(detector, in, place))) return false;

    bool on_trial = offset >= detector->calls_until && is_doubtful(detector, place, opened);
    mr_names names = opened && !on_trial ? MR_NAMES_ANY : names_in_doubt(detector, in, place);
    if (cursor_waits(in)) return false;
    /* No mask has seen such a call, so it could be to a tool that is not allowed. */
    if (names == MR_NAMES_NOT_STRICT && detector->form->limits_tools) return false;
    detector->is_active = true;
    detector->start = offset;
    detector->in_reasoning = place == MR_IN_REASONING;
    detector->is_bare = is_bare(detector, place);
    detector->has_begun |= !detector->in_reasoning;
    detector->on_trial = on_trial;
    detector->after_call = false;
    mr_call_reader_begin(&detector->reader, on_trial ? NULL : detector->parts, names, opened, NULL);
    return true;
}

bool mr_detector_begin_message(mr_detector *detector, size_t start, mr_slice name)
{
    if (start < detector->text_until) return false;
    detector->is_active = true;
    detector->start = start;
    mr_call_reader_begin(&detector->reader, detector->parts, MR_NAMES_ANY, true, &name);
    return true;
}

/* ---- Verdicts -------------------------------------------------------------------------------- */

static void go_back(mr_detector *detector, mr_cursor *in)
{
    cursor_rewind(in, detector->start);
    detector->is_active = false;
}

static void reject(mr_detector *detector, mr_cursor *in)
{
    detector->text_until = MR_MAX(cursor_offset(in), detector->start + 1);
    go_back(detector, in);
}

static void accept(mr_detector *detector, mr_cursor *in)
{
    detector->calls_until = cursor_offset(in);
    go_back(detector, in);
}

/* ---- Trials ---------------------------------------------------------------------------------- */

static bool take_reasoning_close(const mr_detector *detector, mr_cursor *in)
{
    return detector->in_reasoning && cursor_take(in, detector->form->reasoning->close);
}

/* The calls on trial are meant if nothing follows them but other calls. */
static void judge_sequel(mr_detector *detector, mr_cursor *in)
{
    const char *start = in->at;
    cursor_take_spaced(in, detector->form->calls->group_close);
    cursor_skip_space(in);
    const char *next = in->at;
    bool reasoning_ends = take_reasoning_close(detector, in);
    bool is_last = cursor_sees_last(in);
    in->at = next;
    bool opened = sees_opener(detector, in);
    bool another = opened || may_lack_opener(detector, in, MR_IN_CONTENT);
    mr_place place = detector->in_reasoning ? MR_IN_REASONING : MR_IN_CONTENT;
    mr_names names = another ? names_in_doubt(detector, in, place) : MR_NAMES_NOT_STRICT;
    if (cursor_waits(in)) return;
    if (is_last) {
        accept(detector, in);
    } else if (another && !reasoning_ends) {
        detector->after_call = false;
        mr_call_reader_begin(&detector->reader, NULL, names, opened, NULL);
    } else {
        in->at = start;
        reject(detector, in);
    }
}

/* A fragment that prose quotes must not swallow the end of the reasoning, or a real call. A mask
 * leaves no call unfinished, so markers in one that it has seen are text. */
static bool overruns(const mr_detector *detector, mr_cursor *in)
{
    const mr_call_reader *reader = &detector->reader;
    bool is_masked = detector->form->masks_calls && reader->rules.names == MR_NAMES_OFFERED &&
                     (detector->in_reasoning || reader->is_strict);
    if (reader->phase != MR_IN_ARGUMENTS || is_masked) return false;
    const char *start = in->at;
    bool found = take_reasoning_close(detector, in) || sees_opener(detector, in);
    in->at = start;
    return found;
}

static void try_call(mr_detector *detector, mr_cursor *in)
{
    mr_call_reader *reader = &detector->reader;
    bool is_fragment = overruns(detector, in);
    if (cursor_waits(in)) return;
    mr_call_outcome outcome = is_fragment ? MR_CALL_REJECTED : mr_call_reader_step(reader, in);
    if (cursor_waits(in)) return;
    /* An object with neither marker is any JSON. */
    bool is_unmarked = outcome == MR_CALL_UNCLOSED && reader->in_object && !reader->rules.opened;
    if (outcome == MR_CALL_REJECTED || outcome == MR_CALL_CUT || reader->is_malformed ||
        is_unmarked)
        reject(detector, in);
    else if (outcome == MR_CALL_CLOSED && !detector->in_reasoning)
        accept(detector, in);
    else
        detector->after_call = outcome == MR_CALL_CLOSED || outcome == MR_CALL_UNCLOSED;
}

/* ---- Calls that stream ----------------------------------------------------------------------- */

/* Whether text that the end of the reply cut off was already known to be a call. */
static bool was_call(const mr_detector *detector)
{
    const mr_call_reader *reader = &detector->reader;
    return reader->rules.opened || reader->is_announced ||
           (reader->in_object && reader->name.length) ||
           (detector->is_bare && detector->form->answer == MR_ANSWER_FREE);
}

static bool read_call(mr_detector *detector, mr_cursor *in)
{
    mr_call_outcome outcome = mr_call_reader_step(&detector->reader, in);
    if (outcome == MR_CALL_READING) return false;
    if (outcome == MR_CALL_REJECTED || (outcome == MR_CALL_CUT && !was_call(detector))) {
        reject(detector, in);
        return false;
    }
    detector->start = cursor_offset(in);
    detector->is_active = outcome == MR_CALL_NEXT;
    return true;
}

bool mr_detector_step(mr_detector *detector, mr_cursor *in)
{
    if (!detector->on_trial) return read_call(detector, in);
    if (detector->after_call)
        judge_sequel(detector, in);
    else
        try_call(detector, in);
    return false;
}

/* ---- Setting up ------------------------------------------------------------------------------ */

void mr_detector_init(mr_detector *detector, const mr_reply_form *form, json_t *tools,
                      mr_parts *parts)
{
    const mr_call_syntax *syntax = form->calls;
    *detector = (mr_detector){.form = form, .parts = parts, .prose = form->prose};
    mr_call_reader_init(&detector->reader, syntax, tools);
    if (syntax->style == MR_CALL_OBJECT) {
        detector->begins_call['{'] = detector->begins_call['['] = true;
    } else if (syntax->style == MR_CALL_PYTHON) {
        detector->begins_call['['] = true;
    } else if (syntax->name_open) {
        detector->begins_call[(unsigned char)*syntax->name_open] = true;
    } else if (!syntax->messages) {
        for (size_t i = 0; i < json_array_size(tools); i++) {
            const char *name = mr_tool_name(json_array_get(tools, i));
            if (name && (unsigned char)*name > ' ')
                detector->begins_call[(unsigned char)*name] = true;
        }
    }
}

void mr_detector_release(mr_detector *detector)
{
    mr_call_reader_release(&detector->reader);
}
