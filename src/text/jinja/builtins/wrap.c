#include "text/jinja/builtins/wrap.h"

#include "text/jinja/values/unicode.h"

/* The text as characters. Positions here are indices, and may be out of range. */
typedef struct paragraph {
    int32_t *codes;
    size_t *offsets; /* one more than `length` */
    int64_t length;
} paragraph;

static bool is_one_of(const paragraph *text, int64_t at, const char *choices)
{
    return at >= 0 && at < text->length && text->codes[at] && text->codes[at] < 0x80 &&
           strchr(choices, text->codes[at]);
}

static bool is_in(const paragraph *text, int64_t at, py_class class)
{
    return at >= 0 && at < text->length && mr_py_in_class(text->codes[at], class);
}

static bool is_blank(const paragraph *text, int64_t at)
{
    return is_one_of(text, at, " \t\n\v\f\r");
}

static bool is_letter(const paragraph *text, int64_t at)
{
    return is_in(text, at, PY_WORD) && !is_in(text, at, PY_DECIMAL);
}

/* The end of a dash that joins two words--like this--if one begins here; else 0. */
static int64_t dash_end(const paragraph *text, int64_t at)
{
    if (!is_in(text, at - 1, PY_WORD) && !is_one_of(text, at - 1, "!\"'&.,?")) return 0;
    int64_t end = at;
    while (is_one_of(text, end, "-")) end++;
    return end - at >= 2 && is_in(text, end, PY_WORD) ? end : 0;
}

/* A hyphen may end a line if two letters come before it and two after, perhaps hyphenated too. */
static bool is_breaking_hyphen(const paragraph *text, int64_t at)
{
    return is_one_of(text, at, "-") && is_letter(text, at - 1) && is_letter(text, at + 1) &&
           is_letter(text, at - 2 - is_one_of(text, at - 2, "-")) &&
           is_letter(text, at + 2 + is_one_of(text, at + 2, "-"));
}

/* Lines break between chunks: runs of whitespace, words, and the parts of hyphenated words. */
static int64_t chunk_end(const paragraph *text, int64_t start, bool break_on_hyphens)
{
    bool blank = is_blank(text, start), splits = break_on_hyphens && !blank;
    if (splits && dash_end(text, start)) return dash_end(text, start);
    int64_t end = start + 1;
    for (; end < text->length && is_blank(text, end) == blank; end++) {
        if (splits && is_breaking_hyphen(text, end)) return end + 1;
        if (splits && dash_end(text, end)) break;
    }
    return end;
}

/* Where to cut a chunk that no line could hold: after its last hyphen that fits, or at `limit`. */
static int64_t cut_long_word(const paragraph *text, int64_t start, int64_t limit, bool at_hyphen)
{
    int64_t first = start;
    while (is_one_of(text, first, "-")) first++;
    for (int64_t at = limit - 1; at_hyphen && at > first; at--)
        if (is_one_of(text, at, "-")) return at + 1;
    return limit;
}

static bool is_all_space(const paragraph *text, int64_t from, int64_t to)
{
    while (from < to && is_in(text, from, PY_SPACE)) from++;
    return from == to;
}

static paragraph decode(jinja_run *run, py_text source)
{
    paragraph text = {
        .codes = mr_jinja_alloc(run, source.length, sizeof *text.codes),
        .offsets = mr_jinja_alloc(run, source.length + 1, sizeof *text.offsets),
    };
    for (size_t at = 0; at < source.length; text.offsets[++text.length] = at)
        text.codes[text.length] = mr_py_next(source, &at);
    return text;
}

py_list mr_py_wrap(jinja_run *run, py_text source, const py_wrapping *rules)
{
    if (rules->width < 1) jinja_raise(run, "a width must be positive");
    paragraph text = decode(run, source);
    py_list lines = {0};
    int64_t at = 0, end = chunk_end(&text, 0, rules->break_on_hyphens); /* of the next chunk */
    while (at < text.length) {
        if (lines.count && is_all_space(&text, at, end)) {
            at = end;
            end = chunk_end(&text, at, rules->break_on_hyphens);
        }
        int64_t start = at, last = at; /* where the line and its last chunk begin */
        while (at < text.length &&
               (end - start <= rules->width || (at == start && !rules->break_long_words))) {
            last = at;
            at = end;
            end = chunk_end(&text, at, rules->break_on_hyphens);
        }
        if (at < text.length && end - at > rules->width && rules->break_long_words) {
            last = at;
            at = cut_long_word(&text, at, start + rules->width, rules->break_on_hyphens);
        }
        int64_t stop = is_all_space(&text, last, at) ? last : at;
        if (stop > start)
            mr_py_push(run, &lines,
                       py_string(py_span(source, text.offsets[start], text.offsets[stop])));
    }
    return lines;
}
