/* Intersection and complement of patterns. Both rewrite a DFA state by state. A state is a tree of
 * forks, whose leaves are transitions and perhaps MR_RETURN. */
#include "text/constraint/regex/pattern.h"

enum { COPY_STEPS = 8 };

typedef struct rewriter {
    mr_patterns *patterns;
    /* The old nodes from `first` on, if they have left the grammar. */
    const mr_node *moved;
    int32_t first;
    /* For a complement, where each character leads that had no transition; or MR_DEAD. */
    int32_t any_text;
    mr_interner states; /* by the old node; the value is the new label */
    int32_t *pending;   /* nodes of the state being read */
    size_t n_pending, capacity;
} rewriter;

static int32_t label_of(rewriter *r, int32_t node)
{
    int32_t number = mr_intern(&r->states, &node, sizeof node);
    if (number < 0) return mr_grammar_fail_memory(r->patterns->grammar);
    int32_t *label = &r->states.items[number].value;
    return *label = *label < 0 ? mr_grammar_label(r->patterns->grammar) : *label;
}

static void push(rewriter *r, int32_t node)
{
    if (mr_reserve(&r->pending, &r->capacity, r->n_pending + 1))
        r->pending[r->n_pending++] = node;
    else
        mr_grammar_fail_memory(r->patterns->grammar);
}

static void rewrite_state(rewriter *r, int32_t root, int32_t label)
{
    mr_grammar *grammar = r->patterns->grammar;
    bool complement = r->any_text != MR_DEAD, accepts = false;
    mr_ranges taken = {0};
    push(r, root);
    while (r->n_pending && mr_grammar_count_steps(grammar, 1)) {
        int32_t at = r->pending[--r->n_pending];
        mr_node node = r->moved && at >= r->first ? r->moved[at - r->first] : grammar->nodes[at];
        accepts |= node.kind == MR_NODE_RETURN;
        if (node.kind == MR_NODE_FORK) {
            push(r, node.next);
            push(r, node.other);
        } else if (node.kind == MR_NODE_SET) {
            if (complement) mr_ranges_add_set(&taken, node.low, r->patterns);
            mr_grammar_link(grammar, label,
                            mr_pattern_character(r->patterns, node.low, label_of(r, node.next)));
        }
    }
    if (accepts != complement) mr_grammar_link(grammar, label, MR_RETURN);
    if (!complement) return;
    size_t n_ranges;
    int32_t others = mr_set_create(r->patterns, &taken, true);
    mr_set_ranges(&n_ranges, r->patterns, others);
    if (n_ranges)
        mr_grammar_link(grammar, label, mr_pattern_character(r->patterns, others, r->any_text));
}

static mr_pattern rewrite(rewriter r, mr_pattern dfa)
{
    mr_grammar *grammar = r.patterns->grammar;
    dfa.start = label_of(&r, dfa.start);
    for (size_t i = 0; i < r.states.count && !mr_grammar_failed(grammar); i++)
        rewrite_state(&r, *(const int32_t *)r.states.items[i].key, r.states.items[i].value);
    mr_interner_release(&r.states);
    mr_free(r.pending);
    return mr_grammar_failed(grammar) ? MR_NO_TEXT : dfa;
}

mr_pattern mr_pattern_complement(mr_patterns *patterns, mr_pattern pattern)
{
    if (pattern.start <= MR_DEAD) return pattern.start < 0 ? MR_NO_TEXT : MR_ANY_TEXT;
    if (pattern.is_nfa)
        mr_grammar_fail(patterns->grammar, MR_ERR_UNSUPPORTED,
                        "the schema is too ambiguous: a \"pattern\" that can be read in many ways "
                        "cannot be negated, or used in \"patternProperties\"");
    return rewrite((rewriter){patterns, .any_text = mr_pattern_any_text(patterns, MR_RETURN)},
                   pattern);
}

/* Copies the grammar's nodes from `first` on to `copy`, which is zeroed, but leaves MR_NODE_DEAD
 * where no match can follow. Most edges lead forwards, so few passes backwards are needed. */
static void copy_live_nodes(mr_node *copy, mr_grammar *grammar, int32_t first)
{
    size_t count = grammar->count - first;
    for (bool changed = true; changed && mr_grammar_count_steps(grammar, count);) {
        changed = false;
        for (size_t i = count; i--;) {
            mr_node node = grammar->nodes[first + i];
            bool live = node.next == MR_RETURN ||
                        (node.next >= first && copy[node.next - first].kind != MR_NODE_DEAD) ||
                        (node.other >= first && copy[node.other - first].kind != MR_NODE_DEAD);
            changed |= live && copy[i].kind == MR_NODE_DEAD;
            if (live) copy[i] = node;
        }
    }
}

/* Most nodes of a product lead nowhere, and a further product would multiply them. So the product
 * is replaced by its live part. */
mr_pattern mr_pattern_both(mr_patterns *patterns, mr_pattern first, mr_pattern second)
{
    if (first.start < 0 || second.start < 0) return first.start < 0 ? second : first;
    mr_grammar *grammar = patterns->grammar;
    mr_pattern product = mr_pattern_intersect(patterns, first, second, MR_ANY_LENGTH);
    if (product.start == MR_DEAD || product.is_nfa) return product;
    size_t count = grammar->count - product.start;
    mr_node *live = mr_alloc(count, sizeof *live);
    if (!live) {
        mr_grammar_fail_memory(grammar);
        return MR_NO_TEXT;
    }
    copy_live_nodes(live, grammar, product.start);
    mr_grammar_count_steps(grammar, COPY_STEPS * count);
    grammar->count = product.start;
    product = live[0].kind == MR_NODE_DEAD
                  ? MR_NO_TEXT
                  : rewrite((rewriter){patterns, live, .first = product.start}, product);
    mr_free(live);
    return product;
}
