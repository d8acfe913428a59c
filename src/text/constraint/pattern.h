/* Regular languages of characters: what "pattern", "format" and the lengths say about a string.
 * A pattern is the first node of a graph in the grammar that ends in MR_RETURN. It cannot be
 * matched as it is; spelling.h turns it into bytes. */
#pragma once

#include "text/constraint/grammar.h"
#include "text/constraint/intern.h"

#define MR_LAST_CHARACTER 0x10FFFF

typedef struct mr_range {
    int32_t low, high;
} mr_range;

#define MR_ANY_LENGTH ((mr_range){0, MR_UNBOUNDED})

/* A set of characters under construction: ranges in any order. A zeroed one is empty. */
typedef struct mr_ranges {
    mr_range *items;
    size_t count, capacity;
} mr_ranges;

/* Set `grammar` and zero the rest. */
typedef struct mr_patterns {
    mr_grammar *grammar;
    /* Each is sorted ranges, apart and without surrogates. Its value is spelling.c's rule. */
    mr_interner sets;
    mr_interner categories; /* regex.c's sets for Unicode's, by name */
} mr_patterns;

void mr_patterns_release(mr_patterns *patterns);

void mr_ranges_add(mr_ranges *ranges, int32_t low, int32_t high, mr_patterns *patterns);

/* Numbers the set of the characters in `ranges`, or of all others, and releases `ranges`. */
int32_t mr_set_create(mr_patterns *patterns, mr_ranges *ranges, bool complement);
int32_t mr_set_of_range(mr_patterns *patterns, int32_t low, int32_t high);
const mr_range *mr_set_ranges(size_t *count, const mr_patterns *patterns, int32_t set);

int32_t mr_pattern_character(mr_patterns *patterns, int32_t set, int32_t next);
int32_t mr_pattern_any_text(mr_patterns *patterns, int32_t next);
int32_t mr_pattern_literal(mr_patterns *patterns, const char *text, size_t length);

/* Every text but these. Sorts `names`. */
int32_t mr_pattern_none_of(mr_patterns *patterns, const char **names, size_t count);

/* The texts of `length` characters that both patterns match. The result's nodes are the last in
 * the grammar, from the one returned onwards, and include no MR_NODE_BEGIN or MR_NODE_END. */
int32_t mr_pattern_intersect(mr_patterns *patterns, int32_t first, int32_t second, mr_range length);

/* The texts in which an ECMA-262 regular expression finds a match. */
int32_t mr_pattern_from_regex(mr_patterns *patterns, const char *regex, size_t length);

/* The texts of a JSON Schema "format"; for some formats, their customary subset. */
int32_t mr_pattern_from_format(mr_patterns *patterns, const char *format);
