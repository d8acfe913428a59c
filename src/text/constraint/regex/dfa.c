#include "text/constraint/regex/dfa.h"

#include <stdlib.h>

#include "base/numbers.h"
#include "text/constraint/ambiguity.h"

enum { VISIT_STEPS = 4, SORT_STEPS = 16 };

/* If the NFA is small enough to use instead, the DFA is abandoned once it takes a sixteenth of the
 * grammar's limits. A DFA that is hardly larger than its NFA is always kept. */
enum { TRIAL_NODES = 1 << 16, TRIAL_STEPS = 1 << 22, HARMLESS_GROWTH = 4 };

/* Visited flags hold the serial number of the closure that set them, so they never need
 * clearing. */
typedef struct node_notes {
    int32_t marks[2]; /* reached before, and after, a $ */
    int32_t count;    /* the innermost counted repetition that contains it, or -1 */
    int32_t set;      /* its number among the expression's sets */
} node_notes;

typedef struct count_notes {
    int32_t outer;  /* the enclosing counted repetition, or -1 */
    int32_t *marks; /* for each node of a copy */
} count_notes;

typedef struct builder {
    mr_patterns *patterns;
    mr_grammar *grammar;
    const mr_nfa *nfa;
    mr_arena arena;
    node_notes *nodes;
    count_notes *counts;
    mr_interner sets;    /* the expression's, by their number in `patterns` */
    mr_interner classes; /* equivalence classes of characters, keyed by a flag for each set */
    mr_ranges *members;  /* of each class */
    mr_interner unions;  /* by a flag for each class; the value is a set */
    mr_interner subsets; /* sorted MR_NODE_SET nodes and MR_RETURN; the value is a label */
    int32_t *pending;    /* the work list: 2 * node, plus 1 after a $ */
    int32_t *reached;
    int32_t n_pending, closure;
    size_t most_nodes, most_steps; /* of the grammar, before the DFA is given up */
} builder;

static void *allocate(builder *b, size_t count, size_t size)
{
    void *memory = mr_arena_alloc(&b->arena, count, size);
    if (!memory) mr_grammar_fail_memory(b->grammar);
    return memory;
}

static int32_t intern(builder *b, mr_interner *table, const void *key, size_t size)
{
    int32_t number =
        mr_grammar_count_steps(b->grammar, 1 + size / 8) ? mr_intern(table, key, size) : -1;
    if (number < 0) mr_grammar_fail_memory(b->grammar);
    return number;
}

static node_notes *notes_of(const builder *b, int32_t node)
{
    return &b->nodes[node - b->nfa->first];
}

/* ---- Classes of characters ------------------------------------------------------------------- */

/* Where a range of a set begins, or has ended. */
typedef struct boundary {
    int32_t code, set;
} boundary;

static int compare_boundaries(const void *a, const void *b)
{
    return ((const boundary *)a)->code - ((const boundary *)b)->code;
}

static const mr_range *ranges_of(size_t *count, const builder *b, size_t set)
{
    return mr_set_ranges(count, b->patterns, *(const int32_t *)b->sets.items[set].key);
}

static void find_classes(builder *b)
{
    size_t n_boundaries = 1, count;
    for (size_t set = 0; set < b->sets.count; set++) {
        ranges_of(&count, b, set);
        n_boundaries += 2 * count;
    }
    if (!mr_grammar_count_steps(b->grammar, SORT_STEPS * n_boundaries)) return;
    boundary *boundaries = allocate(b, n_boundaries, sizeof *boundaries), *end = boundaries;
    bool *inside = allocate(b, b->sets.count + 1, sizeof *inside);
    b->members = allocate(b, n_boundaries, sizeof *b->members);
    if (!boundaries || !inside || !b->members) return;
    for (size_t set = 0; set < b->sets.count; set++) {
        const mr_range *ranges = ranges_of(&count, b, set);
        for (size_t i = 0; i < count; i++) {
            *end++ = (boundary){ranges[i].low, set};
            *end++ = (boundary){ranges[i].high + 1, set};
        }
    }
    *end = (boundary){MR_LAST_CHARACTER + 1, b->sets.count};
    qsort(boundaries, n_boundaries, sizeof *boundaries, compare_boundaries);

    for (int32_t from = 0; from <= MR_LAST_CHARACTER; from = boundaries->code) {
        for (; boundaries->code == from; boundaries++) inside[boundaries->set] ^= true;
        int32_t number = intern(b, &b->classes, inside, b->sets.count);
        if (number < 0) return;
        mr_ranges_add(&b->members[number], from, boundaries->code - 1, b->patterns);
    }
}

static int32_t union_of(builder *b, const bool *chosen)
{
    int32_t number = intern(b, &b->unions, chosen, b->classes.count);
    if (number < 0) return -1;
    int32_t *set = &b->unions.items[number].value;
    if (*set >= 0) return *set;
    mr_ranges ranges = {0};
    for (size_t i = 0; i < b->classes.count; i++)
        for (size_t j = 0; chosen[i] && j < b->members[i].count; j++)
            mr_ranges_add(&ranges, b->members[i].items[j].low, b->members[i].items[j].high,
                          b->patterns);
    return *set = mr_set_create(b->patterns, &ranges, false);
}

/* ---- Subsets --------------------------------------------------------------------------------- */

static void visit(builder *b, int32_t node, bool ended)
{
    if (node == MR_DEAD || notes_of(b, node)->marks[ended] == b->closure) return;
    notes_of(b, node)->marks[ended] = b->closure;
    b->pending[b->n_pending++] = 2 * node + ended;
}

static int descending(const void *a, const void *b)
{
    return *(const int32_t *)b - *(const int32_t *)a;
}

/* Whether the same node of a later copy has been seen, which allows all that this one does. Leaving
 * such nodes out keeps the subsets of (\S+\s*){1,300} few and small. */
static bool is_dominated(builder *b, int32_t node)
{
    bool dominated = false;
    for (int32_t i = notes_of(b, node)->count; i >= 0; i = b->counts[i].outer) {
        mr_repetition copies = b->nfa->counts[i];
        int32_t *mark = &b->counts[i].marks[(node - copies.first) % copies.stride];
        dominated |= *mark == b->closure;
        *mark = b->closure;
    }
    return dominated;
}

/* Takes the epsilon closure of the visited nodes, and returns the label of that DFA state. Returns
 * MR_RETURN if it contains a match, after which any text is accepted. A match may begin anywhere,
 * so the start node is always added. */
static int32_t close_subset(builder *b, bool at_beginning)
{
    size_t count = 0, kept = 0;
    visit(b, b->nfa->start, false);
    for (int32_t i = 0; i < b->n_pending; i++) {
        int32_t number = b->pending[i] / 2;
        bool ended = b->pending[i] % 2;
        mr_node node = b->grammar->nodes[number];
        if (node.kind == MR_NODE_SET) {
            if (!ended) b->reached[count++] = number;
        } else if (node.kind != MR_NODE_BEGIN || at_beginning) {
            visit(b, node.next, ended || node.kind == MR_NODE_END);
            visit(b, node.other, ended);
        }
    }
    mr_grammar_count_steps(b->grammar, VISIT_STEPS * (b->n_pending + count));
    qsort(b->reached, count, sizeof *b->reached, descending);
    for (size_t i = 0; i < count; i++)
        if (!is_dominated(b, b->reached[i])) b->reached[kept++] = b->reached[i];
    const int32_t *marks = notes_of(b, b->nfa->first)->marks;
    bool found = marks[false] == b->closure;
    if (marks[true] == b->closure) b->reached[kept++] = MR_RETURN;
    b->n_pending = 0;
    b->closure++;

    if (found || !kept) return found ? MR_RETURN : MR_DEAD;
    int32_t number = intern(b, &b->subsets, b->reached, kept * sizeof *b->reached);
    if (number < 0) return MR_DEAD;
    int32_t *label = &b->subsets.items[number].value;
    return *label = *label < 0 ? mr_grammar_label(b->grammar) : *label;
}

static int32_t subset_after(builder *b, const int32_t *subset, size_t count, const bool *in_set)
{
    mr_grammar_count_steps(b->grammar, count);
    for (size_t i = 0; i < count; i++)
        if (in_set[notes_of(b, subset[i])->set]) visit(b, b->grammar->nodes[subset[i]].next, false);
    return close_subset(b, false);
}

static bool is_given_up(const builder *b)
{
    return b->grammar->count > b->most_nodes || b->grammar->steps > b->most_steps;
}

static int32_t write_subsets(builder *b)
{
    size_t n_classes = b->classes.count;
    int32_t *targets = allocate(b, n_classes, sizeof *targets);
    bool *chosen = allocate(b, n_classes, sizeof *chosen);
    if (!targets || !chosen) return MR_DEAD;
    int32_t any_text = mr_pattern_any_text(b->patterns, MR_RETURN), start = close_subset(b, true);
    for (size_t n = 0; n < b->subsets.count && !mr_grammar_failed(b->grammar); n++) {
        if (is_given_up(b)) break;
        const int32_t *subset = b->subsets.items[n].key;
        size_t count = b->subsets.items[n].size / sizeof *subset;
        int32_t label = b->subsets.items[n].value;
        if (subset[count - 1] == MR_RETURN) {
            mr_grammar_link(b->grammar, label, MR_RETURN);
            count--;
        }
        for (size_t i = 0; i < n_classes && !mr_grammar_failed(b->grammar); i++)
            targets[i] = subset_after(b, subset, count, b->classes.items[i].key);
        for (size_t i = 0; i < n_classes; i++) { /* one edge for each distinct target */
            int32_t target = targets[i];
            if (target == MR_DEAD || !mr_grammar_count_steps(b->grammar, n_classes)) continue;
            for (size_t j = 0; j < n_classes; j++) {
                chosen[j] = targets[j] == target;
                if (chosen[j]) targets[j] = MR_DEAD;
            }
            mr_grammar_link(b->grammar, label,
                            mr_pattern_character(b->patterns, union_of(b, chosen),
                                                 target == MR_RETURN ? any_text : target));
        }
    }
    return start == MR_RETURN ? any_text : start;
}

static void take_notes(builder *b)
{
    const mr_nfa *nfa = b->nfa;
    size_t n_nodes = b->grammar->count - nfa->first;
    b->nodes = allocate(b, n_nodes, sizeof *b->nodes);
    b->counts = allocate(b, nfa->n_counts, sizeof *b->counts);
    b->pending = allocate(b, 2 * n_nodes, sizeof *b->pending);
    b->reached = allocate(b, n_nodes, sizeof *b->reached);
    if (!b->nodes || !b->counts) return;
    for (size_t i = 0; i < n_nodes; i++) {
        const mr_node *node = &b->grammar->nodes[nfa->first + i];
        b->nodes[i].count = -1;
        if (node->kind == MR_NODE_SET)
            b->nodes[i].set = intern(b, &b->sets, &node->low, sizeof node->low);
    }
    for (size_t i = nfa->n_counts; i--;) {
        mr_repetition copies = nfa->counts[i];
        b->counts[i].outer = notes_of(b, copies.first)->count;
        b->counts[i].marks = allocate(b, copies.stride, sizeof(int32_t));
        for (int32_t node = copies.first; node < copies.end; node++) notes_of(b, node)->count = i;
    }
}

mr_pattern mr_pattern_from_nfa(mr_patterns *patterns, const mr_nfa *nfa, int32_t copies)
{
    builder b = {patterns,     patterns->grammar,      nfa,
                 .closure = 1, .most_nodes = SIZE_MAX, .most_steps = SIZE_MAX};
    if (!mr_grammar_failed(b.grammar)) take_notes(&b);
    size_t end = b.grammar->count, n_nodes = end - nfa->first;
    size_t nfa_size = n_nodes * (b.sets.count + 1); /* the text around a match has a set too */
    if (nfa_size <= MR_MAX_NFA_SIZE) {
        b.most_nodes = end + MR_MAX(HARMLESS_GROWTH * (n_nodes + 4), (size_t)TRIAL_NODES / copies);
        b.most_steps = b.grammar->steps + TRIAL_STEPS;
    }
    if (!mr_grammar_failed(b.grammar)) find_classes(&b);
    mr_pattern dfa = {mr_grammar_failed(b.grammar) ? MR_DEAD : write_subsets(&b), b.classes.count,
                      false};
    for (size_t i = 0; i < b.classes.count; i++) mr_free(b.members[i].items);
    mr_interner_release(&b.sets);
    mr_interner_release(&b.classes);
    mr_interner_release(&b.unions);
    mr_interner_release(&b.subsets);
    mr_arena_release(&b.arena);
    if (!is_given_up(&b)) return dfa;

    b.grammar->count = end;
    mr_grammar_link(b.grammar, nfa->first, mr_pattern_any_text(patterns, MR_RETURN));
    return (mr_pattern){mr_pattern_any_text(patterns, nfa->start), nfa_size, true};
}
