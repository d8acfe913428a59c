/* A lazy DFA over the pushdown automaton, as in RE2: states and transitions are computed when a
 * reply or a mask first needs them. A state is the set of positions (closure.h) that the text so
 * far can lead to. Counted repetition and recursion make the number of states unbounded, so the
 * owner starts a new automaton when this one is full. mr_closure_check() tells of a failure. */
#pragma once

#include "text/constraint/masks/closure.h"

enum { MR_STATE_REJECT, MR_STATE_UNKNOWN = -1 };

typedef struct mr_state {
    int32_t after[256];   /* transitions; MR_STATE_UNKNOWN until computed */
    const uint32_t *mask; /* the token mask, which the owner caches here */
} mr_state;

typedef struct mr_automaton {
    mr_closure closure; /* once it has failed, uncomputed transitions reject */
    mr_state *states;
    size_t capacity;
    mr_interner positions; /* each state's sorted positions; the index is the state's number */
    mr_interner moves; /* positions just after a byte, before closure; the value is their state */
    mr_position *scratch;
    size_t scratch_capacity;
    size_t imported_bytes;
} mr_automaton;

/* What a state allows, as far as can be told without walking the vocabulary. */
typedef struct mr_state_summary {
    bool may_end;
    bool free_text;   /* any byte may come */
    bool marker[256]; /* the bytes with which a special token may begin */
    int32_t room;     /* characters left in a JSON string that has no pattern, or 0 */
} mr_state_summary;

void mr_automaton_init(mr_automaton *automaton, const mr_grammar *grammar);
void mr_automaton_release(mr_automaton *automaton);

size_t mr_automaton_bytes(const mr_automaton *automaton);

/* Whether it has outgrown its budget, with `more_bytes` that its owner keeps beside it. */
bool mr_automaton_is_full(const mr_automaton *automaton, size_t more_bytes);

int32_t mr_automaton_start(mr_automaton *automaton);

/* Translates `states` of `old`, an automaton of the same grammar, in place into the equivalent
 * states of `automaton`. */
void mr_automaton_import(int32_t *states, size_t n_states, mr_automaton *automaton,
                         const mr_automaton *old);

/* These two split a state into parts, whose masks are ORed to give the state's mask.
 *
 * Gives the next part that lies inside a regex DFA, or MR_STATE_REJECT after the last. `*cursor`
 * starts at 0, and stays valid if the state is imported into a new automaton. */
int32_t mr_automaton_next_dfa(size_t *cursor, mr_automaton *automaton, int32_t state);

/* Gives the remaining part: the positions outside all regex DFAs and, if `has_room`, outside the
 * strings that account for the summary's `room`. */
int32_t mr_automaton_rest(mr_automaton *automaton, int32_t state, bool has_room);

/* A state that takes the same texts of up to `length` bytes. A long counted string passes through a
 * new state with each character, and most of those give the same one here. */
int32_t mr_automaton_representative(mr_automaton *automaton, int32_t state, int32_t length);

mr_state_summary mr_automaton_summarize(const mr_automaton *automaton, int32_t state);

/* Computes and caches a transition. */
int32_t mr_automaton_explore(mr_automaton *automaton, int32_t state, uint8_t byte);

static inline int32_t mr_automaton_step(mr_automaton *automaton, int32_t state, uint8_t byte)
{
    int32_t next = automaton->states[state].after[byte];
    return next != MR_STATE_UNKNOWN ? next : mr_automaton_explore(automaton, state, byte);
}
