/* The methods of Python's str. */
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/values/unicode.h"

static py_value change_case(jinja_run *run, const jinja_call *call)
{
    return py_string_like(call->self, mr_py_change_case(run, call->self.text, call->variant));
}

static py_value strip(jinja_run *run, const jinja_call *call)
{
    bool chosen = py_given(call->arg[0]);
    py_text characters = chosen ? mr_py_as_text(run, call->arg[0]) : py_text_of("");
    return py_string_like(
        call->self, mr_py_strip(run, call->self.text, call->variant, chosen ? &characters : NULL));
}

static py_value remove_affix(jinja_run *run, const jinja_call *call)
{
    py_text text = call->self.text, affix = mr_py_as_text(run, call->arg[0]);
    if (call->variant == PY_LEFT && py_starts(text, affix))
        text = py_span(text, affix.length, text.length);
    if (call->variant == PY_RIGHT && py_ends(text, affix)) text.length -= affix.length;
    return py_string_like(call->self, text);
}

/* ---- Searching ------------------------------------------------------------------------------- */

/* The part of the string that the arguments `start` and `end` select. */
static py_text searched_part(jinja_run *run, const jinja_call *call)
{
    if (!py_given(call->arg[1]) && !py_given(call->arg[2])) return call->self.text;
    return mr_py_slice(run, call->self, call->arg[1], call->arg[2], py_none()).text;
}

static py_value has_affix(jinja_run *run, const jinja_call *call)
{
    py_text text = searched_part(run, call);
    py_value wanted = call->arg[0];
    py_list choices =
        wanted.kind == PY_TUPLE ? *wanted.list : (py_list){.items = &wanted, .count = 1};
    for (size_t i = 0; i < choices.count; i++) {
        py_text affix = mr_py_as_text(run, choices.items[i]);
        mr_jinja_count_steps(run, 1 + affix.length / 256);
        if (call->variant == PY_LEFT ? py_starts(text, affix) : py_ends(text, affix))
            return py_bool(true);
    }
    return py_bool(false);
}

static size_t find_from_side(jinja_run *run, py_text text, py_text part, py_side side)
{
    return side == PY_LEFT ? mr_py_find(run, text, part, 0) : mr_py_find_last(run, text, part);
}

static py_value find(jinja_run *run, const jinja_call *call)
{
    py_text text = searched_part(run, call);
    size_t at = find_from_side(run, text, mr_py_as_text(run, call->arg[0]), call->variant);
    if (at == PY_NOT_FOUND) return py_int(-1);
    return py_int((int64_t)mr_py_characters(
        py_span(call->self.text, 0, text.data + at - call->self.text.data)));
}

static py_value find_or_raise(jinja_run *run, const jinja_call *call)
{
    py_value index = find(run, call);
    if (index.integer < 0) jinja_raise(run, "'index' did not find its argument");
    return index;
}

static py_value count(jinja_run *run, const jinja_call *call)
{
    py_text text = searched_part(run, call), part = mr_py_as_text(run, call->arg[0]);
    if (!part.length) return py_int((int64_t)mr_py_characters(text) + 1);
    int64_t found = 0;
    for (size_t at = 0; (at = mr_py_find(run, text, part, at)) != PY_NOT_FOUND; at += part.length)
        found++;
    return py_int(found);
}

static py_value replace(jinja_run *run, const jinja_call *call)
{
    py_text text = call->self.text, old = mr_py_as_text(run, call->arg[0]);
    py_text new =
        mr_py_as_text(run, call->self.markup ? mr_py_escape(run, call->arg[1]) : call->arg[1]);
    int64_t left = py_given(call->arg[2]) ? mr_py_as_integer(run, call->arg[2]) : -1;
    py_writer out = {.run = run};
    size_t copied = 0;
    for (size_t at = 0; left && (at = mr_py_find(run, text, old, at)) != PY_NOT_FOUND;
         left -= left > 0) {
        mr_py_write(&out, py_span(text, copied, at));
        mr_py_write(&out, new);
        copied = at += old.length;
        if (at == text.length && !old.length) break;
        if (!old.length) mr_py_next(text, &at); /* "" is found between any two characters */
    }
    mr_py_write(&out, py_span(text, copied, text.length));
    return py_string_like(call->self, py_written(&out));
}

/* ---- Splitting and joining ------------------------------------------------------------------- */

/* Takes one piece off that side of `*rest`, and the separator after it. False if there is none. */
static bool cut_at_separator(jinja_run *run, py_text *piece, py_text *rest, py_text separator,
                             py_side side)
{
    size_t at = find_from_side(run, *rest, separator, side);
    if (at == PY_NOT_FOUND) return false;
    py_text before = py_span(*rest, 0, at),
            after = py_span(*rest, at + separator.length, rest->length);
    *piece = side == PY_LEFT ? before : after;
    *rest = side == PY_LEFT ? after : before;
    return true;
}

static bool cut_at_space(jinja_run *run, py_text *piece, py_text *rest, py_side side)
{
    py_text text = *rest;
    bool left = side == PY_LEFT;
    for (size_t at = left ? 0 : text.length; left ? at < text.length : at > 0;) {
        size_t edge = at;
        mr_jinja_count_steps(run, 1);
        if (!mr_py_in_class(left ? mr_py_next(text, &at) : mr_py_previous(text, &at), PY_SPACE))
            continue;
        py_text before = py_span(text, 0, edge), after = py_span(text, edge, text.length);
        *piece = left ? before : after;
        *rest = mr_py_strip(run, left ? after : before, side, NULL);
        return true;
    }
    return false;
}

static py_text read_separator(jinja_run *run, py_value separator)
{
    if (!mr_py_as_text(run, separator).length) jinja_raise(run, "a separator cannot be empty");
    return separator.text;
}

static py_value split(jinja_run *run, const jinja_call *call)
{
    py_side side = call->variant;
    bool on_space = !py_given(call->arg[0]);
    py_text separator = on_space ? py_text_of("") : read_separator(run, call->arg[0]);
    py_text piece,
        rest = on_space ? mr_py_strip(run, call->self.text, side, NULL) : call->self.text;
    py_value pieces = mr_py_new_list(run, PY_LIST, 0);
    for (int64_t left = mr_py_as_integer(run, py_or(call->arg[1], py_int(-1))); left;
         left -= left > 0) {
        if (!(on_space ? cut_at_space(run, &piece, &rest, side)
                       : cut_at_separator(run, &piece, &rest, separator, side)))
            break;
        mr_py_push(run, pieces.list, py_string_like(call->self, piece));
    }
    if (rest.length || !on_space) mr_py_push(run, pieces.list, py_string_like(call->self, rest));
    if (side == PY_RIGHT) mr_py_reverse(pieces.list);
    return pieces;
}

static py_value partition(jinja_run *run, const jinja_call *call)
{
    py_text piece, rest = call->self.text, separator = read_separator(run, call->arg[0]);
    if (cut_at_separator(run, &piece, &rest, separator, call->variant)) {
        /* The separator as it stood in the text, where it may have been the request's. */
        size_t at = call->variant == PY_LEFT ? piece.length : rest.length;
        separator = py_span(call->self.text, at, at + separator.length);
    } else {
        piece = rest;
        separator = rest = py_text_of("");
    }
    py_value parts = mr_py_pair(run, py_string(piece), py_string(separator));
    mr_py_push(run, parts.list, py_string(rest));
    if (call->variant == PY_RIGHT) mr_py_reverse(parts.list);
    return parts;
}

py_value mr_py_split_lines(jinja_run *run, py_text text, bool keep_ends)
{
    py_value lines = mr_py_new_list(run, PY_LIST, 0);
    size_t start = 0;
    mr_jinja_count_steps(run, text.length);
    for (size_t at = 0; at < text.length;) {
        size_t end = at;
        int32_t code = mr_py_next(text, &at);
        if (!mr_py_in_class(code, PY_LINE_BREAK)) continue;
        at += code == '\r' && at < text.length && text.data[at] == '\n';
        mr_py_push(run, lines.list, py_string(py_span(text, start, keep_ends ? at : end)));
        start = at;
    }
    if (start < text.length)
        mr_py_push(run, lines.list, py_string(py_span(text, start, text.length)));
    return lines;
}

static py_value split_lines(jinja_run *run, const jinja_call *call)
{
    return mr_py_split_lines(run, call->self.text, mr_py_truth(call->arg[0]));
}

static py_value join(jinja_run *run, const jinja_call *call)
{
    py_list strings = mr_py_iterate(run, call->arg[0]);
    return py_string(mr_py_join(run, call->self.text, &strings));
}

/* ---- Layout ---------------------------------------------------------------------------------- */

/* The variant is the side that gets the padding. */
static py_value pad(jinja_run *run, const jinja_call *call)
{
    int64_t width = mr_py_as_integer(run, call->arg[0]),
            length = (int64_t)mr_py_length(run, call->self);
    py_text fill = mr_py_as_text(run, py_or(call->arg[1], py_word(" ")));
    if (mr_py_characters(fill) != 1) jinja_raise(run, "the fill must be one character");
    if (width <= length) return call->self;
    int64_t room = width - length, before = call->variant == PY_LEFT ? room : 0;
    if (call->variant == PY_BOTH) before = room / 2 + (room & width & 1);
    py_writer out = {.run = run};
    mr_py_write_repeated(&out, fill, before);
    mr_py_write(&out, call->self.text);
    mr_py_write_repeated(&out, fill, room - before);
    return py_string_like(call->self, py_written(&out));
}

static py_value zfill(jinja_run *run, const jinja_call *call)
{
    py_text text = call->self.text;
    int64_t width = mr_py_as_integer(run, call->arg[0]), length = (int64_t)mr_py_characters(text);
    size_t sign = text.length && (text.data[0] == '-' || text.data[0] == '+');
    py_writer out = {.run = run};
    mr_py_write(&out, py_span(text, 0, sign));
    if (width > length) mr_py_write_repeated(&out, py_text_of("0"), width - length);
    mr_py_write(&out, py_span(text, sign, text.length));
    return py_string_like(call->self, py_written(&out));
}

static py_value expand_tabs(jinja_run *run, const jinja_call *call)
{
    int64_t size = mr_py_as_integer(run, py_or(call->arg[0], py_int(8))), column = 0;
    py_writer out = {.run = run};
    for (size_t at = 0; at < call->self.text.length;) {
        int32_t code = mr_py_next(call->self.text, &at);
        if (code != '\t')
            mr_py_write_code(&out, code);
        else if (size > 0)
            mr_py_write_repeated(&out, py_text_of(" "), size - column % size);
        column = code == '\t' || code == '\n' || code == '\r' ? 0 : column + 1;
    }
    return py_string_like(call->self, py_written(&out));
}

/* ---- Classes of characters ------------------------------------------------------------------- */

static py_value is_all(jinja_run *run, const jinja_call *call)
{
    py_text text = call->self.text;
    bool may_be_empty = call->variant == PY_ASCII || call->variant == PY_PRINTABLE;
    return py_bool((text.length || may_be_empty) &&
                   mr_py_skip(run, text, 0, call->variant) == text.length);
}

static py_value is_identifier(jinja_run *run, const jinja_call *call)
{
    py_text text = call->self.text;
    return py_bool(text.length && !mr_py_skip(run, text, 0, PY_NUMERIC) &&
                   mr_py_skip(run, text, 0, PY_WORD) == text.length);
}

static py_value has_case(jinja_run *run, const jinja_call *call)
{
    py_text text = call->self.text;
    mr_jinja_count_steps(run, text.length);
    for (size_t at = 0; at < text.length;)
        if (mr_py_in_class(mr_py_next(text, &at), PY_CASED))
            return py_bool(py_same(text, mr_py_change_case(run, text, call->variant)));
    return py_bool(false);
}

static py_value unsupported(jinja_run *run, const jinja_call *call)
{
    (void)call;
    jinja_unsupported(run, "the methods 'encode', 'maketrans' and 'translate' are not supported");
}

const jinja_builtin mr_jinja_string_methods[] = {
    {"strip", strip, "chars?", PY_BOTH},
    {"lstrip", strip, "chars?", PY_LEFT},
    {"rstrip", strip, "chars?", PY_RIGHT},
    {"removeprefix", remove_affix, "prefix", PY_LEFT},
    {"removesuffix", remove_affix, "suffix", PY_RIGHT},
    {"startswith", has_affix, "prefix start? end?", PY_LEFT},
    {"endswith", has_affix, "suffix start? end?", PY_RIGHT},
    {"find", find, "sub start? end?", PY_LEFT},
    {"rfind", find, "sub start? end?", PY_RIGHT},
    {"index", find_or_raise, "sub start? end?", PY_LEFT},
    {"rindex", find_or_raise, "sub start? end?", PY_RIGHT},
    {"count", count, "sub start? end?", 0},
    {"replace", replace, "old new count?", 0},
    {"split", split, "sep? maxsplit?", PY_LEFT},
    {"rsplit", split, "sep? maxsplit?", PY_RIGHT},
    {"partition", partition, "sep", PY_LEFT},
    {"rpartition", partition, "sep", PY_RIGHT},
    {"splitlines", split_lines, "keepends?", 0},
    {"join", join, "iterable", 0},
    {"lower", change_case, "", PY_LOWER},
    {"upper", change_case, "", PY_UPPER},
    {"title", change_case, "", PY_TITLE},
    {"capitalize", change_case, "", PY_CAPITALIZE},
    {"swapcase", change_case, "", PY_SWAP},
    {"casefold", change_case, "", PY_FOLD},
    {"ljust", pad, "width fillchar?", PY_RIGHT},
    {"rjust", pad, "width fillchar?", PY_LEFT},
    {"center", pad, "width fillchar?", PY_BOTH},
    {"zfill", zfill, "width", 0},
    {"expandtabs", expand_tabs, "tabsize?", 0},
    {"isspace", is_all, "", PY_SPACE},
    {"isalpha", is_all, "", PY_ALPHA},
    {"isalnum", is_all, "", PY_ALNUM},
    {"isdecimal", is_all, "", PY_DECIMAL},
    {"isdigit", is_all, "", PY_DIGIT},
    {"isnumeric", is_all, "", PY_NUMERIC},
    {"isascii", is_all, "", PY_ASCII},
    {"isprintable", is_all, "", PY_PRINTABLE},
    {"isidentifier", is_identifier, "", 0},
    {"islower", has_case, "", PY_LOWER},
    {"isupper", has_case, "", PY_UPPER},
    {"istitle", has_case, "", PY_TITLE},
    {"encode", unsupported, "*", 0},
    {"maketrans", unsupported, "*", 0},
    {"translate", unsupported, "*", 0},
    {0},
};
