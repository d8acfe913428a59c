/* Bounds the worst-case time of a token mask, at compile time. Where branches of an "anyOf" begin
 * alike, the matcher follows all of them at once, and their mask times add up. So each part of a
 * grammar has a cost, and the grammar is refused if the parts that can be active together cost too
 * much. */
#pragma once

#include "text/constraint/grammar.h"

/* Each cost is proportional to the longest time that such a part was measured to add to a mask. */
enum {
    MR_COST_LITERAL = 1,    /* a constant, or a property's name */
    MR_COST_CONTAINER = 32, /* an array or an object */
    MR_COST_STRING = 32,    /* without a pattern */
    MR_COST_NUMBER = 256,
    MR_COST_DFA = 512, /* which may walk the whole vocabulary */
    MR_MAX_MASK_COST = 1 << 17,
};

/* An NFA may need a new DFA state for each token, so the largest one uses nearly the whole
 * budget. */
enum { MR_MAX_NFA_SIZE = 4096 };
size_t mr_ambiguity_of_nfa(int32_t size);

/* Records the cost of the part that begins at `next`, and returns its new entry node. */
int32_t mr_ambiguity_add_cost(mr_grammar *grammar, size_t cost, int32_t next);

/* As mr_grammar_either(), for alternatives that may share a prefix, so that their costs add up. */
int32_t mr_ambiguity_either(mr_grammar *grammar, int32_t first, int32_t second);

/* Refuses a finished grammar that can exceed MR_MAX_MASK_COST. */
mr_status mr_ambiguity_check(const mr_grammar *grammar, mr_error *err);
