/* A finished grammar with the states and token masks that its requests have needed so far, like
 * XGrammar's CompiledGrammar. It is reference-counted, and any thread may use it. */
#pragma once

#include "text/constraint/masks/vocabulary.h"

typedef struct mr_compiled_grammar mr_compiled_grammar;

/* Takes over `grammar` on success. The vocabulary must outlive all cursors. */
mr_status mr_compiled_grammar_create(mr_compiled_grammar **out, mr_grammar *grammar,
                                     const mr_vocabulary *vocabulary, mr_error *err);
mr_compiled_grammar *mr_compiled_grammar_retain(mr_compiled_grammar *compiled);
void mr_compiled_grammar_free(mr_compiled_grammar *compiled);

/* The memory that it would keep without any cursor. Never blocks. */
size_t mr_compiled_grammar_bytes(const mr_compiled_grammar *compiled);

/* One reply's place in a grammar. Set `compiled`, which must outlive it, and zero the rest. */
typedef struct mr_grammar_cursor {
    mr_compiled_grammar *compiled;
    struct mr_epoch *epoch; /* NULL until the first call */
    int32_t state;
    bool in_free_text;
} mr_grammar_cursor;

/* As mr_matcher_mask() and mr_matcher_accept(). */
mr_status mr_grammar_cursor_mask(const uint32_t **mask, mr_grammar_cursor *cursor, mr_error *err);
mr_status mr_grammar_cursor_accept(mr_grammar_cursor *cursor, int32_t token, mr_error *err);
void mr_grammar_cursor_copy(mr_grammar_cursor *to, const mr_grammar_cursor *from);
void mr_grammar_cursor_release(mr_grammar_cursor *cursor);
