#include "text/constraint/spelling.h"

#include <stdio.h>

#include "base/numbers.h"

static bool needs_escape(int32_t code)
{
    return code < ' ' || code == '"' || code == '\\';
}

static int32_t quote(mr_grammar *grammar, int32_t next)
{
    return mr_grammar_text(grammar, "\"", next);
}

static int32_t spell_escape(mr_grammar *grammar, int32_t code, int32_t next)
{
    static const char SHORT[] = {['\b'] = 'b', ['\f'] = 'f', ['\n'] = 'n', ['\r'] = 'r',
                                 ['\t'] = 't', ['"'] = '"',  ['\\'] = '\\'};
    char text[8] = {'\\', SHORT[code]};
    if (!SHORT[code]) snprintf(text, sizeof text, "\\u%04x", (uint8_t)code);
    return mr_grammar_text(grammar, text, next);
}

/* Characters whose UTF-8 has `tail` bytes after the one at hand, which has the bits `lead` set.
 * The range is cut until each piece is a range of this byte followed by the same rest. */
static int32_t spell_utf8(mr_grammar *grammar, int32_t low, int32_t high, int lead, int tail)
{
    if (low > high) return MR_DEAD;
    if (!tail) return mr_grammar_range(grammar, lead | low, lead | high, MR_RETURN);
    int shift = 6 * tail;
    int32_t rest = (1 << shift) - 1;
    if (low >> shift != high >> shift && (low & rest || ~high & rest)) {
        int32_t cut = low & rest ? (low | rest) + 1 : high & ~rest;
        int32_t below = spell_utf8(grammar, low, cut - 1, lead, tail);
        return mr_grammar_either(grammar, below, spell_utf8(grammar, cut, high, lead, tail));
    }
    return mr_grammar_range(grammar, lead | low >> shift, lead | high >> shift,
                            spell_utf8(grammar, low & rest, high & rest, 0x80, tail - 1));
}

static int32_t spell_range(mr_grammar *grammar, mr_range range)
{
    static const struct {
        int32_t low, high;
        int lead, tail;
    } ZONES[] = {
        {0, ' ' - 1, 0, 0},        {' ', '"' - 1, 0, 0},     {'"', '"', 0, 0},
        {'"' + 1, '\\' - 1, 0, 0}, {'\\', '\\', 0, 0},       {'\\' + 1, 0x7F, 0, 0},
        {0x80, 0x7FF, 0xC0, 1},    {0x800, 0xFFFF, 0xE0, 2}, {0x10000, MR_LAST_CHARACTER, 0xF0, 3}};
    int32_t start = MR_DEAD;
    for (size_t i = 0; i < MR_COUNT(ZONES); i++) {
        int32_t low = MR_MAX(range.low, ZONES[i].low), high = MR_MIN(range.high, ZONES[i].high);
        if (needs_escape(low))
            for (int32_t code = low; code <= high; code++)
                start = mr_grammar_either(grammar, start, spell_escape(grammar, code, MR_RETURN));
        else
            start = mr_grammar_either(grammar, start,
                                      spell_utf8(grammar, low, high, ZONES[i].lead, ZONES[i].tail));
    }
    return start;
}

/* The rule for one character of a set. */
static int32_t spell_set(mr_patterns *patterns, int32_t set)
{
    if (set < 0) return MR_DEAD;
    int32_t *rule = &patterns->sets.items[set].value;
    if (*rule >= 0) return *rule;

    size_t count;
    const mr_range *ranges = mr_set_ranges(&count, patterns, set);
    *rule = MR_DEAD;
    for (size_t i = 0; i < count; i++)
        *rule =
            mr_grammar_either(patterns->grammar, *rule, spell_range(patterns->grammar, ranges[i]));
    return *rule;
}

static int32_t hex_digits(mr_grammar *grammar, int count, int32_t next)
{
    while (count--) next = mr_grammar_one_of(grammar, "0123456789abcdefABCDEF", next);
    return next;
}

/* \/ and \uXXXX, where a surrogate comes only in a pair. */
static int32_t optional_escapes(mr_grammar *g)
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

int32_t mr_spell_any_text(mr_patterns *patterns, mr_range length, int32_t next)
{
    mr_grammar *grammar = patterns->grammar;
    if (grammar->any_character == MR_DEAD) {
        int32_t usual = spell_set(patterns, mr_set_of_range(patterns, 0, MR_LAST_CHARACTER));
        grammar->any_character = mr_grammar_either(grammar, usual, optional_escapes(grammar));
    }
    return quote(grammar, mr_grammar_repeat(grammar, grammar->any_character, length.low,
                                            length.high, quote(grammar, next)));
}

int32_t mr_spell_pattern(mr_patterns *patterns, int32_t pattern, mr_range length, int32_t next)
{
    mr_grammar *grammar = patterns->grammar;
    int32_t any_text = mr_pattern_any_text(patterns, MR_RETURN);
    int32_t start = mr_pattern_intersect(patterns, pattern, any_text, length);
    if (start == MR_DEAD) return MR_DEAD;
    for (size_t i = start, end = grammar->count; i < end; i++) { /* a fresh copy, ours to rewrite */
        mr_node node = grammar->nodes[i];
        if (node.kind != MR_NODE_SET) continue;
        int32_t rule = spell_set(patterns, node.low);
        grammar->nodes[i] = (mr_node){MR_NODE_REPEAT, 1, 1, node.next, rule};
    }
    return quote(grammar, mr_grammar_call(grammar, start, quote(grammar, next)));
}

int32_t mr_spell_literal(mr_grammar *grammar, const char *text, size_t length, int32_t next)
{
    next = quote(grammar, next);
    while (length--)
        next = needs_escape((uint8_t)text[length])
                   ? spell_escape(grammar, (uint8_t)text[length], next)
                   : mr_grammar_bytes(grammar, text + length, 1, next);
    return quote(grammar, next);
}
