/* The complement of a DFA: its accepting states change places with the others, and each character
 * that had no transition now leads to a match. */
#include "text/constraint/regex/pattern.h"

typedef struct builder {
    mr_patterns *patterns;
    mr_interner states; /* by the DFA's node; the value is the label in the complement */
    int32_t any_text;
    int32_t *pending; /* the nodes of one state's tree of forks */
    size_t n_pending, capacity;
} builder;

static int32_t label_of(builder *b, int32_t node)
{
    int32_t number = mr_intern(&b->states, &node, sizeof node);
    if (number < 0) return mr_grammar_fail_memory(b->patterns->grammar);
    int32_t *label = &b->states.items[number].value;
    return *label = *label < 0 ? mr_grammar_label(b->patterns->grammar) : *label;
}

static void push(builder *b, int32_t node)
{
    if (mr_reserve(&b->pending, &b->capacity, b->n_pending + 1))
        b->pending[b->n_pending++] = node;
    else
        mr_grammar_fail_memory(b->patterns->grammar);
}

static void write_state(builder *b, int32_t root, int32_t label)
{
    mr_grammar *grammar = b->patterns->grammar;
    mr_ranges taken = {0};
    bool accepts = false;
    push(b, root);
    while (b->n_pending && mr_grammar_count_steps(grammar, 1)) {
        mr_node node = grammar->nodes[b->pending[--b->n_pending]];
        accepts |= node.kind == MR_NODE_RETURN;
        if (node.kind == MR_NODE_FORK) {
            push(b, node.next);
            push(b, node.other);
        } else if (node.kind == MR_NODE_SET) {
            mr_ranges_add_set(&taken, node.low, b->patterns);
            mr_grammar_link(grammar, label,
                            mr_pattern_character(b->patterns, node.low, label_of(b, node.next)));
        }
    }
    size_t n_ranges;
    int32_t others = mr_set_create(b->patterns, &taken, true);
    mr_set_ranges(&n_ranges, b->patterns, others);
    if (n_ranges)
        mr_grammar_link(grammar, label, mr_pattern_character(b->patterns, others, b->any_text));
    if (!accepts) mr_grammar_link(grammar, label, MR_RETURN);
}

mr_pattern mr_pattern_complement(mr_patterns *patterns, mr_pattern pattern)
{
    mr_grammar *grammar = patterns->grammar;
    if (pattern.start <= MR_DEAD) return pattern.start < 0 ? MR_NO_TEXT : MR_ANY_TEXT;
    if (pattern.is_nfa)
        mr_grammar_fail(grammar, MR_ERR_UNSUPPORTED,
                        "the schema is too ambiguous: a \"pattern\" that can be read in many ways "
                        "cannot be negated, or used in \"patternProperties\"");
    builder b = {patterns, .any_text = mr_pattern_any_text(patterns, MR_RETURN)};
    pattern.start = label_of(&b, pattern.start);
    for (size_t i = 0; i < b.states.count && !mr_grammar_failed(grammar); i++)
        write_state(&b, *(const int32_t *)b.states.items[i].key, b.states.items[i].value);
    mr_interner_release(&b.states);
    mr_free(b.pending);
    return mr_grammar_failed(grammar) ? MR_NO_TEXT : pattern;
}
