/* The syntax tree of a GBNF grammar. */
#pragma once

#include "text/constraint/regex/pattern.h"

typedef struct mr_gbnf_term {
    enum {
        MR_GBNF_LITERAL,
        MR_GBNF_SET,
        MR_GBNF_RULE,
        MR_GBNF_SEQUENCE,
        MR_GBNF_CHOICE, /* of sequences */
        MR_GBNF_REPETITION,
    } kind;
    int32_t number; /* of the set or the rule */
    mr_slice text;
    mr_range count;
    struct mr_gbnf_term *first, *last; /* its parts */
    struct mr_gbnf_term *previous, *next;
} mr_gbnf_term;

typedef struct mr_gbnf_rule {
    const char *name;
    int line;           /* of its definition */
    mr_gbnf_term *body; /* a choice */
} mr_gbnf_rule;

/* Set `patterns.grammar`, which takes any failure, and zero the rest. */
typedef struct mr_gbnf_tree {
    mr_patterns patterns; /* for its sets */
    mr_arena terms;
    mr_interner names;   /* of the rules, in order of their first mention */
    mr_gbnf_rule *rules; /* likewise; "root" is the first */
    size_t capacity;
} mr_gbnf_tree;

/* Unless it fails, every rule that is mentioned is defined. Release the tree either way. */
void mr_gbnf_parse(mr_gbnf_tree *tree, mr_slice source);
void mr_gbnf_tree_release(mr_gbnf_tree *tree);
