/* Costs are stored in fork nodes, whose `low` and `high` the automaton ignores: `low` holds a cost,
 * and `high` says that the costs of the two branches add up. */
#include "text/constraint/ambiguity.h"

#include "base/memory.h"
#include "base/numbers.h"

enum { MAX_VISITS = 1 << 26, MOST_NFAS = 8, NFA_COST_PER_SIZE = 30 };

size_t mr_ambiguity_of_nfa(int32_t size)
{
    return (size_t)NFA_COST_PER_SIZE * MR_MAX(size, MR_MAX_NFA_SIZE / MOST_NFAS);
}

int32_t mr_ambiguity_add_cost(mr_grammar *grammar, size_t cost, int32_t next)
{
    if (next == MR_DEAD) return MR_DEAD;
    return mr_grammar_add(grammar, (mr_node){MR_NODE_FORK, .low = cost, .next = next});
}

int32_t mr_ambiguity_either(mr_grammar *grammar, int32_t first, int32_t second)
{
    if (first == MR_DEAD || second == MR_DEAD) return mr_grammar_either(grammar, first, second);
    return mr_grammar_add(grammar,
                          (mr_node){MR_NODE_FORK, .high = true, .next = first, .other = second});
}

/* One pass of a fixed-point iteration. A node's load is the highest cost that can be active at once
 * from there on, and is computed from its successors' loads. Returns whether any load rose. */
static bool raise_loads(int32_t *loads, const mr_grammar *grammar)
{
    bool rose = false;
    for (size_t i = 0; i < grammar->count; i++) {
        const mr_node *node = &grammar->nodes[i];
        if (node->kind == MR_NODE_DEAD) continue;
        int32_t next = loads[node->next], other = loads[node->other], load = MR_MAX(next, other);
        if (node->kind == MR_NODE_FORK) load = MR_MAX(node->high ? next + other : load, node->low);
        load = MR_MIN(load, MR_MAX_MASK_COST + 1);
        rose |= load > loads[i];
        loads[i] = load;
    }
    return rose;
}

mr_status mr_ambiguity_check(const mr_grammar *grammar, mr_error *err)
{
    /* With recursion through an "anyOf", the loads grow without limit. But the automaton follows a
     * rule only once, however many callers it has, so the sum of all costs is also an upper
     * bound. */
    size_t total = 0;
    for (size_t i = 0; i < grammar->count; i++)
        if (grammar->nodes[i].kind == MR_NODE_FORK) total += grammar->nodes[i].low;
    if (total <= MR_MAX_MASK_COST) return MR_OK;

    int32_t *loads = mr_alloc(grammar->count, sizeof *loads);
    if (!loads) return mr_fail_memory(err);
    bool settled = false;
    for (size_t visits = 0;
         !settled && visits < MAX_VISITS && loads[grammar->start] <= MR_MAX_MASK_COST;
         visits += grammar->count)
        settled = !raise_loads(loads, grammar);
    mr_free(loads);
    if (settled) return MR_OK;
    return mr_fail(err, MR_ERR_UNSUPPORTED,
                   "the schema is too ambiguous: its \"anyOf\" and \"oneOf\" could have a reply "
                   "follow more at once than %d patterns (%d that can be read in many ways), %d "
                   "numbers, %d strings, arrays and objects, or %d constants and property names",
                   MR_MAX_MASK_COST / MR_COST_DFA, MOST_NFAS, MR_MAX_MASK_COST / MR_COST_NUMBER,
                   MR_MAX_MASK_COST / MR_COST_CONTAINER, MR_MAX_MASK_COST / MR_COST_LITERAL);
}
