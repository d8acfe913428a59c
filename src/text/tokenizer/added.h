/* The "added_tokens" of tokenizer.json. They are matched with a trie, leftmost-longest, before the
 * pre-tokenizer splits the text. */
#pragma once

#include "base/memory.h"
#include "text/tokenizer/stages/normalizer.h"
#include "text/tokenizer/vocab.h"

typedef struct mr_added_token {
    int32_t id;
    mr_slice spelling;  /* the text to match; normalised if `normalized` */
    size_t n_prepended; /* bytes that the normaliser prepended to `spelling` */
    bool special, normalized;
    bool stays_text;     /* split_special_tokens: a match is skipped, and stays text */
    bool single_word;    /* not inside a word */
    bool lstrip, rstrip; /* absorbs the whitespace on that side */
} mr_added_token;

/* Node 0 is unused, so that 0 means none. */
typedef struct mr_added_trie {
    uint32_t roots[256]; /* by first byte */
    struct mr_added_node *nodes;
    size_t count, capacity;
} mr_added_trie;

/* It starts zeroed, and is released even after a failure. */
typedef struct mr_added_tokens {
    mr_added_token *tokens;
    size_t count;
    mr_vocab by_content;
    mr_added_trie raw, normalized; /* searched before and after the normaliser has run */
    mr_arena arena;
} mr_added_tokens;

mr_status mr_added_tokens_load(mr_added_tokens *added, const json_t *list, const mr_vocab *vocab,
                               const mr_normalizer *normalizer, bool split_special, mr_error *err);
void mr_added_tokens_release(mr_added_tokens *added);

/* An iterator that splits a text into segments of ordinary text, each followed by an added token.
 * Set the first four fields, and zero the rest. */
typedef struct mr_added_search {
    const mr_added_trie *trie;
    mr_slice text;
    mr_text_marks marks;
    mr_id_set control; /* tokens that do not match where they overlap a mark */
    size_t start, end; /* the current segment, which may be empty */
    int32_t id;        /* the token after it, or -1 after the last segment */
    size_t taken;      /* the end of that token, with the whitespace that it absorbs */
    size_t searched;   /* the same, without that whitespace */
} mr_added_search;

bool mr_added_search_next(mr_added_search *search);
