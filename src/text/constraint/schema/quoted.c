#include "text/constraint/schema/quoted.h"

#include <stdio.h>

#include "base/numbers.h"
#include "text/constraint/ambiguity.h"
#include "text/constraint/unquoted.h"

static bool needs_escape(int32_t code)
{
    return code < ' ' || code == '"' || code == '\\';
}

static int32_t quote(mr_grammar *grammar, int32_t next)
{
    return mr_grammar_text(grammar, "\"", next);
}

/* What follows the backslash. */
static int32_t encode_escape(mr_grammar *grammar, int32_t code, int32_t next)
{
    static const char SHORT[] = {['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n', ['\r'] = 'r',
                                 ['\t'] = 't', ['"'] = '"',  ['\\'] = '\\'};
    char text[8] = {SHORT[code]};
    if (!SHORT[code]) snprintf(text, sizeof text, "u%04x", (uint8_t)code);
    return mr_grammar_text(grammar, text, next);
}

int32_t mr_quoted_character(mr_patterns *patterns, int32_t set)
{
    static const mr_range UNESCAPED[] = {
        {' ', '"' - 1}, {'"' + 1, '\\' - 1}, {'\\' + 1, MR_LAST_CHARACTER}};
    if (set < 0) return MR_DEAD;
    int32_t *rule = &patterns->sets.items[set].value, escapes = MR_DEAD;
    if (*rule >= 0) return *rule;

    mr_grammar *g = patterns->grammar;
    size_t count;
    const mr_range *ranges = mr_set_ranges(&count, patterns, set);
    for (size_t i = 0; i < count; i++)
        for (int32_t code = ranges[i].low; code <= MR_MIN(ranges[i].high, '\\'); code++)
            if (needs_escape(code))
                escapes = mr_grammar_either(g, escapes, encode_escape(g, code, MR_RETURN));
    *rule = mr_grammar_text(g, "\\", escapes);
    for (size_t i = 0; i < MR_COUNT(UNESCAPED); i++)
        *rule =
            mr_grammar_either(g, *rule, mr_unquoted_within(patterns, set, UNESCAPED[i], MR_RETURN));
    return *rule;
}

static int32_t hex_digits(mr_grammar *grammar, int count, int32_t next)
{
    while (count--) next = mr_grammar_one_of(grammar, "0123456789abcdefABCDEF", next);
    return next;
}

int32_t mr_quoted_optional_escape(mr_grammar *g)
{
    int32_t second = mr_grammar_one_of(g, "cdefCDEF", hex_digits(g, 2, MR_RETURN));
    second = mr_grammar_text(g, "\\u", mr_grammar_one_of(g, "dD", second));
    int32_t pair = mr_grammar_one_of(g, "89abAB", hex_digits(g, 2, second));
    int32_t below_pairs = mr_grammar_range(g, '0', '7', hex_digits(g, 2, MR_RETURN));
    int32_t with_d = mr_grammar_one_of(g, "dD", mr_grammar_either(g, pair, below_pairs));
    int32_t others = mr_grammar_one_of(g, "0123456789abcefABCEF", hex_digits(g, 3, MR_RETURN));
    int32_t coded = mr_grammar_text(g, "\\u", mr_grammar_either(g, with_d, others));
    return mr_grammar_either(g, coded, mr_grammar_text(g, "\\/", MR_RETURN));
}

int32_t mr_quoted_any_text(mr_patterns *patterns, mr_range length)
{
    mr_grammar *grammar = patterns->grammar;
    if (grammar->any_character == MR_DEAD) {
        int32_t usual =
            mr_quoted_character(patterns, mr_set_of_range(patterns, 0, MR_LAST_CHARACTER));
        grammar->any_character =
            mr_grammar_either(grammar, usual, mr_quoted_optional_escape(grammar));
    }
    int32_t text = mr_grammar_repeat(grammar, grammar->any_character, length.low, length.high,
                                     quote(grammar, MR_RETURN));
    return mr_ambiguity_add_cost(grammar, MR_COST_STRING, quote(grammar, text));
}

int32_t mr_quoted_literal(mr_grammar *grammar, const char *text, size_t length, int32_t next)
{
    next = quote(grammar, next);
    while (length--)
        next = needs_escape((uint8_t)text[length])
                   ? mr_grammar_text(grammar, "\\",
                                     encode_escape(grammar, (uint8_t)text[length], next))
                   : mr_grammar_bytes(grammar, text + length, 1, next);
    return quote(grammar, next);
}

/* ---- Python ---------------------------------------------------------------------------------- */

/* The escapes of a character, with their backslash; MR_DEAD if it has none. */
static int32_t python_escapes(mr_grammar *g, int32_t code, int32_t next)
{
    if (code == '\'') return mr_grammar_text(g, "\\'", next);
    if (!needs_escape(code)) return MR_DEAD;
    char hex[8];
    snprintf(hex, sizeof hex, "x%02x", (uint8_t)code);
    int32_t coded = code < ' ' ? mr_grammar_text(g, hex, next) : MR_DEAD;
    return mr_grammar_text(g, "\\", mr_grammar_either(g, encode_escape(g, code, next), coded));
}

int32_t mr_python_character(mr_patterns *patterns, int32_t set, char mark)
{
    const mr_range unescaped[] = {
        {1, mark - 1}, {mark + 1, '\\' - 1}, {'\\' + 1, MR_LAST_CHARACTER}};
    if (set < 0) return MR_DEAD;
    mr_grammar *g = patterns->grammar;
    int32_t rule = MR_DEAD;
    size_t count;
    const mr_range *ranges = mr_set_ranges(&count, patterns, set);
    for (size_t i = 0; i < count; i++)
        for (int32_t code = ranges[i].low; code <= MR_MIN(ranges[i].high, '\\'); code++)
            rule = mr_grammar_either(g, rule, python_escapes(g, code, MR_RETURN));
    for (size_t i = 0; i < MR_COUNT(unescaped); i++)
        rule =
            mr_grammar_either(g, rule, mr_unquoted_within(patterns, set, unescaped[i], MR_RETURN));
    return rule;
}

int32_t mr_python_literal(mr_grammar *g, mr_slice text, char mark, int32_t next)
{
    next = mr_grammar_bytes(g, &mark, 1, next);
    for (size_t i = text.length; i--;) {
        const char *at = text.data + i;
        bool may_be_raw = *at && *at != mark && *at != '\\';
        next = mr_grammar_either(g, python_escapes(g, (uint8_t)*at, next),
                                 may_be_raw ? mr_grammar_bytes(g, at, 1, next) : MR_DEAD);
    }
    return mr_grammar_bytes(g, &mark, 1, next);
}
