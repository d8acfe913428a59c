/* A pattern is a finite automaton over Unicode code points, for a string's "pattern", "format" and
 * length limits. Its nodes are stored in the grammar and end in MR_RETURN. It cannot be matched
 * directly; schema/strings.h converts it to the bytes of a string. */
#pragma once

#include "text/constraint/grammar.h"
#include "text/constraint/intern.h"
#include "text/slice.h"

#define MR_LAST_CHARACTER 0x10FFFF

typedef struct mr_range {
    int32_t low, high;
} mr_range;

typedef struct mr_pattern {
    int32_t start; /* negative for any text */
    /* Proportional to the work for one character: a DFA's number of character classes, or an NFA's
     * nodes times its character sets. */
    int32_t size;
    bool is_nfa;
} mr_pattern;

#define MR_ANY_TEXT ((mr_pattern){-1, 1, false})
#define MR_NO_TEXT ((mr_pattern){MR_DEAD, 1, false})
#define MR_ANY_LENGTH ((mr_range){0, MR_UNBOUNDED})

/* A set of characters under construction: ranges in any order. A zeroed one is empty. */
typedef struct mr_ranges {
    mr_range *items;
    size_t count, capacity;
} mr_ranges;

/* Set `grammar` and zero the rest. */
typedef struct mr_patterns {
    mr_grammar *grammar;
    /* Character sets: sorted, disjoint ranges without surrogates. The value is quoted.c's rule. */
    mr_interner sets;
    mr_interner categories; /* cache of \p{...} sets, by category name */
    mr_interner regexes;    /* cache of regexes, by their text and `copies` */
    mr_pattern *compiled;   /* indexed like `regexes` */
    size_t compiled_capacity;
} mr_patterns;

void mr_patterns_release(mr_patterns *patterns);

void mr_ranges_add(mr_ranges *ranges, int32_t low, int32_t high, mr_patterns *patterns);
void mr_ranges_add_set(mr_ranges *ranges, int32_t set, mr_patterns *patterns);

/* Interns the set of the characters in `ranges`, or its complement, and returns its number.
 * Releases `ranges`. */
int32_t mr_set_create(mr_patterns *patterns, mr_ranges *ranges, bool complement);
int32_t mr_set_of_range(mr_patterns *patterns, int32_t low, int32_t high);
const mr_range *mr_set_ranges(size_t *count, const mr_patterns *patterns, int32_t set);

int32_t mr_pattern_character(mr_patterns *patterns, int32_t set, int32_t next);
int32_t mr_pattern_any_text(mr_patterns *patterns, int32_t next);

/* Matches every text except `names`, which it sorts. */
mr_pattern mr_pattern_none_of(mr_patterns *patterns, const char **names, size_t count);

/* The product automaton: the texts of `length` characters that both patterns match. `second` may be
 * MR_ANY_TEXT. The result's nodes are the last in the grammar, from its start onwards, and include
 * no MR_NODE_BEGIN or MR_NODE_END. */
mr_pattern mr_pattern_intersect(mr_patterns *patterns, mr_pattern first, mr_pattern second,
                                mr_range length);

/* The texts that both match, and those that a DFA does not. These take and give MR_ANY_TEXT. The
 * first gives MR_NO_TEXT where two DFAs have no text in common. */
mr_pattern mr_pattern_both(mr_patterns *patterns, mr_pattern first, mr_pattern second);
mr_pattern mr_pattern_complement(mr_patterns *patterns, mr_pattern pattern);

/* Whether `text` has `length` characters and matches `pattern`, which may be MR_ANY_TEXT. */
bool mr_pattern_matches(mr_patterns *patterns, mr_pattern pattern, mr_range length, mr_slice text);

/* Compiles an ECMA-262 regular expression, unanchored as JSON Schema requires. The result is a DFA
 * unless that would be too large. `copies` is how many times a length limit will replicate it,
 * which counts towards its size. */
mr_pattern mr_pattern_from_regex(mr_patterns *patterns, mr_slice regex, int32_t copies);

/* Says why the syntax of `regex` would be refused, without failing the grammar for that. */
mr_status mr_regex_check(mr_patterns *patterns, mr_slice regex, mr_error *err);
