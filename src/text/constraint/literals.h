/* A choice among many literals, built as a trie so that a mask follows a shared prefix once. */
#pragma once

#include "text/constraint/grammar.h"
#include "text/slice.h"

typedef struct mr_literal {
    mr_slice text;
    int32_t next;
} mr_literal;

/* Any of the texts, then its `next`. Sorts `literals`. */
int32_t mr_grammar_literals(mr_grammar *grammar, mr_literal *literals, size_t count);
