/* The epsilon closure of the pushdown automaton, and its call stacks.
 *
 * The stacks form a graph-structured stack, as in a GLR parser: all callers that enter a rule at
 * the same point of the text share one frame. However ambiguous a recursive schema is, a rule is
 * then followed once, rather than once for each parse of the preceding text. */
#pragma once

#include "text/constraint/grammar.h"
#include "text/constraint/intern.h"

enum { MR_NO_FRAME = -1 };

/* A return address: the node that called a rule, the repetitions that it had completed (or its
 * register), and its own frame. A frame is a sorted array of callers. Frames are interned, so equal
 * stacks have equal numbers. */
typedef struct mr_caller {
    int32_t node, done, parent;
} mr_caller;

/* One configuration of the automaton: a grammar node and the top frame of its stack. */
typedef struct mr_position {
    int32_t node, frame;
} mr_position;

/* Set `grammar` and zero the rest. */
typedef struct mr_closure {
    const mr_grammar *grammar;
    mr_interner frames;
    bool failed;
    size_t steps; /* since the owner zeroed it, as it does for each mask and token */

    mr_position *visited; /* the work list, which `slots` makes a set too */
    size_t n_visited, visited_capacity;
    uint32_t *slots; /* an index in `visited` plus one, by open addressing */
    size_t n_slots;
    struct mr_call *calls; /* pending calls, batched so that each rule is entered once */
    size_t n_calls, calls_capacity;
    mr_caller *callers; /* of the frame being made */
    size_t callers_capacity;
} mr_closure;

void mr_closure_release(mr_closure *closure);

/* Says why it failed: memory ran out, or an unchecked grammar took too many steps. */
mr_status mr_closure_check(const mr_closure *closure, mr_error *err);

/* The epsilon closure of `from`, keeping only the positions that consume a byte or end the reply.
 * They are sorted by frame and node, and valid until the next call. */
const mr_position *mr_closure_find(size_t *count, mr_closure *closure, const mr_position *from,
                                   size_t n_from);

const mr_caller *mr_closure_callers(size_t *count, const mr_closure *closure, int32_t frame);

/* The like frame in which a register no longer counts, if it has reached its lower bound and is
 * more than `distance` below its upper one. That is the frame's own register, or its parent's. */
int32_t mr_closure_stop_counting(mr_closure *closure, int32_t frame, int32_t distance);

/* Copies the frames of `old` that are flagged in `numbers`, with their ancestors, and stores their
 * new numbers in `numbers`. If `closure` had no frames, their order is preserved. */
void mr_closure_import(int32_t *numbers, mr_closure *closure, const mr_closure *old);
