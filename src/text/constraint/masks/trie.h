/* A byte trie of tokens. Its nodes lie in depth-first order, so a walk reads memory from front to
 * back. */
#pragma once

#include <stdint.h>

#include "text/slice.h"

enum { MR_MAX_TOKEN_BYTES = 1024 };

typedef struct mr_trie_node {
    uint8_t byte;
    uint16_t depth; /* bytes before this one */
    int32_t token;  /* that ends here, or -1 */
    uint32_t skip;  /* the first node after this one's subtree */
} mr_trie_node;

typedef struct mr_trie {
    mr_trie_node *nodes; /* for mr_free() */
    size_t count;
} mr_trie;

typedef struct mr_spelling {
    mr_slice text; /* of 1 to MR_MAX_TOKEN_BYTES bytes */
    int32_t token;
} mr_spelling;

/* Fills a zeroed trie, and sorts `spellings`. Returns false when memory runs out. */
bool mr_trie_build(mr_trie *out, mr_spelling *spellings, size_t count);

/* The node of the longest token that `text` begins with, or NULL. */
const mr_trie_node *mr_trie_longest_match(const mr_trie *trie, mr_slice text);

/* Orders texts by their bytes, as strcmp() does. */
int mr_compare_texts(mr_slice a, mr_slice b);
