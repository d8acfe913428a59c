/* Each distinct conjunction becomes one rule. A rule gets a placeholder node when it is first
 * called, and is built later from a work list, so recursive schemas need no special case. */
#pragma once

#include "text/constraint/schema/conjunction.h"

/* A value that satisfies `all`, then `next`. */
int32_t mr_rule_call(const mr_conjunction *all, int32_t next);

/* The placeholder node for `key` in a work list, to which a new key is appended. */
int32_t mr_rule_label(mr_grammar *grammar, mr_interner *work, const void *key, size_t size);

/* Counts one alternative against the limit, and says whether to go on. Nested choices multiply, and
 * may add no nodes, so the node limit does not bound them. */
bool mr_rule_try_alternative(mr_schema_compiler *compiler);

/* Some terms ask for a witness: "contains" for an item that satisfies a schema, and a negated
 * "items" or "properties" for one that does not. The writer of a container tracks which of these
 * goals are still open, with a bit for each. */
enum { MR_MAX_GOALS = 64 };

typedef struct mr_goals {
    const mr_formula *atoms[MR_MAX_GOALS];
    int count;
} mr_goals;

void mr_goals_add(mr_goals *goals, mr_grammar *grammar, const mr_formula *atom);

static inline uint64_t mr_goal_bit(int index)
{
    return UINT64_C(1) << index;
}

static inline uint64_t mr_goals_all(const mr_goals *goals)
{
    return goals->count ? UINT64_MAX >> (MR_MAX_GOALS - goals->count) : 0;
}

/* One place in a container. */
typedef struct mr_slot {
    const mr_formula *witnesses[MR_MAX_GOALS]; /* what a value here must satisfy to meet each */
    uint64_t deferrable;                       /* the goals that a later place could meet */
    int32_t (*after)(void *context, uint64_t open); /* what follows, by the goals that stay open */
    void *context;
} mr_slot;

/* A value that satisfies `all`, with a branch for each set of the `open` goals that it can meet. */
int32_t mr_rule_call_in_slot(const mr_conjunction *all, const mr_slot *slot, uint64_t open);
