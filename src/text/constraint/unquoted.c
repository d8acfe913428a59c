#include "text/constraint/unquoted.h"

#include "base/numbers.h"

const mr_range MR_UTF8_ZONES[] = {
    {0, 0x7F}, {0x80, 0x7FF}, {0x800, 0xFFFF}, {0x10000, MR_LAST_CHARACTER}};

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
 * `tail` bytes and then `after` follow it. The result is a trie, so it is deterministic even for a
 * set like \p{L}. */
static int32_t encode_utf8(mr_grammar *grammar, set_cursor *set, mr_range zone, int lead, int tail,
                           int32_t after)
{
    int shift = 6 * tail;
    int32_t rest = (1 << shift) - 1, bits = lead ? 0x3F : 0x7F, start = MR_DEAD;
    for (int32_t from = zone.low, to; (from = first_from(set, from)) <= zone.high; from = to + 1) {
        mr_range block = {from, MR_MIN(from | rest, zone.high)}; /* all with this byte */
        int32_t end = MR_MIN(set->ranges->high, zone.high);
        to = !(from & rest) && end >= (from | rest) ? ((end + 1) & ~rest) - 1 : block.high;
        int32_t next = tail ? encode_utf8(grammar, set, block, 0x80, tail - 1, after) : after;
        next = mr_grammar_range(grammar, lead | (from >> shift & bits), lead | (to >> shift & bits),
                                next);
        start = mr_grammar_either(grammar, start, next);
    }
    return start;
}

int32_t mr_unquoted_within(mr_patterns *patterns, int32_t set, mr_range within, int32_t next)
{
    static const int LEADS[] = {0, 0xC0, 0xE0, 0xF0};
    mr_grammar *g = patterns->grammar;
    int32_t start = MR_DEAD;
    set_cursor rest;
    rest.ranges = mr_set_ranges(&rest.count, patterns, set);
    for (size_t tail = 0; tail < MR_COUNT(LEADS) && !mr_grammar_failed(g); tail++) {
        mr_range zone = {MR_MAX(within.low, MR_UTF8_ZONES[tail].low),
                         MR_MIN(within.high, MR_UTF8_ZONES[tail].high)};
        if (zone.low <= zone.high)
            start =
                mr_grammar_either(g, start, encode_utf8(g, &rest, zone, LEADS[tail], tail, next));
    }
    return start;
}

int32_t mr_unquoted_character(mr_patterns *patterns, int32_t set, int32_t next)
{
    return mr_unquoted_within(patterns, set, (mr_range){0, MR_LAST_CHARACTER}, next);
}

/* Whether a ) closes nothing, and so would close the group that anchors the regex. */
static bool has_stray_parenthesis(mr_slice regex)
{
    bool in_brackets = false;
    ptrdiff_t depth = 0;
    for (size_t i = 0; i < regex.length && depth >= 0; i++) {
        char c = regex.data[i];
        if (c == '\\')
            i++;
        else if (in_brackets || c == '[')
            in_brackets = c != ']';
        else
            depth += (c == '(') - (c == ')');
    }
    return depth < 0;
}

static mr_pattern anchored(mr_patterns *patterns, mr_slice regex)
{
    mr_buffer whole = {0};
    mr_buffer_append_string(&whole, "^(?:");
    mr_slice_append(&whole, regex);
    mr_buffer_append_string(&whole, ")$");
    if (whole.failed) mr_grammar_fail_memory(patterns->grammar);
    mr_pattern pattern = mr_pattern_from_regex(patterns, mr_slice_buffer(&whole), 1);
    mr_buffer_release(&whole);
    return mr_pattern_intersect(patterns, pattern, MR_ANY_TEXT, MR_ANY_LENGTH);
}

int32_t mr_unquoted_regex(mr_grammar *grammar, mr_slice regex, int32_t next)
{
    if (has_stray_parenthesis(regex))
        return mr_grammar_fail(grammar, MR_ERR_ARGUMENT, "a ) closes nothing");
    mr_patterns patterns = {.grammar =
                                grammar}; /* its own, as the sets' values are rules of ours */
    mr_pattern pattern = anchored(&patterns, regex);
    mr_node_kind kind = pattern.is_nfa ? MR_NODE_REPEAT : MR_NODE_DFA_CHARACTER;
    for (int32_t i = grammar->count; pattern.start != MR_DEAD && i-- > pattern.start;) {
        if (grammar->nodes[i].kind != MR_NODE_SET) continue;
        int32_t set = grammar->nodes[i].low, *rule = &patterns.sets.items[set].value;
        if (*rule < 0) *rule = mr_unquoted_character(&patterns, set, MR_RETURN);
        grammar->nodes[i] = (mr_node){kind, 1, 1, grammar->nodes[i].next, *rule};
    }
    mr_patterns_release(&patterns);
    return mr_grammar_call(grammar, pattern.start, next);
}
