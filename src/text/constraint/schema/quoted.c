#include "text/constraint/schema/quoted.h"

#include <stdio.h>

#include "base/numbers.h"
#include "text/constraint/ambiguity.h"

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

/* The ranges of a set that have not been passed. */
typedef struct set_cursor {
    const mr_range *ranges;
    size_t count;
} set_cursor;

/* The set's first character from `code` on, or one beyond the last. Passes the ranges before it. */
static int32_t first_from(set_cursor *set, int32_t code)
{
    while (set->count && set->ranges->high < code) set->ranges++, set->count--;
    return set->count ? MR_MAX(code, set->ranges->low) : MR_LAST_CHARACTER + 1;
}

/* Encodes the set's characters in `zone` as UTF-8. The current byte has the bits `lead` set, and
 * `tail` bytes follow it. The result is a trie, so it is deterministic even for a set like
 * \p{L}. */
static int32_t encode_utf8(mr_grammar *grammar, set_cursor *set, mr_range zone, int lead, int tail)
{
    int shift = 6 * tail;
    int32_t rest = (1 << shift) - 1, bits = lead ? 0x3F : 0x7F, start = MR_DEAD;
    for (int32_t from = zone.low, to; (from = first_from(set, from)) <= zone.high; from = to + 1) {
        mr_range block = {from, MR_MIN(from | rest, zone.high)}; /* all with this byte */
        int32_t end = MR_MIN(set->ranges->high, zone.high);
        to = !(from & rest) && end >= (from | rest) ? ((end + 1) & ~rest) - 1 : block.high;
        int32_t next = tail ? encode_utf8(grammar, set, block, 0x80, tail - 1) : MR_RETURN;
        next = mr_grammar_range(grammar, lead | (from >> shift & bits), lead | (to >> shift & bits),
                                next);
        start = mr_grammar_either(grammar, start, next);
    }
    return start;
}

/* The rule for one character of a set. */
static int32_t encode_set(mr_patterns *patterns, int32_t number)
{
    static const struct {
        mr_range range;
        int lead, tail;
    } ZONES[] = {{{' ', '"' - 1}, 0, 0},     {{'"' + 1, '\\' - 1}, 0, 0},
                 {{'\\' + 1, 0x7F}, 0, 0},   {{0x80, 0x7FF}, 0xC0, 1},
                 {{0x800, 0xFFFF}, 0xE0, 2}, {{0x10000, MR_LAST_CHARACTER}, 0xF0, 3}};
    if (number < 0) return MR_DEAD;
    int32_t *rule = &patterns->sets.items[number].value, escapes = MR_DEAD;
    if (*rule >= 0) return *rule;

    mr_grammar *g = patterns->grammar;
    set_cursor set;
    set.ranges = mr_set_ranges(&set.count, patterns, number);
    set_cursor escaped = set;
    for (int32_t code = 0; (code = first_from(&escaped, code)) <= '\\'; code++)
        if (needs_escape(code))
            escapes = mr_grammar_either(g, escapes, encode_escape(g, code, MR_RETURN));
    *rule = mr_grammar_text(g, "\\", escapes);
    for (size_t i = 0; i < MR_COUNT(ZONES); i++)
        *rule = mr_grammar_either(
            g, *rule, encode_utf8(g, &set, ZONES[i].range, ZONES[i].lead, ZONES[i].tail));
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

int32_t mr_quoted_any_text(mr_patterns *patterns, mr_range length, int32_t next)
{
    mr_grammar *grammar = patterns->grammar;
    if (grammar->any_character == MR_DEAD) {
        int32_t usual = encode_set(patterns, mr_set_of_range(patterns, 0, MR_LAST_CHARACTER));
        grammar->any_character = mr_grammar_either(grammar, usual, optional_escapes(grammar));
    }
    int32_t text = mr_grammar_repeat(grammar, grammar->any_character, length.low, length.high,
                                     quote(grammar, next));
    return mr_ambiguity_add_cost(grammar, MR_COST_STRING, quote(grammar, text));
}

int32_t mr_quoted_pattern(mr_patterns *patterns, mr_pattern pattern, mr_range length, int32_t next)
{
    mr_grammar *grammar = patterns->grammar;
    int32_t start = mr_pattern_intersect(patterns, pattern, MR_ANY_TEXT, length).start;
    if (start == MR_DEAD) return MR_DEAD;
    if (pattern.is_nfa && pattern.size > MR_MAX_NFA_SIZE)
        return mr_grammar_fail(
            grammar, MR_ERR_UNSUPPORTED,
            "the schema is too ambiguous: it puts a \"pattern\" that can be read in many ways "
            "on a string with another, or with a \"format\"");
    mr_node_kind kind = pattern.is_nfa ? MR_NODE_REPEAT : MR_NODE_DFA_CHARACTER;
    for (size_t i = start, end = grammar->count; i < end; i++) { /* a fresh copy, ours to rewrite */
        mr_node node = grammar->nodes[i];
        if (node.kind != MR_NODE_SET) continue;
        int32_t rule = encode_set(patterns, node.low);
        grammar->nodes[i] = (mr_node){kind, 1, 1, node.next, rule};
    }
    start = quote(grammar, mr_grammar_call(grammar, start, quote(grammar, next)));
    return mr_ambiguity_add_cost(
        grammar, pattern.is_nfa ? mr_ambiguity_of_nfa(pattern.size) : MR_COST_DFA, start);
}

int32_t mr_quoted_string(mr_patterns *patterns, mr_pattern pattern, mr_range length, int32_t next)
{
    return pattern.start < 0 ? mr_quoted_any_text(patterns, length, next)
                             : mr_quoted_pattern(patterns, pattern, length, next);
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
