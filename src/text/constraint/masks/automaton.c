#include "text/constraint/masks/automaton.h"

#include "base/numbers.h"

enum { BUDGET_BYTES = 32 << 20, POSITIONS_PER_STEP = 16 };

static const mr_position *positions_of(size_t *count, const mr_automaton *automaton, int32_t state)
{
    *count = automaton->positions.items[state].size / sizeof(mr_position);
    return automaton->positions.items[state].key;
}

static int32_t fail(mr_automaton *automaton)
{
    automaton->closure.failed = true;
    return MR_STATE_REJECT;
}

static bool reserve_scratch(mr_automaton *automaton, size_t count)
{
    if (!mr_reserve(&automaton->scratch, &automaton->scratch_capacity, count)) fail(automaton);
    return !automaton->closure.failed;
}

static int32_t state_of(mr_automaton *automaton, const mr_position *positions, size_t count)
{
    size_t known = automaton->positions.count;
    if (automaton->closure.failed ||
        !mr_reserve(&automaton->states, &automaton->capacity, known + 1))
        return fail(automaton);
    int32_t state = mr_intern(&automaton->positions, positions, count * sizeof *positions);
    if (state < 0) return fail(automaton);
    if ((size_t)state == known) {
        automaton->states[state].mask = NULL;
        for (int byte = 0; byte < 256; byte++)
            automaton->states[state].after[byte] = MR_STATE_UNKNOWN;
    }
    return state;
}

static int32_t state_from(mr_automaton *automaton, const mr_position *from, size_t n_from)
{
    size_t count;
    const mr_position *positions = mr_closure_find(&count, &automaton->closure, from, n_from);
    return state_of(automaton, positions, count);
}

void mr_automaton_init(mr_automaton *automaton, const mr_grammar *grammar)
{
    *automaton = (mr_automaton){.closure.grammar = grammar};
    state_of(automaton, &(mr_position){0}, 0); /* MR_STATE_REJECT */
}

void mr_automaton_release(mr_automaton *automaton)
{
    mr_closure_release(&automaton->closure);
    mr_free(automaton->states);
    mr_free(automaton->scratch);
    mr_interner_release(&automaton->positions);
    mr_interner_release(&automaton->moves);
}

size_t mr_automaton_bytes(const mr_automaton *automaton)
{
    return automaton->positions.count * sizeof(mr_state) + automaton->positions.bytes +
           automaton->moves.bytes + automaton->closure.frames.bytes;
}

bool mr_automaton_is_full(const mr_automaton *automaton, size_t more_bytes)
{
    /* The budget grows with the imported states. Otherwise a deep stack could fill it alone, and
     * each token would copy that stack to a new automaton. */
    return mr_automaton_bytes(automaton) + more_bytes >
           BUDGET_BYTES + 2 * automaton->imported_bytes;
}

int32_t mr_automaton_start(mr_automaton *automaton)
{
    return state_from(automaton, &(mr_position){automaton->closure.grammar->start, MR_NO_FRAME}, 1);
}

int32_t mr_automaton_explore(mr_automaton *automaton, int32_t state, uint8_t byte)
{
    size_t count, n_taken = 0;
    const mr_position *positions = positions_of(&count, automaton, state);
    if (!reserve_scratch(automaton, count)) return MR_STATE_REJECT;
    int low = 0, high = 255; /* the range around `byte` that has the same transition */
    for (size_t i = 0; i < count; i++) {
        const mr_node *node = &automaton->closure.grammar->nodes[positions[i].node];
        if (node->kind == MR_NODE_RETURN) continue;
        if (node->high < byte) {
            low = MR_MAX(low, node->high + 1);
        } else if (node->low > byte) {
            high = MR_MIN(high, node->low - 1);
        } else {
            low = MR_MAX(low, node->low);
            high = MR_MIN(high, node->high);
            automaton->scratch[n_taken++] = (mr_position){node->next, positions[i].frame};
        }
    }
    automaton->closure.steps += count / POSITIONS_PER_STEP;
    for (size_t i = 0; i < n_taken; i++) {
        if (automaton->closure.grammar->nodes[automaton->scratch[i].node].kind != MR_NODE_CUT)
            continue;
        automaton->scratch[0] = automaton->scratch[i];
        n_taken = 1;
    }
    int32_t next = MR_STATE_REJECT;
    if (n_taken) {
        int32_t move =
            mr_intern(&automaton->moves, automaton->scratch, n_taken * sizeof *positions);
        if (move < 0) return fail(automaton);
        int32_t *known = &automaton->moves.items[move].value;
        next = *known = *known < 0 ? state_from(automaton, automaton->scratch, n_taken) : *known;
    }
    for (int same = low; same <= high; same++) automaton->states[state].after[same] = next;
    return next;
}

void mr_automaton_import(int32_t *states, size_t n_states, mr_automaton *automaton,
                         const mr_automaton *old)
{
    size_t count, bytes = mr_automaton_bytes(automaton);
    int32_t *frames = mr_alloc(old->closure.frames.count, sizeof *frames);
    if (!frames) {
        fail(automaton);
        return;
    }
    for (size_t n = 0; n < n_states; n++)
        for (const mr_position *at = positions_of(&count, old, states[n]); count--; at++)
            if (at->frame != MR_NO_FRAME) frames[at->frame] = true;
    mr_closure_import(frames, &automaton->closure, &old->closure);
    for (size_t n = 0; n < n_states; n++) {
        const mr_position *positions = positions_of(&count, old, states[n]);
        if (!reserve_scratch(automaton, count)) break;
        for (size_t i = 0; i < count; i++) {
            automaton->scratch[i] = positions[i];
            if (positions[i].frame != MR_NO_FRAME)
                automaton->scratch[i].frame = frames[positions[i].frame];
        }
        states[n] = state_from(automaton, automaton->scratch, count);
    }
    mr_free(frames);
    automaton->imported_bytes =
        MR_MAX(automaton->imported_bytes, mr_automaton_bytes(automaton) - bytes);
}

/* How many more characters fit, if the frame is inside a string without a pattern; otherwise 0. */
static int32_t room_in(const mr_closure *closure, int32_t frame)
{
    size_t count;
    int32_t room = 0;
    const mr_caller *callers = mr_closure_callers(&count, closure, frame);
    for (size_t i = 0; i < count; i++) {
        const mr_node *repeat = &closure->grammar->nodes[callers[i].node];
        if (repeat->other != closure->grammar->any_character) break;
        room = MR_MAX(room, repeat->high - callers[i].done);
    }
    return room;
}

static bool is_in_dfa(const mr_closure *closure, mr_position position)
{
    size_t count;
    const mr_caller *callers = mr_closure_callers(&count, closure, position.frame);
    return count && closure->grammar->nodes[callers->node].kind == MR_NODE_DFA_CHARACTER;
}

int32_t mr_automaton_next_dfa(size_t *cursor, mr_automaton *automaton, int32_t state)
{
    size_t count;
    const mr_position *positions = positions_of(&count, automaton, state);
    while (*cursor < count && !is_in_dfa(&automaton->closure, positions[*cursor])) ++*cursor;
    size_t first = *cursor;
    while (*cursor < count && positions[*cursor].frame == positions[first].frame) ++*cursor;
    return state_of(automaton, positions + first, *cursor - first);
}

int32_t mr_automaton_rest(mr_automaton *automaton, int32_t state, bool has_room)
{
    size_t count, n_kept = 0;
    const mr_position *positions = positions_of(&count, automaton, state);
    if (!reserve_scratch(automaton, count)) return MR_STATE_REJECT;
    bool is_kept = false;
    for (size_t i = 0; i < count; i++) {
        if (!i || positions[i].frame != positions[i - 1].frame)
            is_kept = !is_in_dfa(&automaton->closure, positions[i]) &&
                      !(has_room && room_in(&automaton->closure, positions[i].frame));
        if (is_kept) automaton->scratch[n_kept++] = positions[i];
    }
    return state_of(automaton, automaton->scratch, n_kept);
}

int32_t mr_automaton_representative(mr_automaton *automaton, int32_t state, int32_t length)
{
    int32_t distance = length + automaton->closure.grammar->most_room;
    size_t count;
    const mr_position *positions = positions_of(&count, automaton, state);
    if (!reserve_scratch(automaton, count)) return MR_STATE_REJECT;
    bool differs = false;
    for (size_t i = 0; i < count; i++) {
        int32_t frame = mr_closure_stop_counting(&automaton->closure, positions[i].frame, distance);
        automaton->scratch[i] = (mr_position){positions[i].node, frame};
        differs |= frame != positions[i].frame;
    }
    return differs ? state_from(automaton, automaton->scratch, count) : state;
}

mr_state_summary mr_automaton_summarize(const mr_automaton *automaton, int32_t state)
{
    mr_state_summary summary = {0};
    size_t count;
    for (const mr_position *at = positions_of(&count, automaton, state); count--; at++) {
        const mr_node *node = &automaton->closure.grammar->nodes[at->node];
        summary.may_end |= node->kind == MR_NODE_RETURN;
        summary.free_text |= node->high == 0xFF; /* which no JSON or marker holds */
        if (node->kind == MR_NODE_MARKER) summary.marker[node->low] = true;
        /* Only a position at a character boundary accepts a space, so this skips those inside an
         * escape or a UTF-8 sequence. */
        int32_t room = node->low == ' ' ? room_in(&automaton->closure, at->frame) : 0;
        summary.room = MR_MAX(summary.room, room);
    }
    return summary;
}
