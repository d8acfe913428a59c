#include "text/reply/converter.h"

#include "base/memory.h"
#include "base/utf8.h"

json_t *mr_decode_json(mr_buffer *out, mr_slice text)
{
    json_t *value;
    out->failed |= mr_json_decode(&value, text.data, text.length, "",
                                  JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL, NULL) == MR_ERR_MEMORY;
    return value;
}

void mr_append_escaped(mr_buffer *out, mr_slice text)
{
    size_t start = out->length;
    mr_json_append_string(out, text.data, text.length);
    if (out->failed) return;
    memmove(out->data + start, out->data + start + 1, out->length - start - 1);
    mr_buffer_truncate(out, out->length - 2);
}

static mr_progress end_value(mr_converter *converter)
{
    converter->expected = MR_EXPECT_COMMA;
    return converter->depth ? MR_PROGRESS_MORE : MR_PROGRESS_DONE;
}

/* ---- Strings --------------------------------------------------------------------------------- */

/* The code of an escape such as \u00e9, or -1 with the cursor unmoved. */
static int32_t take_code(mr_cursor *in, const char *prefix, int n_digits)
{
    const char *start = in->at;
    uint32_t code = 0;
    bool valid = cursor_take(in, prefix);
    for (int i = 0; valid && i < n_digits; i++) {
        int digit = tolower(cursor_peek(in));
        valid = isxdigit(digit);
        code = code * 16 + (isdigit(digit) ? digit - '0' : digit - 'a' + 10);
        in->at += valid;
    }
    if (valid && code <= 0x10FFFF) return (int32_t)code;
    in->at = start;
    return -1;
}

static bool is_surrogate(int32_t code)
{
    return code >= 0xD800 && code < 0xE000;
}

/* Moves over an escape that is valid in JSON. Half of a surrogate pair is not. */
static bool take_json_escape(mr_cursor *in)
{
    const char *start = in->at++;
    if (cursor_sees_any(in, "\"\\/bfnrt")) {
        in->at++;
        return true;
    }
    in->at = start;
    int32_t code = take_code(in, "\\u", 4);
    if (code >= 0 && !is_surrogate(code)) return true;
    int32_t low = is_surrogate(code) && code < 0xDC00 ? take_code(in, "\\u", 4) : -1;
    if (is_surrogate(low) && low >= 0xDC00) return true;
    in->at = start;
    return false;
}

/* Moves over any other escape, and gives its character. A backslash that escapes nothing is one. */
static int32_t take_other_escape(mr_cursor *in, bool is_python)
{
    if (cursor_take(in, "\\'")) return '\'';
    int32_t code = take_code(in, "\\u", 4);
    if (code < 0 && is_python) code = take_code(in, "\\x", 2);
    if (code < 0 && is_python) code = take_code(in, "\\U", 8);
    if (code < 0) return *in->at++;
    return is_surrogate(code) ? 0xFFFD : code;
}

static mr_progress read_escape(mr_buffer *to, mr_cursor *in, bool is_python)
{
    const char *start = in->at;
    int32_t code = take_json_escape(in) ? -1 : take_other_escape(in, is_python);
    if (in->hit_end) return MR_PROGRESS_FAILED;
    if (code < 0)
        mr_slice_append(to, cursor_since(in, start));
    else if (code < 0x80)
        mr_append_escaped(to, (mr_slice){&(char){(char)code}, 1});
    else
        mr_utf8_append(to, code);
    return MR_PROGRESS_MORE;
}

static mr_progress read_string(mr_buffer *out, mr_converter *converter, mr_cursor *in)
{
    bool is_key = converter->expected == MR_EXPECT_COLON;
    mr_buffer *to = is_key ? &converter->pending : out;
    if (cursor_take(in, converter->quote)) {
        mr_buffer_append_byte(to, '"');
        converter->quote = NULL;
        return is_key ? MR_PROGRESS_MORE : end_value(converter);
    }
    if (in->hit_end) return MR_PROGRESS_FAILED;
    bool has_escapes = !converter->quote[1];
    bool is_python = *converter->quote == '\'' || converter->notation == MR_NOTATION_KEYWORDS;
    if (*in->at == '\\' && has_escapes) return read_escape(to, in, is_python);
    mr_append_escaped(to, cursor_take_run(in, "\"'\\<[")); /* a run never hides a marker */
    return MR_PROGRESS_MORE;
}

static const char *take_quote(const mr_converter *converter, mr_cursor *in)
{
    if (cursor_take(in, "\"")) return "\"";
    if (cursor_take(in, "'")) return "'";
    bool is_gemma = converter->notation == MR_NOTATION_GEMMA && cursor_take(in, MR_GEMMA_QUOTE);
    return is_gemma ? MR_GEMMA_QUOTE : NULL;
}

/* ---- Values ---------------------------------------------------------------------------------- */

static void write_pending(mr_buffer *out, mr_converter *converter, mr_slice then)
{
    mr_slice_append(out, mr_slice_buffer(&converter->pending));
    mr_slice_append(out, then);
    mr_buffer_truncate(&converter->pending, 0);
}

/* Templates print constants as Python does, so models have learned both spellings. */
static mr_slice in_json_spelling(mr_slice word)
{
    if (mr_slice_is(word, "True")) return mr_slice_of("true");
    if (mr_slice_is(word, "False")) return mr_slice_of("false");
    return mr_slice_is(word, "None") ? mr_slice_of("null") : word;
}

static mr_progress read_constant(mr_buffer *out, mr_converter *converter, mr_cursor *in)
{
    mr_slice word = in_json_spelling(cursor_take_word(in, " ,[]{})<`\""));
    if (in->hit_end && converter->depth) return MR_PROGRESS_FAILED; /* digits may be missing */
    json_t *value = mr_decode_json(out, word);
    if (!value) return MR_PROGRESS_FAILED;
    json_decref(value);
    write_pending(out, converter, word);
    return end_value(converter);
}

static mr_progress read_value(mr_buffer *out, mr_converter *converter, mr_cursor *in)
{
    converter->quote = take_quote(converter, in);
    if (converter->quote) {
        write_pending(out, converter, mr_slice_of("\""));
        return MR_PROGRESS_MORE;
    }
    bool is_call = converter->notation == MR_NOTATION_KEYWORDS && !converter->depth;
    if (!cursor_sees_any(in, is_call ? "(" : "{[")) return read_constant(out, converter, in);
    if (converter->depth == MR_COUNT(converter->closers)) return MR_PROGRESS_FAILED;
    bool is_array = *in->at++ == '[';
    converter->closers[converter->depth++] = *(is_call ? ")" : is_array ? "]" : "}");
    converter->expected = is_array ? MR_EXPECT_VALUE : MR_EXPECT_KEY;
    write_pending(out, converter, mr_slice_of(is_array ? "[" : "{"));
    return MR_PROGRESS_MORE;
}

static mr_progress close_bracket(mr_buffer *out, mr_converter *converter)
{
    mr_slice pending = mr_slice_buffer(&converter->pending);
    if (memchr(pending.data, ',', pending.length)) mr_buffer_truncate(&converter->pending, 0);
    write_pending(out, converter,
                  mr_slice_of(converter->closers[--converter->depth] == ']' ? "]" : "}"));
    return end_value(converter);
}

/* ---- Between values -------------------------------------------------------------------------- */

static mr_progress read_space(mr_converter *converter, mr_cursor *in)
{
    for (; in->at < in->end && isspace((unsigned char)*in->at); in->at++)
        if (converter->notation == MR_NOTATION_JSON && converter->depth &&
            strchr(" \t\r\n", *in->at))
            mr_buffer_append_byte(&converter->pending, *in->at);
    return MR_PROGRESS_MORE;
}

static void hold_punctuation(mr_converter *converter, char mark)
{
    mr_buffer_append_byte(&converter->pending, mark);
    if (converter->notation != MR_NOTATION_JSON) mr_buffer_append_byte(&converter->pending, ' ');
}

/* Templates write any key as it is, whether or not it is an identifier. */
static mr_slice take_bare_key(const mr_converter *converter, mr_cursor *in)
{
    if (converter->notation == MR_NOTATION_GEMMA)
        return mr_slice_trim(cursor_take_word(in, ":,{}<"));
    if (converter->notation == MR_NOTATION_KEYWORDS && converter->depth == 1)
        return mr_slice_trim(cursor_take_word(in, "=,()<"));
    return cursor_take_name(in);
}

static mr_progress read_key(mr_converter *converter, mr_cursor *in)
{
    converter->quote = take_quote(converter, in);
    if (converter->quote) {
        mr_buffer_append_byte(&converter->pending, '"');
    } else {
        mr_slice key = take_bare_key(converter, in);
        if (!key.length || in->hit_end) return MR_PROGRESS_FAILED;
        mr_json_append_string(&converter->pending, key.data, key.length);
    }
    converter->expected = MR_EXPECT_COLON;
    return MR_PROGRESS_MORE;
}

static mr_progress read_colon(mr_converter *converter, mr_cursor *in, char closer)
{
    if (!cursor_take(in, closer == ')' ? "=" : ":")) return MR_PROGRESS_FAILED;
    hold_punctuation(converter, ':');
    converter->expected = MR_EXPECT_VALUE;
    return MR_PROGRESS_MORE;
}

static mr_progress read_comma(mr_converter *converter, mr_cursor *in, char closer)
{
    if (cursor_take(in, ",")) {
        hold_punctuation(converter, ',');
    } else if (closer == '}' && *in->at == '"') {
        mr_buffer_truncate(&converter->pending, 0);
        mr_buffer_append_string(&converter->pending, ", ");
    } else {
        return MR_PROGRESS_FAILED;
    }
    converter->expected = closer == ']' ? MR_EXPECT_VALUE : MR_EXPECT_KEY;
    return MR_PROGRESS_MORE;
}

static mr_progress step(mr_buffer *out, mr_converter *converter, mr_cursor *in)
{
    int byte = cursor_peek(in);
    if (byte < 0) return MR_PROGRESS_FAILED;
    if (converter->quote) return read_string(out, converter, in);
    if (isspace(byte)) return read_space(converter, in);
    if (!converter->depth) return read_value(out, converter, in);

    char closer = converter->closers[converter->depth - 1];
    bool in_member = converter->expected == MR_EXPECT_COLON ||
                     (converter->expected == MR_EXPECT_VALUE && closer != ']');
    if (!in_member && cursor_take_slice(in, (mr_slice){&closer, 1}))
        return close_bracket(out, converter);
    switch (converter->expected) {
    case MR_EXPECT_KEY: return read_key(converter, in);
    case MR_EXPECT_COLON: return read_colon(converter, in, closer);
    case MR_EXPECT_COMMA: return read_comma(converter, in, closer);
    default: return read_value(out, converter, in);
    }
}

/* ---- Whole values ---------------------------------------------------------------------------- */

mr_progress mr_converter_step(mr_buffer *out, mr_converter *converter, mr_cursor *in)
{
    mr_progress result = step(out, converter, in);
    out->failed |= converter->pending.failed;
    return result;
}

bool mr_converter_close(mr_buffer *out, mr_converter *converter)
{
    if (converter->quote || converter->expected != MR_EXPECT_COMMA) return false;
    mr_buffer_truncate(&converter->pending, 0);
    while (converter->depth) close_bracket(out, converter);
    return true;
}

bool mr_convert_value(mr_buffer *out, mr_slice text)
{
    size_t length = out->length;
    mr_converter converter = {0};
    mr_cursor in = {.at = text.data, .end = text.data + text.length};
    mr_progress result;
    do result = mr_converter_step(out, &converter, &in);
    while (result == MR_PROGRESS_MORE);
    mr_converter_release(&converter);
    cursor_skip_space(&in);
    if (result == MR_PROGRESS_DONE && in.at == in.end) return true;
    mr_buffer_truncate(out, length);
    return false;
}

void mr_converter_begin(mr_converter *converter, mr_notation notation)
{
    mr_buffer_truncate(&converter->pending, 0);
    *converter = (mr_converter){.notation = notation, .pending = converter->pending};
}

void mr_converter_release(mr_converter *converter)
{
    mr_buffer_release(&converter->pending);
}
