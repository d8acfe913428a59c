/* Converts a regex's NFA to a DFA by the subset construction. However ambiguous the regex, the
 * matcher is then in only one of its states at a time. A small regex whose DFA would be large, such
 * as _.{32}$, stays an NFA. */
#pragma once

#include "text/constraint/regex/pattern.h"

/* The nodes of a counted repetition such as x{1,5}, from `first` to before `end`. They are copies
 * of x, `stride` nodes apart. A higher-numbered copy has more optional repetitions left. */
typedef struct mr_repetition {
    int32_t first, end, stride;
} mr_repetition;

/* A regex's NFA. Its nodes are the last in the grammar, from `first` onwards. `start` is the
 * initial state and `first` the accepting state, which has no edges. */
typedef struct mr_nfa {
    int32_t first, start;
    mr_repetition *counts; /* each before those that enclose it */
    size_t n_counts, capacity;
} mr_nfa;

/* The pattern of all texts that contain a match. `copies` is as for mr_pattern_from_regex(). */
mr_pattern mr_pattern_from_nfa(mr_patterns *patterns, const mr_nfa *nfa, int32_t copies);
