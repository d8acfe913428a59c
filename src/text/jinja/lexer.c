#include "text/jinja/lexer.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/utf8.h"
#include "text/jinja/values/unicode.h"

typedef struct lexer {
    jinja_run *run;
    py_text source;
    size_t at;
    size_t counted; /* run->line is the line of this offset */
    jinja_token *tokens;
    size_t count, capacity;
} lexer;

static void count_lines(lexer *lex, size_t offset)
{
    for (; lex->counted < offset; lex->counted++)
        lex->run->line += lex->source.data[lex->counted] == '\n';
}

static jinja_token *emit(lexer *lex, jinja_token_kind kind, size_t from, size_t to)
{
    count_lines(lex, from);
    lex->tokens =
        mr_jinja_grow(lex->run, lex->tokens, lex->count, &lex->capacity, sizeof *lex->tokens);
    lex->tokens[lex->count] =
        (jinja_token){.kind = kind, .line = lex->run->line, .text = py_span(lex->source, from, to)};
    return &lex->tokens[lex->count++];
}

static char peek(const lexer *lex, size_t ahead)
{
    return lex->at + ahead < lex->source.length ? lex->source.data[lex->at + ahead] : '\0';
}

static bool accept(lexer *lex, const char *word)
{
    if (!py_starts(py_span(lex->source, lex->at, lex->source.length), py_text_of(word)))
        return false;
    lex->at += strlen(word);
    return true;
}

static void skip_space(lexer *lex)
{
    lex->at = mr_py_skip(lex->run, lex->source, lex->at, PY_SPACE);
}

/* ---- Literals -------------------------------------------------------------------------------- */

static int digit_value(char byte)
{
    return isdigit((unsigned char)byte)    ? byte - '0'
           : isxdigit((unsigned char)byte) ? (byte | 32) - 'a' + 10
                                           : 99;
}

static int32_t read_code(lexer *lex, int base, int fewest, int most)
{
    uint32_t code = 0;
    int count = 0;
    for (; count < most && digit_value(peek(lex, 0)) < base; count++, lex->at++)
        code = code * base + digit_value(peek(lex, 0));
    if (count < fewest) jinja_malformed(lex->run, "an escape in a string lacks digits");
    return (int32_t)code;
}

static void read_escape(lexer *lex, py_writer *out)
{
    static const char escaped[] = "\\'\"abfnrtv", plain[] = "\\'\"\a\b\f\n\r\t\v";
    char letter = peek(lex, 0);
    const char *known = letter ? strchr(escaped, letter) : NULL;
    int digits = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (known || digits) lex->at++;
    if (known)
        mr_py_write_code(out, plain[known - escaped]);
    else if (digits)
        mr_py_write_code(out, read_code(lex, 16, digits, digits));
    else if (digit_value(letter) < 8)
        mr_py_write_code(out, read_code(lex, 8, 1, 3));
    else if (letter == 'N')
        jinja_unsupported(lex->run, "the escape \\N{...} is not supported");
    else if (!accept(lex, "\n"))
        py_put(out, "\\");
}

static py_value read_string(lexer *lex)
{
    py_writer out = {.run = lex->run};
    const char quote[] = {lex->source.data[lex->at++], '\0'};
    while (!accept(lex, quote)) {
        if (lex->at == lex->source.length) jinja_malformed(lex->run, "a string is not closed");
        if (accept(lex, "\\"))
            read_escape(lex, &out);
        else
            mr_py_write_code(&out, mr_py_next(lex->source, &lex->at));
    }
    return py_string(py_written(&out));
}

static void read_digits(lexer *lex, py_writer *out, int base)
{
    for (; digit_value(peek(lex, peek(lex, 0) == '_')) < base; lex->at++)
        if (peek(lex, 0) != '_') mr_py_write_code(out, peek(lex, 0));
}

/* Copies the `length` bytes that introduce a fraction or an exponent, and its digits, if any. */
static bool read_float_part(lexer *lex, py_writer *out, size_t length)
{
    if (digit_value(peek(lex, length)) >= 10) return false;
    mr_py_write(out, py_span(lex->source, lex->at, lex->at + length));
    lex->at += length;
    read_digits(lex, out, 10);
    return true;
}

static py_value read_number(lexer *lex)
{
    bool is_index = lex->source.data[lex->at - 1] == '.'; /* as in pairs.0.1 */
    char prefix = peek(lex, 0) == '0' ? peek(lex, 1) | 32 : 0;
    int base = prefix == 'x' ? 16 : prefix == 'o' ? 8 : prefix == 'b' ? 2 : 10;
    if (base != 10) lex->at += 2;
    py_writer digits = {.run = lex->run};
    read_digits(lex, &digits, base);
    if (base == 10 && !is_index) {
        bool is_float = peek(lex, 0) == '.' && read_float_part(lex, &digits, 1);
        if ((peek(lex, 0) | 32) == 'e')
            is_float |=
                read_float_part(lex, &digits, peek(lex, 1) == '+' || peek(lex, 1) == '-' ? 2 : 1);
        if (is_float) return py_float(strtod(mr_py_c_string(lex->run, py_written(&digits)), NULL));
    }
    unsigned long long value = strtoull(mr_py_c_string(lex->run, py_written(&digits)), NULL, base);
    if (value > INT64_MAX) jinja_unsupported(lex->run, "integers beyond 64 bits are not supported");
    return py_int((int64_t)value);
}

/* ---- Tags ------------------------------------------------------------------------------------ */

/* Takes the end of a statement or a comment, and the whitespace that goes with it. */
static bool accept_block_end(lexer *lex, char mark)
{
    char sign = peek(lex, 0) == '-' || peek(lex, 0) == '+' ? peek(lex, 0) : 0;
    if (peek(lex, !!sign) != mark || peek(lex, !!sign + 1) != '}') return false;
    lex->at += !!sign + 2;
    if (sign == '-') skip_space(lex);
    if (!sign) accept(lex, "\n"); /* trim_blocks */
    return true;
}

static bool accept_print_end(lexer *lex)
{
    if (!accept(lex, "-}}")) return accept(lex, "}}");
    skip_space(lex);
    return true;
}

static void read_symbol(lexer *lex, int *brackets)
{
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    for (size_t i = 0; i < MR_COUNT(pairs); i++)
        if (accept(lex, pairs[i])) return;
    size_t start = lex->at;
    int32_t code = mr_py_next(lex->source, &lex->at);
    if (!code || code > '~' || !strchr("+-*/%~<>=.:|,;()[]{}", code))
        jinja_malformed(lex->run, "unexpected character '%.*s'",
                        PY_SHOW(py_span(lex->source, start, lex->at)));
    if (strchr("([{", code)) ++*brackets;
    if (strchr(")]}", code) && --*brackets < 0) jinja_malformed(lex->run, "unexpected '%c'", code);
}

static void read_tag(lexer *lex, bool is_print)
{
    int brackets = 0, line = lex->run->line;
    for (;;) {
        skip_space(lex);
        size_t start = lex->at;
        count_lines(lex, start);
        if (start == lex->source.length)
            jinja_malformed(lex->run, "the tag that opens on line %d is not closed", line);
        if (!brackets && (is_print ? accept_print_end(lex) : accept_block_end(lex, '%'))) {
            emit(lex, TOKEN_CLOSE, start, start);
            return;
        }
        char first = peek(lex, 0);
        if (first == '"' || first == '\'' || digit_value(first) < 10) {
            py_value value = digit_value(first) < 10 ? read_number(lex) : read_string(lex);
            emit(lex, TOKEN_LITERAL, start, lex->at)->value = value;
        } else if ((lex->at = mr_py_skip(lex->run, lex->source, start, PY_WORD)) > start) {
            emit(lex, TOKEN_NAME, start, lex->at);
        } else {
            read_symbol(lex, &brackets);
            emit(lex, TOKEN_SYMBOL, start, lex->at);
        }
    }
}

/* Emits the text from `start` up to the tag at the cursor, less the whitespace that the tag strips,
 * and moves the cursor into the tag. */
static void open_tag(lexer *lex, size_t start)
{
    py_text text = py_span(lex->source, start, lex->at);
    bool is_print = peek(lex, 1) == '{';
    lex->at += 2;
    if (accept(lex, "-")) {
        text = mr_py_strip(lex->run, text, PY_RIGHT, NULL);
    } else if (!accept(lex, "+") && !is_print) { /* lstrip_blocks */
        const char *newline = memrchr(text.data, '\n', text.length);
        size_t line_start = newline ? (size_t)(newline + 1 - text.data) : 0;
        bool begins_line = newline || !start || lex->source.data[start - 1] == '\n';
        if (begins_line && mr_py_skip(lex->run, text, line_start, PY_SPACE) == text.length)
            text.length = line_start;
    }
    if (text.length) emit(lex, TOKEN_TEXT, start, start + text.length);
    count_lines(lex, lex->at);
}

/* Takes `word` and the whitespace around it if the tag holds nothing else. */
static bool accept_lone_word(lexer *lex, const char *word)
{
    lexer ahead = *lex;
    skip_space(&ahead);
    if (!accept(&ahead, word)) return false;
    skip_space(&ahead);
    size_t end = ahead.at;
    if (!accept_block_end(&ahead, '%')) return false;
    lex->at = end;
    return true;
}

static void read_raw(lexer *lex)
{
    if (!accept(lex, "%}")) accept_block_end(lex, '%'); /* this tag alone keeps its newline */
    for (size_t start = lex->at; lex->at < lex->source.length; lex->at++) {
        lexer ahead = *lex;
        if (!accept(&ahead, "{%-") && !accept(&ahead, "{%+") && !accept(&ahead, "{%")) continue;
        if (!accept_lone_word(&ahead, "endraw")) continue;
        open_tag(lex, start);
        lex->at = ahead.at;
        accept_block_end(lex, '%');
        return;
    }
    jinja_malformed(lex->run, "'raw' has no 'endraw'");
}

static void skip_comment(lexer *lex)
{
    for (; !accept_block_end(lex, '#'); lex->at++)
        if (lex->at == lex->source.length) jinja_malformed(lex->run, "a comment is not closed");
}

/* Converts every line ending to \n and drops one trailing newline, as Jinja2 does by default. */
static py_text normalise(jinja_run *run, py_text source)
{
    size_t valid = mr_utf8_valid_length(source.data, source.length);
    py_writer out = {.run = run};
    for (size_t i = 0; i < valid; i++) {
        if (source.data[i] == '\r' && i + 1 < valid && source.data[i + 1] == '\n') continue;
        mr_py_write(&out, source.data[i] == '\r' ? py_text_of("\n") : py_span(source, i, i + 1));
    }
    py_text text = py_written(&out);
    if (valid < source.length) {
        for (size_t i = 0; i < text.length; i++) run->line += text.data[i] == '\n';
        jinja_malformed(run, "the template is not UTF-8");
    }
    text.length -= py_ends(text, py_text_of("\n"));
    return text;
}

const jinja_token *mr_jinja_lex(jinja_run *run, py_text source)
{
    lexer lex = {.run = run, .source = normalise(run, source)};
    size_t start = 0;
    while (lex.at < lex.source.length) {
        char kind = peek(&lex, 0) == '{' ? peek(&lex, 1) : 0;
        if (kind != '{' && kind != '%' && kind != '#') {
            lex.at++;
            continue;
        }
        open_tag(&lex, start);
        if (kind == '#') {
            skip_comment(&lex);
        } else if (kind == '%' && accept_lone_word(&lex, "raw")) {
            read_raw(&lex);
        } else {
            emit(&lex, kind == '{' ? TOKEN_PRINT : TOKEN_STATEMENT, lex.at, lex.at);
            read_tag(&lex, kind == '{');
        }
        start = lex.at;
    }
    if (start < lex.at) emit(&lex, TOKEN_TEXT, start, lex.at);
    emit(&lex, TOKEN_END, lex.at, lex.at);
    return lex.tokens;
}
