#include "base/json_reader.h"

#include <errno.h>
#include <float.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"

typedef struct reader {
    const char *at, *end;
    size_t flags;
    mr_buffer stack; /* the key of each open object, terminated, and then the token at hand */
    const char *fault;
} reader;

static json_t *fail(reader *in, const char *what)
{
    in->fault = what;
    return NULL;
}

static json_t *lack(reader *in, const char *what)
{
    return fail(in, in->at < in->end ? what : "the text ends too soon");
}

static bool take(reader *in, const char *word)
{
    size_t length = strlen(word);
    if ((size_t)(in->end - in->at) < length || memcmp(in->at, word, length) != 0) return false;
    in->at += length;
    return true;
}

static void skip_space(reader *in)
{
    while (take(in, " ") || take(in, "\n") || take(in, "\r") || take(in, "\t")) continue;
}

static bool take_mark(reader *in, const char *mark)
{
    skip_space(in);
    return take(in, mark);
}

/* ---- Strings --------------------------------------------------------------------------------- */

/* The UTF-16 unit of a \uXXXX, or -1. */
static int32_t read_unit(const char *text, size_t length)
{
    char digits[5] = "";
    if (length < 6 || text[0] != '\\' || text[1] != 'u') return -1;
    memcpy(digits, text + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? strtol(digits, NULL, 16) : -1;
}

size_t mr_json_unescape(mr_buffer *out, const char *text, size_t length)
{
    static const char LETTERS[] = "\"\\/bfnrt", MEANINGS[] = "\"\\/\b\f\n\r\t";
    if (length < 2 || text[0] != '\\') return 0;
    const char *letter = memchr(LETTERS, text[1], sizeof LETTERS - 1);
    if (letter) {
        mr_buffer_append_byte(out, MEANINGS[letter - LETTERS]);
        return 2;
    }
    int32_t code = read_unit(text, length);
    if (code < 0) return 0;
    int32_t low = read_unit(text + 6, length - 6);
    bool paired = code >= 0xD800 && code < 0xDC00 && low >= 0xDC00 && low < 0xE000;
    if (paired)
        code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
    else if (code >= 0xD800 && code < 0xE000)
        code = 0xFFFD; /* JavaScript's clients cut a tool's result inside an emoji */
    mr_utf8_append(out, code);
    return paired ? 12 : 6;
}

/* Pushes what stands between the opening quote, which has been taken, and the closing one. */
static bool push_string(reader *in, bool is_key)
{
    for (;;) {
        const char *stop = in->at;
        while (stop < in->end && *stop != '"' && *stop != '\\' && (uint8_t)*stop >= ' ') stop++;
        size_t valid = mr_utf8_valid_length(in->at, stop - in->at);
        mr_buffer_append(&in->stack, in->at, valid);
        in->at += valid;
        if (in->at < stop) return fail(in, "a string is not UTF-8");
        if (take(in, "\"")) return !in->stack.failed;

        if (is_key && take(in, "\\u0000")) { /* jansson's keys end at a zero */
            if (!(in->flags & MR_JSON_LIKE_PYTHON)) return fail(in, "a key holds \\u0000");
            mr_utf8_append(&in->stack, 0x10FFFF);
            continue;
        }
        size_t used = mr_json_unescape(&in->stack, in->at, in->end - in->at);
        if (!used) return lack(in, "a string holds a control character or a bad escape");
        in->at += used;
    }
}

static json_t *read_string(reader *in)
{
    size_t base = in->stack.length;
    if (!push_string(in, false)) return NULL;
    return json_stringn_nocheck(in->stack.data + base, in->stack.length - base);
}

/* ---- Numbers --------------------------------------------------------------------------------- */

static bool take_digits(reader *in)
{
    const char *start = in->at;
    while (in->at < in->end && *in->at >= '0' && *in->at <= '9') in->at++;
    return in->at > start;
}

static json_t *to_real(reader *in, const char *text)
{
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0); /* not the program's decimal comma */
    if (!plain) return NULL;
    double real = strtod_l(text, NULL, plain);
    freelocale(plain);
    if (isinf(real) && in->flags & MR_JSON_LIKE_PYTHON) real = copysign(DBL_MAX, real);
    return isinf(real) ? fail(in, "a number is too large") : json_real(real);
}

static json_t *read_number(reader *in)
{
    const char *start = in->at;
    take(in, "-");
    if (!take(in, "0") && !take_digits(in)) return lack(in, "expected a value");
    const char *whole_end = in->at;
    if (take(in, ".") && !take_digits(in)) return lack(in, "expected a digit");
    if (take(in, "e") || take(in, "E")) {
        if (!take(in, "+")) take(in, "-");
        if (!take_digits(in)) return lack(in, "expected a digit");
    }

    size_t base = in->stack.length;
    mr_buffer_append(&in->stack, start, in->at - start);
    if (in->stack.failed) return NULL;
    const char *text = in->stack.data + base;
    if (in->at > whole_end || in->flags & JSON_DECODE_INT_AS_REAL) return to_real(in, text);
    errno = 0;
    json_int_t integer = strtoll(text, NULL, 10);
    if (!errno) return json_integer(integer);
    if (in->flags & MR_JSON_LIKE_PYTHON) return to_real(in, text);
    if (!(in->flags & MR_JSON_ROUND_INTEGERS)) return fail(in, "a number is too large");
    json_t *real = to_real(in, text);
    long double closer = strtold(text, NULL); /* exact up to 2^64 */
    if (real && fabs(json_real_value(real)) > fabsl(closer))
        json_real_set(real, nextafter(json_real_value(real), 0));
    return real;
}

/* ---- Values ---------------------------------------------------------------------------------- */

static json_t *read_value(reader *in);

static bool read_item(reader *in, json_t *array)
{
    return json_array_append_new(array, read_value(in)) == 0;
}

static bool read_member(reader *in, json_t *object)
{
    size_t key = in->stack.length;
    if (!take_mark(in, "\"")) return lack(in, "expected a key in double quotes");
    if (!push_string(in, true)) return false;
    if (in->flags & JSON_REJECT_DUPLICATES && json_object_get(object, in->stack.data + key))
        return fail(in, "a key is a duplicate");
    if (!take_mark(in, ":")) return lack(in, "expected ':'");
    mr_buffer_append_byte(&in->stack, '\0');
    json_t *value = read_value(in); /* which may move the stack */
    bool added = json_object_set_new_nocheck(object, in->stack.data + key, value) == 0;
    mr_buffer_truncate(&in->stack, key);
    return added;
}

static json_t *fill(reader *in, json_t *container)
{
    bool is_array = json_is_array(container), good = container;
    const char *close = is_array ? "]" : "}";
    if (good && take_mark(in, close)) return container;
    while (good && (is_array ? read_item : read_member)(in, container)) {
        if (take_mark(in, close)) return container;
        good = take(in, ",") || lack(in, is_array ? "expected ',' or ']'" : "expected ',' or '}'");
    }
    json_decref(container);
    return NULL;
}

static json_t *read_value(reader *in)
{
    if (take_mark(in, "{")) return fill(in, json_object());
    if (take(in, "[")) return fill(in, json_array());
    if (take(in, "true")) return json_true();
    if (take(in, "false")) return json_false();
    if (take(in, "null")) return json_null();
    if (in->flags & MR_JSON_LIKE_PYTHON) {
        if (take(in, "NaN")) return json_real(MR_JSON_NAN);
        if (take(in, "Infinity")) return json_real(DBL_MAX);
        if (take(in, "-Infinity")) return json_real(-DBL_MAX);
    }
    size_t base = in->stack.length;
    json_t *value = take(in, "\"") ? read_string(in) : read_number(in);
    mr_buffer_truncate(&in->stack, base);
    return value;
}

json_t *mr_json_read(const char *text, size_t length, size_t flags, mr_json_fault *fault)
{
    reader in = {.at = text, .end = text + length, .flags = flags};
    if (flags & MR_JSON_LIKE_PYTHON) take(&in, "\xEF\xBB\xBF");
    skip_space(&in);
    bool admitted = flags & JSON_DECODE_ANY || (in.at < in.end && (*in.at == '{' || *in.at == '['));
    json_t *value = admitted ? read_value(&in) : lack(&in, "expected '{' or '['");
    if (value) skip_space(&in);
    if (value && in.at < in.end) fail(&in, "more follows the value");

    *fault = (mr_json_fault){in.stack.failed ? NULL : in.fault, in.at - text};
    bool failed = in.fault || in.stack.failed;
    mr_buffer_release(&in.stack);
    if (failed) json_decref(value);
    return failed ? NULL : value;
}
