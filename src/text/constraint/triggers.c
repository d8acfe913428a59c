#include "text/constraint/triggers.h"

#include "base/memory.h"

/* A node of the triggers' trie. The root is number 0, which is no child. */
typedef struct state {
    int32_t child, sibling;
    int32_t suffix; /* the state of its longest proper suffix */
    int32_t queued; /* the state that the breadth-first search visits next */
    int32_t label;  /* in the grammar */
    uint8_t byte;
    const mr_literal *trigger; /* that ends here */
} state;

static int32_t find_child(const state *states, int32_t parent, uint8_t byte)
{
    int32_t child = states[parent].child;
    while (child && states[child].byte != byte) child = states[child].sibling;
    return child;
}

static size_t build_trie(state *states, const mr_literal *triggers, size_t count)
{
    size_t n_states = 1;
    for (size_t i = 0; i < count; i++) {
        int32_t at = 0;
        for (size_t j = 0; j < triggers[i].text.length; j++) {
            uint8_t byte = triggers[i].text.data[j];
            if (!find_child(states, at, byte)) {
                states[n_states] = (state){.sibling = states[at].child, .byte = byte};
                states[at].child = n_states++;
            }
            at = find_child(states, at, byte);
        }
        states[at].trigger = &triggers[i];
    }
    return n_states;
}

/* The state after each byte. Needs the suffixes of the shallower states. */
static void find_targets(int32_t *targets, const state *states, int32_t at)
{
    memset(targets, 0, 256 * sizeof *targets);
    for (bool is_root = false; !is_root; at = states[at].suffix) {
        is_root = !at;
        for (int32_t child = states[at].child; child; child = states[child].sibling)
            if (!targets[states[child].byte]) targets[states[child].byte] = child;
    }
}

static void write_state(mr_grammar *g, const state *states, int32_t at, int32_t otherwise)
{
    int32_t targets[256], label = states[at].label;
    mr_grammar_link(g, label, states[at].trigger ? states[at].trigger->next : otherwise);
    if (states[at].trigger) return;
    find_targets(targets, states, at);
    for (int low = 0, high; low < 256; low = high + 1) {
        int32_t to = targets[low];
        for (high = low; high < 255 && targets[high + 1] == to;) high++;
        mr_node step = {to ? MR_NODE_MARKER : MR_NODE_BYTE, low, high, states[to].label, MR_DEAD};
        mr_grammar_link(g, label, mr_grammar_add(g, step));
    }
}

int32_t mr_grammar_until(mr_grammar *grammar, const mr_literal *triggers, size_t count,
                         int32_t otherwise)
{
    size_t n_states = 1;
    for (size_t i = 0; i < count; i++) n_states += triggers[i].text.length;
    state *states = mr_alloc(n_states, sizeof *states);
    if (!states) return mr_grammar_fail_memory(grammar);
    n_states = build_trie(states, triggers, count);
    for (size_t i = 0; i < n_states; i++) states[i].label = mr_grammar_label(grammar);
    int32_t at = 0, last = 0, targets[256];
    do {
        find_targets(targets, states, states[at].suffix);
        for (int32_t child = states[at].child; child; child = states[child].sibling) {
            states[child].suffix = at ? targets[states[child].byte] : 0;
            last = states[last].queued = child;
        }
        write_state(grammar, states, at, otherwise);
        at = states[at].queued;
    } while (at && !mr_grammar_failed(grammar));
    int32_t start = states[0].label;
    mr_free(states);
    return mr_grammar_failed(grammar) ? MR_DEAD : start;
}

int32_t mr_grammar_after_byte(const mr_grammar *grammar, int32_t text, uint8_t byte)
{
    if (text == MR_DEAD) return MR_DEAD;
    const mr_node *node = &grammar->nodes[text];
    if (node->kind == MR_NODE_BYTE || node->kind == MR_NODE_MARKER)
        return node->low <= byte && byte <= node->high ? node->next : MR_DEAD;
    if (node->kind != MR_NODE_FORK) return MR_DEAD;
    int32_t found = mr_grammar_after_byte(grammar, node->other, byte);
    return found != MR_DEAD ? found : mr_grammar_after_byte(grammar, node->next, byte);
}
