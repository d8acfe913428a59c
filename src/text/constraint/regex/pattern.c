#include "text/constraint/regex/pattern.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "base/utf8.h"

enum { FIRST_SURROGATE = 0xD800, LAST_SURROGATE = 0xDFFF, MAX_NAME_BYTES = 1024 };
enum { PAIRING_STEPS = 8 };

void mr_patterns_release(mr_patterns *patterns)
{
    mr_interner_release(&patterns->sets);
    mr_interner_release(&patterns->categories);
    mr_interner_release(&patterns->regexes);
    mr_free(patterns->compiled);
}

void mr_ranges_add(mr_ranges *ranges, int32_t low, int32_t high, mr_patterns *patterns)
{
    if (low > high) return;
    if (mr_reserve(&ranges->items, &ranges->capacity, ranges->count + 1))
        ranges->items[ranges->count++] = (mr_range){low, high};
    else
        mr_grammar_fail_memory(patterns->grammar);
}

static int compare_ranges(const void *a, const void *b)
{
    return ((const mr_range *)a)->low - ((const mr_range *)b)->low;
}

/* Replaces `ranges` with the gaps between them, which come out sorted and apart. */
static void invert(mr_ranges *ranges, mr_patterns *patterns)
{
    if (ranges->count) qsort(ranges->items, ranges->count, sizeof *ranges->items, compare_ranges);
    mr_ranges gaps = {0};
    int32_t from = 0;
    for (size_t i = 0; i < ranges->count; i++) {
        mr_ranges_add(&gaps, from, ranges->items[i].low - 1, patterns);
        from = MR_MAX(from, ranges->items[i].high + 1);
    }
    mr_ranges_add(&gaps, from, MR_LAST_CHARACTER, patterns);
    mr_free(ranges->items);
    *ranges = gaps;
}

int32_t mr_set_create(mr_patterns *patterns, mr_ranges *ranges, bool complement)
{
    mr_grammar_count_steps(patterns->grammar, 16 * ranges->count); /* for the sorting */
    if (!complement) invert(ranges, patterns);
    mr_ranges_add(ranges, FIRST_SURROGATE, LAST_SURROGATE, patterns);
    invert(ranges, patterns);
    int32_t set = mr_intern(&patterns->sets, ranges->items, ranges->count * sizeof *ranges->items);
    if (set < 0) mr_grammar_fail_memory(patterns->grammar);
    mr_free(ranges->items);
    *ranges = (mr_ranges){0};
    return set;
}

int32_t mr_set_of_range(mr_patterns *patterns, int32_t low, int32_t high)
{
    mr_ranges ranges = {0};
    mr_ranges_add(&ranges, low, high, patterns);
    return mr_set_create(patterns, &ranges, false);
}

const mr_range *mr_set_ranges(size_t *count, const mr_patterns *patterns, int32_t set)
{
    *count = set < 0 ? 0 : patterns->sets.items[set].size / sizeof(mr_range);
    return set < 0 ? NULL : patterns->sets.items[set].key;
}

void mr_ranges_add_set(mr_ranges *ranges, int32_t set, mr_patterns *patterns)
{
    size_t count;
    const mr_range *items = mr_set_ranges(&count, patterns, set);
    for (size_t i = 0; i < count; i++) mr_ranges_add(ranges, items[i].low, items[i].high, patterns);
}

/* The number of the set of characters that are in both, or -1 if there are none. */
static int32_t intersect_sets(mr_patterns *patterns, int32_t first, int32_t second)
{
    size_t n_a, n_b;
    const mr_range *a = mr_set_ranges(&n_a, patterns, first),
                   *b = mr_set_ranges(&n_b, patterns, second);
    mr_ranges both = {0};
    mr_grammar_count_steps(patterns->grammar, n_a + n_b);
    for (size_t i = 0, j = 0; i < n_a && j < n_b; a[i].high < b[j].high ? i++ : j++)
        mr_ranges_add(&both, MR_MAX(a[i].low, b[j].low), MR_MIN(a[i].high, b[j].high), patterns);
    int32_t set = -1;
    if (both.count) set = mr_intern(&patterns->sets, both.items, both.count * sizeof *both.items);
    if (both.count && set < 0) mr_grammar_fail_memory(patterns->grammar);
    mr_free(both.items);
    return set;
}

int32_t mr_pattern_character(mr_patterns *patterns, int32_t set, int32_t next)
{
    return mr_grammar_add(patterns->grammar, (mr_node){MR_NODE_SET, .low = set, .next = next});
}

int32_t mr_pattern_any_text(mr_patterns *patterns, int32_t next)
{
    int32_t loop = mr_grammar_label(patterns->grammar);
    int32_t any = mr_set_of_range(patterns, 0, MR_LAST_CHARACTER);
    mr_grammar_link(patterns->grammar, loop, mr_pattern_character(patterns, any, loop));
    mr_grammar_link(patterns->grammar, loop, next);
    return loop;
}

static mr_pattern literal(mr_patterns *patterns, const char *text, size_t length)
{
    int32_t next = MR_RETURN;
    for (size_t at = length; at-- && next != MR_DEAD;) {
        int32_t code;
        mr_utf8_read(&code, text + at, length - at); /* negative inside a character */
        if (code >= 0)
            next = mr_pattern_character(patterns, mr_set_of_range(patterns, code, code), next);
    }
    return (mr_pattern){next, 1, false};
}

/* One node of a trie of `names`, complemented. The names are sorted and share their first `at`
 * bytes, which the text has matched. */
static int32_t unlike(mr_patterns *patterns, const char **names, size_t count, size_t at,
                      int32_t any_text)
{
    mr_grammar *grammar = patterns->grammar;
    if (at > MAX_NAME_BYTES)
        return mr_grammar_fail(grammar, MR_ERR_UNSUPPORTED,
                               "a property's name or an excluded constant is longer than %d bytes",
                               MAX_NAME_BYTES);
    size_t i = 0;
    while (i < count && !names[i][at]) i++;
    int32_t start = i ? MR_DEAD : MR_RETURN;
    mr_ranges taken = {0};
    for (size_t end; i < count; i = end) {
        int32_t code;
        size_t used = mr_utf8_read(&code, names[i] + at, strnlen(names[i] + at, 4));
        for (end = i; end < count && !strncmp(names[end] + at, names[i] + at, used);) end++;
        int32_t rest = unlike(patterns, names + i, end - i, at + used, any_text);
        int32_t same = mr_pattern_character(patterns, mr_set_of_range(patterns, code, code), rest);
        start = mr_grammar_either(grammar, start, same);
        mr_ranges_add(&taken, code, code, patterns);
    }
    int32_t others = mr_set_create(patterns, &taken, true);
    return mr_grammar_either(grammar, start, mr_pattern_character(patterns, others, any_text));
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

mr_pattern mr_pattern_none_of(mr_patterns *patterns, const char **names, size_t count)
{
    if (count) qsort(names, count, sizeof *names, compare_names);
    int32_t any_text = mr_pattern_any_text(patterns, MR_RETURN);
    return (mr_pattern){unlike(patterns, names, count, 0, any_text), 1, false};
}

/* A state of the product automaton: a node of each pattern, the length, and whether $ was
 * passed. */
typedef struct pairing {
    int32_t nodes[2];
    int32_t length; /* so far; counted only as far as it matters */
    int32_t ended;
} pairing;

typedef struct product {
    mr_patterns *patterns;
    mr_range length;
    mr_interner pairings; /* pairing i is node `first` + i */
    int32_t first;
} product;

static int32_t node_of(product *result, pairing at)
{
    mr_grammar *grammar = result->patterns->grammar;
    if (at.nodes[0] == MR_DEAD || at.nodes[1] == MR_DEAD) return MR_DEAD;
    size_t known = result->pairings.count;
    int32_t number = mr_intern(&result->pairings, &at, sizeof at);
    if (number < 0) return mr_grammar_fail_memory(grammar);
    return (size_t)number == known ? mr_grammar_label(grammar) : result->first + number;
}

static int32_t moved(product *result, pairing at, int side, int32_t node)
{
    at.nodes[side] = node;
    return node_of(result, at);
}

static mr_node combine(product *result, pairing at)
{
    const mr_node *nodes = result->patterns->grammar->nodes;
    bool alone = at.nodes[1] < 0;
    mr_node both[2] = {nodes[at.nodes[0]], nodes[at.nodes[!alone]]}, dead = {MR_NODE_DEAD};
    for (int side = 0; side < 2; side++) {
        mr_node node = both[side];
        if (node.kind == MR_NODE_BEGIN && at.length) return dead;
        if (node.kind == MR_NODE_END) at.ended = true;
        if (node.kind == MR_NODE_FORK || node.kind == MR_NODE_BEGIN || node.kind == MR_NODE_END) {
            int32_t next = moved(result, at, side, node.next);
            return (mr_node){MR_NODE_FORK, .next = next,
                             .other = moved(result, at, side, node.other)};
        }
    }
    if (both[0].kind == MR_NODE_RETURN && both[1].kind == MR_NODE_RETURN)
        return at.length >= result->length.low ? (mr_node){MR_NODE_FORK, .next = MR_RETURN} : dead;
    if (both[0].kind != MR_NODE_SET || both[1].kind != MR_NODE_SET) return dead;
    if (at.ended || at.length >= result->length.high) return dead;

    int32_t set = alone ? both[0].low : intersect_sets(result->patterns, both[0].low, both[1].low);
    if (set < 0) return dead;
    pairing next = {{both[0].next, alone ? at.nodes[1] : both[1].next}, at.length + 1, false};
    if (result->length.high == MR_UNBOUNDED)
        next.length = MR_MIN(next.length, MR_MAX(result->length.low, 1));
    return (mr_node){MR_NODE_SET, .low = set, .next = node_of(result, next)};
}

mr_pattern mr_pattern_intersect(mr_patterns *patterns, mr_pattern first, mr_pattern second,
                                mr_range length)
{
    mr_grammar *grammar = patterns->grammar;
    product result = {patterns, length, .first = grammar->count};
    int32_t start = node_of(&result, (pairing){.nodes = {first.start, second.start}});
    for (size_t i = 0; i < result.pairings.count && !mr_grammar_failed(grammar); i++) {
        mr_node node = combine(&result, *(const pairing *)result.pairings.items[i].key);
        grammar->nodes[result.first + i] = node;
    }
    mr_interner_release(&result.pairings);
    int32_t size = MR_MIN((int64_t)first.size * second.size, (int64_t)INT32_MAX);
    return mr_grammar_failed(grammar) ? MR_NO_TEXT
                                      : (mr_pattern){start, size, first.is_nfa || second.is_nfa};
}

bool mr_pattern_matches(mr_patterns *patterns, mr_pattern pattern, mr_range length, mr_slice text)
{
    mr_grammar *grammar = patterns->grammar;
    size_t before = grammar->count;
    int32_t start =
        mr_pattern_intersect(patterns, literal(patterns, text.data, text.length), pattern, length)
            .start;
    bool matches = false;
    for (size_t i = start; start != MR_DEAD && i < grammar->count; i++)
        matches |= grammar->nodes[i].next == MR_RETURN;
    mr_grammar_count_steps(grammar, PAIRING_STEPS * (grammar->count - before));
    grammar->count = before; /* nothing refers to those nodes */
    return matches;
}
