/* "thinking_token_budget": follows a reply's text, counts the tokens of its reasoning, and once
 * they are spent forces the marker that closes it. This stands beside the grammar, so that one
 * compiled grammar serves any budget, and a budget needs no grammar. */
#pragma once

#include "text/constraint/masks/vocabulary.h"
#include "text/reply/syntax.h"

/* A zeroed one limits nothing. Each reply has its own copy. */
typedef struct mr_thinking_budget {
    const mr_reasoning_syntax *syntax; /* NULL once no more reasoning can come */
    int64_t tokens_left;
    bool in_reasoning;
    bool was_enforced;
    size_t matched; /* bytes that the text ends with, of the marker that opens or closes */
    char tail[4];   /* the bytes of an unfinished character */
    size_t n_tail;
} mr_thinking_budget;

/* `tokens` is negative for no limit. */
mr_thinking_budget mr_thinking_budget_of(const mr_reply_form *form, int64_t tokens);

/* Whether the budget has a say in the next token. */
bool mr_thinking_budget_restricts(const mr_thinking_budget *budget);

/* If so, writes the mask of those tokens among `allowed` that it leaves. That is never none. */
void mr_thinking_budget_narrow(uint32_t *mask, const mr_thinking_budget *budget,
                               const mr_vocabulary *vocabulary, const uint32_t *allowed);

/* Moves past the text of one token. */
void mr_thinking_budget_advance(mr_thinking_budget *budget, mr_slice token);
