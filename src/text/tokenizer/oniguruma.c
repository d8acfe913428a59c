#include "text/tokenizer/oniguruma.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/utf8.h"

/* Character classes that PCRE2 defines differently: its \s includes U+180E, its \w lacks combining
 * marks, and its \h is horizontal space rather than a hex digit. */
static const struct {
    char letter, negation;
    const char *members;
    const char *bare; /* more members, which Oniguruma gives it only outside brackets */
} CLASSES[] = {
    {'s', 'S', "\\t-\\r\\x{85}\\p{Z}", ""},
    {'h', 'H', "0-9A-Fa-f", ""},
    {'w', 'W',
     "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{24B6}-\\x{24E9}\\x{1F130}-\\x{1F149}"
     "\\x{1F150}-\\x{1F169}\\x{1F170}-\\x{1F189}",
     "²³¹¼½¾"},
};

typedef struct translation {
    mr_buffer *out;
    mr_slice rest;
    int class_depth;
} translation;

static bool at(const translation *t, const char *text)
{
    return mr_slice_starts(t->rest, mr_slice_of(text));
}

/* Takes `length` bytes of the source, and writes `text` for them. */
static void rewrite(translation *t, size_t length, const char *text)
{
    mr_buffer_append_string(t->out, text);
    t->rest = mr_slice_part(t->rest, length, t->rest.length);
}

static void copy(translation *t, size_t length)
{
    mr_buffer_append(t->out, t->rest.data, length);
    rewrite(t, length, "");
}

/* The length up to and including the next `byte`, or 0. */
static size_t length_through(const translation *t, char byte)
{
    const char *hit = memchr(t->rest.data, byte, t->rest.length);
    return hit ? hit + 1 - t->rest.data : 0;
}

static mr_status refuse(const char *construct, mr_error *err)
{
    return mr_fail(err, MR_ERR_UNSUPPORTED, "%s is not supported", construct);
}

static bool compiles(const char *expression)
{
    int problem;
    PCRE2_SIZE offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)expression, PCRE2_ZERO_TERMINATED, PCRE2_UTF,
                                     &problem, &offset, NULL);
    bool valid = code != NULL;
    pcre2_code_free(code);
    return valid;
}

/* Since 10.40 PCRE2's \p{Han} takes in the punctuation used with Han; \p{sc:Han} does not. */
static void translate_property(translation *t, size_t length)
{
    size_t start = t->out->length;
    mr_buffer_printf(t->out, "%.3ssc:%.*s", t->rest.data, (int)length - 3, t->rest.data + 3);
    if (t->out->failed || compiles(t->out->data + start)) {
        rewrite(t, length, "");
    } else {
        mr_buffer_truncate(t->out, start);
        copy(t, length);
    }
}

static mr_status translate_escape(translation *t, mr_error *err)
{
    if (t->rest.length < 2) return mr_fail(err, MR_ERR_FORMAT, "it ends in a backslash");
    char letter = t->rest.data[1];
    for (size_t i = 0; i < MR_COUNT(CLASSES); i++) {
        bool negated = letter == CLASSES[i].negation;
        if (!negated && letter != CLASSES[i].letter) continue;
        if (!t->class_depth)
            mr_buffer_printf(t->out, "[%s%s%s]", negated ? "^" : "", CLASSES[i].members,
                             CLASSES[i].bare);
        else if (negated && letter != 'S')
            return refuse("\\W or \\H inside a class", err);
        else
            mr_buffer_append_string(t->out, negated ? "\\P{White_Space}" : CLASSES[i].members);
        rewrite(t, 2, "");
        return MR_OK;
    }
    size_t braced = t->rest.length > 2 && t->rest.data[2] == '{' ? length_through(t, '}') : 0;
    if ((letter == 'p' || letter == 'P') && braced) {
        translate_property(t, braced);
    } else if (letter == 'u' && t->rest.length >= 6) {
        mr_buffer_printf(t->out, "\\x{%.4s}", t->rest.data + 2);
        rewrite(t, 6, "");
    } else if (letter == 'v') {
        rewrite(t, 2, "\\x{B}");
    } else if (letter == 'K' || letter == 'C') { /* either could end a match out of place */
        return refuse(letter == 'K' ? "\\K" : "\\C", err);
    } else {
        copy(t, letter == 'x' && braced ? braced : 2);
    }
    return MR_OK;
}

/* A class within a class is their union, so its brackets can go. */
static mr_status translate_in_class(translation *t, mr_error *err)
{
    if (at(t, "&&")) return refuse("the intersection of classes (&&)", err);
    if (at(t, "[^")) return refuse("a negated class inside a class", err);
    if (at(t, "[:") && length_through(t, ']')) {
        copy(t, length_through(t, ']'));
    } else if (at(t, "[")) {
        t->class_depth++;
        rewrite(t, 1, "");
    } else if (at(t, "]")) {
        rewrite(t, 1, --t->class_depth ? "" : "]");
    } else {
        copy(t, 1);
    }
    return MR_OK;
}

/* The length of a {n}, {n,m}, {n,} or {,m} at the front, or 0. */
static size_t interval_length(const translation *t)
{
    size_t length = at(t, "{") ? length_through(t, '}') : 0;
    for (size_t i = 1; i + 1 < length; i++)
        if (!isdigit((uint8_t)t->rest.data[i]) && t->rest.data[i] != ',') return 0;
    return length > 2 && !at(t, "{,}") ? length : 0;
}

/* `atom` is the offset in the output of the repeated item. */
static mr_status translate_interval(translation *t, size_t atom, mr_error *err)
{
    bool after_group = t->out->length == atom + 1 && t->out->data[atom] == ')';
    size_t length = interval_length(t);
    rewrite(t, 1, at(t, "{,") ? "{0" : "{");
    copy(t, length - 1);
    if (!at(t, "+")) return MR_OK;
    /* x{1,3}+ is possessive to PCRE2, but (?:x{1,3})+ to Oniguruma. */
    if (after_group) return refuse("{n,m}+ after a group", err);
    mr_buffer_append_string(t->out, "(?:)");
    if (t->out->failed) return mr_fail_memory(err);
    char *start = t->out->data + atom;
    memmove(start + 3, start, t->out->length - 4 - atom);
    memcpy(start, (char[]){'(', '?', ':'}, 3);
    return MR_OK;
}

mr_status mr_oniguruma_translate(mr_buffer *out, mr_slice source, mr_error *err)
{
    translation t = {.out = out, .rest = source};
    size_t atom = 0;
    while (t.rest.length) {
        if (!t.class_depth && interval_length(&t)) {
            MR_TRY(translate_interval(&t, atom, err));
            continue;
        }
        if (!t.class_depth) atom = out->length;
        if (at(&t, "\\")) {
            MR_TRY(translate_escape(&t, err));
        } else if (t.class_depth) {
            MR_TRY(translate_in_class(&t, err));
        } else if (at(&t, "[")) {
            t.class_depth = 1;
            copy(&t, at(&t, "[^") ? 2 : 1);
            if (at(&t, "]")) copy(&t, 1);
        } else if (at(&t, "(?m")) { /* the flag that lets a dot match a newline */
            rewrite(&t, 3, "(?s");
        } else {
            int32_t code;
            copy(&t, mr_utf8_read(&code, t.rest.data, t.rest.length));
        }
    }
    return out->failed ? mr_fail_memory(err) : MR_OK;
}
