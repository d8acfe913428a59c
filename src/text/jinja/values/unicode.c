#include "text/jinja/values/unicode.h"

#include <utf8proc.h>

#include "base/utf8.h"

enum {
    DOTTED_I = 0x130,
    IOTA_BELOW = 0x345,
    CAPITAL_SIGMA = 0x3A3,
    IOTA = 0x3B9,
    FINAL_SIGMA = 0x3C2
};
enum { LONGEST_FOLD = 3 };

int32_t mr_py_next(py_text text, size_t *offset)
{
    int32_t code;
    *offset += mr_utf8_read(&code, text.data + *offset, text.length - *offset);
    return code;
}

int32_t mr_py_previous(py_text text, size_t *offset)
{
    while (--*offset && (text.data[*offset] & 0xC0) == 0x80) continue;
    size_t start = *offset;
    return mr_py_next(text, &start);
}

size_t mr_py_characters(py_text text)
{
    return mr_utf8_count(text.data, text.length);
}

size_t mr_py_offset(py_text text, size_t index)
{
    size_t offset = 0;
    for (; index && offset < text.length; index--) mr_py_next(text, &offset);
    return offset;
}

size_t mr_py_find(jinja_run *run, py_text text, py_text part, size_t from)
{
    const char *found = memmem(text.data + from, text.length - from, part.data, part.length);
    size_t end = found ? (size_t)(found - text.data) : text.length;
    mr_jinja_count_steps(run, 1 + (end - from + part.length) / 16);
    return found ? end : PY_NOT_FOUND;
}

size_t mr_py_find_last(jinja_run *run, py_text text, py_text part)
{
    for (size_t end = text.length + 1; end-- > part.length;) {
        mr_jinja_count_steps(run, 1 + part.length / 256);
        if (py_ends(py_span(text, 0, end), part)) return end - part.length;
    }
    return PY_NOT_FOUND;
}

static bool is_line_break(int32_t code)
{
    return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

/* Superscripts, subscripts and circled digits, which no category sets apart. */
static bool is_styled_digit(int32_t code)
{
    return code == 0xB2 || code == 0xB3 || code == 0xB9 || code == 0x2070 ||
           (code >= 0x2074 && code <= 0x2079) || (code >= 0x2080 && code <= 0x2089) ||
           (code >= 0x2460 && code <= 0x2468);
}

bool mr_py_in_class(int32_t code, py_class class)
{
    utf8proc_category_t category = utf8proc_category(code);
    bool letter = category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
    bool number = category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO;
    switch (class) {
    case PY_SPACE:
        return category == UTF8PROC_CATEGORY_ZS || code == '\t' || code == 0x1F ||
               is_line_break(code);
    case PY_LINE_BREAK: return is_line_break(code);
    case PY_ALPHA: return letter;
    case PY_DECIMAL: return category == UTF8PROC_CATEGORY_ND;
    case PY_DIGIT: return category == UTF8PROC_CATEGORY_ND || is_styled_digit(code);
    case PY_NUMERIC: return number;
    case PY_ALNUM: return letter || number;
    case PY_WORD: return letter || number || code == '_';
    case PY_ASCII: return code < 0x80;
    case PY_PRINTABLE:
        return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
    case PY_LOWERCASE:
        return category == UTF8PROC_CATEGORY_LL || (!letter && utf8proc_toupper(code) != code);
    case PY_UPPERCASE:
        return category == UTF8PROC_CATEGORY_LU || (!letter && utf8proc_tolower(code) != code);
    case PY_CASED:
        return category == UTF8PROC_CATEGORY_LT || mr_py_in_class(code, PY_LOWERCASE) ||
               mr_py_in_class(code, PY_UPPERCASE);
    }
    return false;
}

size_t mr_py_skip(jinja_run *run, py_text text, size_t from, py_class class)
{
    for (size_t at = from; at < text.length && mr_py_in_class(mr_py_next(text, &at), class);
         from = at)
        mr_jinja_count_steps(run, 1);
    return from;
}

static bool is_stripped(jinja_run *run, int32_t code, const py_text *characters)
{
    mr_jinja_count_steps(run, characters ? 1 + characters->length / 2 : 1);
    if (!characters) return mr_py_in_class(code, PY_SPACE);
    for (size_t at = 0; at < characters->length;)
        if (mr_py_next(*characters, &at) == code) return true;
    return false;
}

py_text mr_py_strip(jinja_run *run, py_text text, py_side side, const py_text *characters)
{
    size_t from = 0, to = text.length;
    if (side & PY_LEFT)
        for (size_t at = from; at < to && is_stripped(run, mr_py_next(text, &at), characters);)
            from = at;
    if (side & PY_RIGHT)
        for (size_t at = to; at > from && is_stripped(run, mr_py_previous(text, &at), characters);)
            to = at;
    return py_span(text, from, to);
}

/* ---- Case ------------------------------------------------------------------------------------ */

/* Whether the nearest character that way, not counting marks and apostrophes, has case. */
static bool touches_cased(py_text text, size_t at, bool forwards)
{
    while (forwards ? at < text.length : at > 0) {
        int32_t code = forwards ? mr_py_next(text, &at) : mr_py_previous(text, &at);
        bool ignored = utf8proc_category(code) == UTF8PROC_CATEGORY_MN || code == '\'' ||
                       code == '.' || code == ':' || code == 0x2019;
        if (!ignored) return mr_py_in_class(code, PY_CASED);
    }
    return false;
}

static void write_lower(py_writer *out, int32_t code, py_text text, size_t start, size_t end)
{
    if (code == DOTTED_I)
        py_put(out, "i\u0307");
    else if (code == CAPITAL_SIGMA && touches_cased(text, start, false) &&
             !touches_cased(text, end, true))
        mr_py_write_code(out, FINAL_SIGMA);
    else
        mr_py_write_code(out, utf8proc_tolower(code));
}

/* utf8proc maps one character to one, except when it folds. The letters whose capital is several
 * (ß and SS, ﬁ and FI) are those that fold to several, so capitals are made from the fold. */
static void write_mapped(py_writer *out, int32_t code, py_case change)
{
    int32_t parts[LONGEST_FOLD];
    utf8proc_ssize_t count =
        utf8proc_decompose_char(code, parts, LONGEST_FOLD, UTF8PROC_CASEFOLD, NULL);
    bool has_title =
        change == PY_TITLE && utf8proc_category(utf8proc_totitle(code)) == UTF8PROC_CATEGORY_LT;
    if (change != PY_FOLD && (count < 2 || has_title || mr_py_in_class(code, PY_UPPERCASE))) {
        parts[0] = code;
        count = 1;
    }
    bool in_word = false;
    for (utf8proc_ssize_t i = 0; i < count; i++) {
        if (change == PY_UPPER) parts[i] = utf8proc_toupper(parts[i]);
        if (change == PY_TITLE && !in_word) parts[i] = utf8proc_totitle(parts[i]);
        if (change == PY_TITLE && parts[i] == IOTA) parts[i] = IOTA_BELOW; /* as before the fold */
        in_word |= mr_py_in_class(parts[i], PY_CASED);
        mr_py_write_code(out, parts[i]);
    }
}

py_text mr_py_change_case(jinja_run *run, py_text text, py_case change)
{
    py_writer out = {.run = run};
    bool in_word = false;
    mr_jinja_count_steps(run, text.length);
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        int32_t code = mr_py_next(text, &end);
        py_case mapping = change;
        if (change == PY_TITLE && in_word) mapping = PY_LOWER;
        if (change == PY_CAPITALIZE) mapping = start ? PY_LOWER : PY_TITLE;
        if (change == PY_SWAP) mapping = mr_py_in_class(code, PY_UPPERCASE) ? PY_LOWER : PY_UPPER;
        if (mapping == PY_LOWER)
            write_lower(&out, code, text, start, end);
        else
            write_mapped(&out, code, mapping);
        in_word = mr_py_in_class(code, PY_CASED);
    }
    return py_written(&out);
}
