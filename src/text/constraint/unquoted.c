#include "text/constraint/unquoted.h"

#include "base/numbers.h"

/* A byte with the bits `lead` set, and `tail` bytes after it, which together spell a number in
 * `range`. The range is split wherever the later bytes would depend on the first. */
static int32_t write_range(mr_grammar *g, mr_range range, int lead, int tail, int32_t next)
{
    if (range.low > range.high) return MR_DEAD;
    int32_t rest = (1 << 6 * tail) - 1, first = range.low >> 6 * tail,
            last = range.high >> 6 * tail;
    mr_range later = {range.low & rest, range.high & rest};
    if (first < last && (later.low || later.high < rest)) {
        int32_t split = later.low ? (range.low | rest) + 1 : range.high & ~rest;
        int32_t below = write_range(g, (mr_range){range.low, split - 1}, lead, tail, next);
        return mr_grammar_either(g, below,
                                 write_range(g, (mr_range){split, range.high}, lead, tail, next));
    }
    if (tail) next = write_range(g, later, 0x80, tail - 1, next);
    return mr_grammar_range(g, lead | first, lead | last, next);
}

int32_t mr_unquoted_character(mr_patterns *patterns, int32_t set, int32_t next)
{
    static const int32_t FIRST_CODES[] = {0, 0x80, 0x800, 0x10000, MR_LAST_CHARACTER + 1};
    static const int LEADS[] = {0, 0xC0, 0xE0, 0xF0};
    mr_grammar *g = patterns->grammar;
    int32_t start = MR_DEAD;
    size_t count;
    const mr_range *ranges = mr_set_ranges(&count, patterns, set);
    for (size_t i = 0; i < count && !mr_grammar_failed(g); i++) {
        for (size_t tail = 0; tail < MR_COUNT(LEADS); tail++) {
            mr_range part = {MR_MAX(ranges[i].low, FIRST_CODES[tail]),
                             MR_MIN(ranges[i].high, FIRST_CODES[tail + 1] - 1)};
            start = mr_grammar_either(g, start, write_range(g, part, LEADS[tail], tail, next));
        }
    }
    return start;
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
