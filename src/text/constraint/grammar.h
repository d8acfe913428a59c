/* A grammar over bytes, stored as a nondeterministic pushdown automaton: a Thompson NFA, plus nodes
 * that call a rule a counted number of times. A rule is a subgraph that ends in MR_RETURN.
 *
 * The graph is built backwards: each builder takes the node that follows (`next`) and returns the
 * entry node of what it built. A failure is recorded in the grammar, and from then on builders
 * return MR_DEAD, so one check at the end is enough. */
#pragma once

#include "base/error.h"

#define MR_UNBOUNDED INT32_MAX

#ifndef MR_GRAMMAR_MAX_NODES /* the fuzzers set it lower */
#define MR_GRAMMAR_MAX_NODES (1 << 20)
#endif
enum { MR_GRAMMAR_MAX_STEPS = 64 * MR_GRAMMAR_MAX_NODES };

enum { MR_DEAD, MR_RETURN }; /* the first two nodes of every grammar, and their kinds */

typedef enum mr_node_kind {
    MR_NODE_DEAD = MR_DEAD,     /* matches nothing */
    MR_NODE_RETURN = MR_RETURN, /* ends a rule, or the reply */
    MR_NODE_FORK,               /* epsilon moves to `next` and `other` */
    MR_NODE_CUT,    /* an epsilon move to `next`; a byte that leads here ends all other readings */
    MR_NODE_BYTE,   /* a byte from `low` to `high`, then `next` */
    MR_NODE_MARKER, /* the same, but a special token may supply the byte */
    MR_NODE_REPEAT, /* the rule at `other`, `low` to `high` times, then `next` */
    MR_NODE_DFA_CHARACTER, /* the same, for a regex DFA; its frame is not shared */
    /* The rule at `other` once, then `next`. Its frame has a register, which starts at 0 and must
     * end at `low` or above. That spares a copy of the rule for each count or subset. */
    MR_NODE_REGISTER,
    /* Only in such a rule. Each is an epsilon move to `next`, on a condition: */
    MR_NODE_COUNT,    /* `low` more fit within the caller's `high`; adds `high` */
    MR_NODE_SET_BIT,  /* the bit `low` is clear; sets it */
    MR_NODE_TEST_BIT, /* the bit `low` is set, which is impossible if the node `other` is dead */
    /* Only in a pattern (pattern.h), whose symbols are code points: */
    MR_NODE_SET,   /* a character of the set numbered `low`, then `next` */
    MR_NODE_BEGIN, /* `next`, at the beginning of the text */
    MR_NODE_END,   /* `next`, at its end */
} mr_node_kind;

typedef struct mr_node {
    mr_node_kind kind;
    int32_t low, high;
    int32_t next, other;
} mr_node;

static inline bool mr_node_calls(const mr_node *node)
{
    return node->kind == MR_NODE_REPEAT || node->kind == MR_NODE_DFA_CHARACTER;
}

typedef struct mr_grammar {
    mr_node *nodes;
    size_t count, capacity;
    int32_t start;
    int32_t any_character; /* the rule for one character of a JSON string, or MR_DEAD */
    int32_t most_room;     /* the highest `low` of an MR_NODE_COUNT */
    /* It holds rules whose ambiguity nothing has bounded, so the automaton limits its own steps. */
    bool is_unchecked;
    struct mr_requirement *requirements;
    size_t n_requirements, requirements_capacity;
    size_t steps;
    size_t max_nodes, max_steps; /* the owner may lower them */
    const char *subject;         /* what messages call its source */
    mr_error failure;            /* the first */
} mr_grammar;

void mr_grammar_init(mr_grammar *grammar);
void mr_grammar_release(mr_grammar *grammar);

/* Records a failure unless there is one already, and returns MR_DEAD. */
int32_t mr_grammar_fail(mr_grammar *grammar, mr_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
#define mr_grammar_fail_memory(grammar)                                                            \
    mr_grammar_fail((grammar), MR_ERR_MEMORY, "out of host memory")

static inline bool mr_grammar_failed(const mr_grammar *grammar)
{
    return grammar->failure.status != MR_OK;
}

/* Charges compile-time work that adds no node. A step takes about as long as comparing two values.
 * Returns false once the grammar has failed, as it does beyond the step limit. */
bool mr_grammar_count_steps(mr_grammar *grammar, size_t steps);

int32_t mr_grammar_add(mr_grammar *grammar, mr_node node);
int32_t mr_grammar_either(mr_grammar *grammar, int32_t first, int32_t second);
int32_t mr_grammar_range(mr_grammar *grammar, int low, int high, int32_t next);
int32_t mr_grammar_bytes(mr_grammar *grammar, const char *bytes, size_t length, int32_t next);
int32_t mr_grammar_text(mr_grammar *grammar, const char *text, int32_t next);
int32_t mr_grammar_one_of(mr_grammar *grammar, const char *bytes, int32_t next);

/* A literal that ordinary or special tokens may produce, such as "<tool_call>". */
int32_t mr_grammar_marker(mr_grammar *grammar, const char *text, int32_t next);

/* The KMP transition: the length of the longest prefix of `marker` that is a suffix of its first
 * `matched` bytes followed by `byte`. */
size_t mr_marker_matched_after(const char *marker, size_t matched, int byte);

/* `rule` must end in MR_RETURN, and must not be left-recursive. */
int32_t mr_grammar_repeat(mr_grammar *grammar, int32_t rule, int32_t low, int32_t high,
                          int32_t next);
int32_t mr_grammar_call(mr_grammar *grammar, int32_t rule, int32_t next);

/* As a cut does in a PEG. */
int32_t mr_grammar_cut(mr_grammar *grammar, int32_t next);

/* A node that uses a register (MR_NODE_REGISTER), or MR_DEAD if `next` is. */
int32_t mr_grammar_register(mr_grammar *grammar, mr_node node);

/* For loops and forward references: a placeholder node with no edges, and the call that adds an
 * epsilon edge from it. */
int32_t mr_grammar_label(mr_grammar *grammar);
void mr_grammar_link(mr_grammar *grammar, int32_t label, int32_t target);

/* Requires that some value satisfies `node`, and returns it. `node` begins the arguments of the
 * tool that messages call `tool`, or with NULL a reply's content. If it is unsatisfiable,
 * mr_grammar_finish() fails, even if the reply has other alternatives. The name is not copied. */
int32_t mr_grammar_require(mr_grammar *grammar, int32_t node, const char *tool);

/* Prunes each node from which the end cannot be reached, so that every prefix that the grammar
 * allows can be completed. Then reports the first failure. */
mr_status mr_grammar_finish(mr_grammar *grammar, int32_t start, mr_error *err);
