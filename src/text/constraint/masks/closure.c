#include "text/constraint/masks/closure.h"

#include <stdlib.h>

#include "base/numbers.h"

#ifndef MR_CLOSURE_MAX_STEPS /* the fuzzers set it lower */
#define MR_CLOSURE_MAX_STEPS (1 << 21)
#endif

typedef struct mr_call {
    int32_t group; /* calls with the same one share a frame */
    mr_caller caller;
} mr_call;

void mr_closure_release(mr_closure *closure)
{
    mr_interner_release(&closure->frames);
    mr_free(closure->visited);
    mr_free(closure->slots);
    mr_free(closure->calls);
    mr_free(closure->callers);
}

static bool is_overrun(const mr_closure *closure)
{
    return closure->steps > MR_CLOSURE_MAX_STEPS && closure->grammar->is_unchecked;
}

mr_status mr_closure_check(const mr_closure *closure, mr_error *err)
{
    if (!closure->failed) return MR_OK;
    if (!is_overrun(closure)) return mr_fail_memory(err);
    return mr_fail(err, MR_ERR_UNSUPPORTED,
                   "the grammar is too ambiguous: one token takes more than %d steps",
                   MR_CLOSURE_MAX_STEPS);
}

/* ---- The set of visited positions ------------------------------------------------------------ */

static uint64_t key_of(mr_position position)
{
    return (uint64_t)(uint32_t)position.frame << 32 | position.node;
}

static int compare_positions(const void *a, const void *b)
{
    uint64_t first = key_of(*(const mr_position *)a), second = key_of(*(const mr_position *)b);
    return (first > second) - (first < second);
}

static uint32_t *slot_of(const mr_closure *closure, mr_position position)
{
    for (size_t at = mr_mix(key_of(position));; at++) {
        uint32_t *slot = &closure->slots[at & (closure->n_slots - 1)];
        if (!*slot || key_of(closure->visited[*slot - 1]) == key_of(position)) return slot;
    }
}

static bool make_room(mr_closure *closure)
{
    size_t count = closure->n_visited;
    if (2 * count < closure->n_slots) return true;
    size_t n_slots = MR_MAX(2 * closure->n_slots, (size_t)256);
    if (!mr_reserve(&closure->visited, &closure->visited_capacity, n_slots / 2)) return false;
    uint32_t *slots = mr_alloc(n_slots, sizeof *slots);
    if (!slots) return false;
    mr_free(closure->slots);
    closure->slots = slots;
    closure->n_slots = n_slots;
    for (size_t i = 0; i < count; i++) *slot_of(closure, closure->visited[i]) = i + 1;
    return true;
}

static void visit(mr_closure *closure, int32_t node, int32_t frame)
{
    if (closure->grammar->nodes[node].kind == MR_NODE_DEAD) return;
    closure->steps++;
    if (is_overrun(closure) || !make_room(closure)) {
        closure->failed = true;
        return;
    }
    uint32_t *slot = slot_of(closure, (mr_position){node, frame});
    if (*slot) return;
    closure->visited[closure->n_visited++] = (mr_position){node, frame};
    *slot = closure->n_visited;
}

/* ---- Frames ---------------------------------------------------------------------------------- */

const mr_caller *mr_closure_callers(size_t *count, const mr_closure *closure, int32_t frame)
{
    *count = frame == MR_NO_FRAME ? 0 : closure->frames.items[frame].size / sizeof(mr_caller);
    return frame == MR_NO_FRAME ? NULL : closure->frames.items[frame].key;
}

static int compare_callers(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(mr_caller));
}

static int compare_groups(const void *a, const void *b)
{
    return ((const mr_call *)a)->group - ((const mr_call *)b)->group;
}

static bool reserve_callers(mr_closure *closure, size_t count)
{
    closure->failed |= !mr_reserve(&closure->callers, &closure->callers_capacity, count);
    return !closure->failed;
}

/* The frame of the first `count` of closure->callers. */
static int32_t make_frame(mr_closure *closure, size_t count)
{
    mr_caller *callers = closure->callers;
    size_t kept = 1;
    qsort(callers, count, sizeof *callers, compare_callers);
    for (size_t i = 1; i < count; i++)
        if (compare_callers(&callers[i], &callers[kept - 1])) callers[kept++] = callers[i];
    int32_t frame = mr_intern(&closure->frames, callers, kept * sizeof *callers);
    closure->failed |= frame < 0;
    return frame;
}

void mr_closure_import(int32_t *numbers, mr_closure *closure, const mr_closure *old)
{
    size_t count;
    for (size_t frame = old->frames.count; frame--;) { /* a parent is older than its children */
        const mr_caller *callers = mr_closure_callers(&count, old, frame);
        for (size_t i = 0; numbers[frame] && i < count; i++)
            if (callers[i].parent != MR_NO_FRAME) numbers[callers[i].parent] = true;
    }
    for (size_t frame = 0; frame < old->frames.count; frame++) {
        const mr_caller *callers = mr_closure_callers(&count, old, frame);
        if (!numbers[frame] || !reserve_callers(closure, count)) continue;
        for (size_t i = 0; i < count; i++) {
            closure->callers[i] = callers[i];
            if (callers[i].parent != MR_NO_FRAME)
                closure->callers[i].parent = numbers[callers[i].parent];
        }
        numbers[frame] = make_frame(closure, count);
    }
}

enum { NOT_COUNTING = INT32_MAX }; /* a register's value */

static int32_t stop_own_count(mr_closure *closure, int32_t frame, int32_t distance)
{
    size_t count;
    const mr_caller *callers = mr_closure_callers(&count, closure, frame);
    const mr_node *call = count == 1 ? &closure->grammar->nodes[callers->node] : NULL;
    if (!call || call->kind != MR_NODE_REGISTER || call->high == MR_UNBOUNDED ||
        callers->done < call->low || call->high - callers->done <= distance ||
        !reserve_callers(closure, 1))
        return frame;
    *closure->callers = (mr_caller){callers->node, NOT_COUNTING, callers->parent};
    return make_frame(closure, 1);
}

int32_t mr_closure_stop_counting(mr_closure *closure, int32_t frame, int32_t distance)
{
    size_t count;
    const mr_caller *callers = mr_closure_callers(&count, closure, frame);
    if (count != 1) return frame;
    int32_t parent = stop_own_count(closure, callers->parent, distance);
    if (parent == callers->parent) return stop_own_count(closure, frame, distance);
    *closure->callers = (mr_caller){callers->node, callers->done, parent};
    return make_frame(closure, 1);
}

/* ---- Following ------------------------------------------------------------------------------- */

static void add_call(mr_closure *closure, mr_caller caller)
{
    const mr_node *node = &closure->grammar->nodes[caller.node];
    closure->steps++;
    int32_t group = node->kind == MR_NODE_DFA_CHARACTER ? -caller.node : node->other;
    if (mr_reserve(&closure->calls, &closure->calls_capacity, closure->n_calls + 1))
        closure->calls[closure->n_calls++] = (mr_call){group, caller};
    else
        closure->failed = true;
}

/* Without an upper bound, the counts from the lower one on all behave alike. */
static int32_t saturated(const mr_node *call, int32_t count)
{
    return call->high == MR_UNBOUNDED ? MR_MIN(count, call->low) : count;
}

/* Continues after the caller, calls its rule again, or both, as its repetition bounds allow. */
static void visit_caller(mr_closure *closure, mr_caller caller)
{
    const mr_node *node = &closure->grammar->nodes[caller.node];
    if (caller.done >= node->low) visit(closure, node->next, caller.parent);
    if (caller.done >= node->high || node->kind == MR_NODE_REGISTER) return;
    caller.done = saturated(node, caller.done);
    add_call(closure, caller);
}

/* The register's value after `node`, or -1 if its condition fails. */
static int32_t register_after(const mr_node *node, const mr_node *call, int32_t value)
{
    if (node->kind == MR_NODE_COUNT && value == NOT_COUNTING) return value;
    if (node->kind == MR_NODE_COUNT)
        return value <= call->high - node->low ? saturated(call, value + node->high) : -1;
    bool is_set = value >> node->low & 1;
    return is_set == (node->kind == MR_NODE_TEST_BIT) ? value | 1 << node->low : -1;
}

static void use_register(mr_closure *closure, const mr_node *node, int32_t frame)
{
    size_t count, kept = 0;
    const mr_caller *callers = mr_closure_callers(&count, closure, frame);
    if (!reserve_callers(closure, count)) return;
    for (size_t i = 0; i < count; i++) {
        mr_caller caller = callers[i];
        caller.done = register_after(node, &closure->grammar->nodes[caller.node], caller.done);
        if (caller.done >= 0) closure->callers[kept++] = caller;
    }
    if (kept) visit(closure, node->next, make_frame(closure, kept));
}

static void follow(mr_closure *closure, mr_position at)
{
    const mr_node *node = &closure->grammar->nodes[at.node];
    if (node->kind == MR_NODE_FORK || node->kind == MR_NODE_CUT) {
        visit(closure, node->next, at.frame);
        visit(closure, node->other, at.frame);
    } else if (mr_node_calls(node)) {
        visit_caller(closure, (mr_caller){at.node, 0, at.frame});
    } else if (node->kind == MR_NODE_RETURN) {
        size_t count;
        const mr_caller *callers = mr_closure_callers(&count, closure, at.frame);
        for (const mr_caller *c = callers; count--; c++) {
            bool repeats = mr_node_calls(&closure->grammar->nodes[c->node]);
            visit_caller(closure, (mr_caller){c->node, c->done + repeats, c->parent});
        }
    } else if (node->kind == MR_NODE_REGISTER) {
        add_call(closure, (mr_caller){at.node, 0, at.frame});
    } else if (node->kind > MR_NODE_REGISTER) {
        use_register(closure, node, at.frame);
    }
}

static void enter_rules(mr_closure *closure)
{
    const mr_call *calls = closure->calls;
    size_t n_calls = closure->n_calls;
    closure->n_calls = 0;
    if (!n_calls || !reserve_callers(closure, n_calls)) return;
    qsort(closure->calls, n_calls, sizeof *calls, compare_groups);
    for (size_t first = 0, count; first < n_calls; first += count) {
        for (count = 0; first + count < n_calls && calls[first + count].group == calls[first].group;
             count++)
            closure->callers[count] = calls[first + count].caller;
        visit(closure, closure->grammar->nodes[calls[first].caller.node].other,
              make_frame(closure, count));
    }
}

const mr_position *mr_closure_find(size_t *count, mr_closure *closure, const mr_position *from,
                                   size_t n_from)
{
    for (size_t i = 0; i < n_from; i++) visit(closure, from[i].node, from[i].frame);
    for (size_t i = 0; i < closure->n_visited && !closure->failed; i++) {
        follow(closure, closure->visited[i]);
        if (i + 1 == closure->n_visited) enter_rules(closure);
    }
    /* Clear in reverse order of insertion, so that no probe sequence crosses an emptied slot. */
    for (size_t i = closure->n_visited; i--;) *slot_of(closure, closure->visited[i]) = 0;

    *count = 0;
    for (size_t i = 0; i < closure->n_visited; i++) {
        mr_position at = closure->visited[i];
        mr_node_kind kind = closure->grammar->nodes[at.node].kind;
        if (kind == MR_NODE_BYTE || kind == MR_NODE_MARKER ||
            (kind == MR_NODE_RETURN && at.frame == MR_NO_FRAME))
            closure->visited[(*count)++] = at;
    }
    closure->n_visited = 0;
    if (*count) qsort(closure->visited, *count, sizeof(mr_position), compare_positions);
    return closure->visited;
}
