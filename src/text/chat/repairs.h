/* Repairs are rewrites of the message list that keep its meaning. They are applied for a template
 * that would otherwise reject the conversation or drop part of it. */
#pragma once

#include "text/reply/syntax.h"

enum {
    MR_REPAIR_NULLS = 1 << 0,           /* null content becomes "", and other empty fields go */
    MR_REPAIR_EMPTY_ANSWER = 1 << 1,    /* an empty answer becomes a space */
    MR_REPAIR_NAMES = 1 << 2,           /* a speaker's name goes before the content */
    MR_REPAIR_MERGE_SYSTEM = 1 << 3,    /* the leading system messages become one */
    MR_REPAIR_FOLD_SYSTEM = 1 << 4,     /* they go before the first user message's content */
    MR_REPAIR_RESULT_AS_TEXT = 1 << 5,  /* a tool's structured result becomes JSON text */
    MR_REPAIR_WRAP_ARGUMENTS = 1 << 6,  /* arguments that are text become {"arguments": text} */
    MR_REPAIR_CALLS_AS_TEXT = 1 << 7,   /* calls go after the content, as the model writes them */
    MR_REPAIR_SINGLE_CALLS = 1 << 8,    /* each call gets a message of its own */
    MR_REPAIR_PAIR_RESULTS = 1 << 9,    /* each result follows the message with its call */
    MR_REPAIR_THINK_TAGS = 1 << 10,     /* current reasoning goes before the content, in <think> */
    MR_REPAIR_PLAIN_THINKING = 1 << 11, /* the same, as a paragraph */
    MR_REPAIR_SPLIT_CURRENT = 1 << 12,  /* content beside this turn's calls gets its own message */
    MR_REPAIR_SPLIT_EARLIER = 1 << 13,  /* the same in earlier turns */
    MR_REPAIR_ALTERNATE = 1 << 14,      /* an empty user message follows content so split off */
};

/* Adds the tool-call markers of `syntax` to `trusted`, an array as for mr_jinja_render(). Returns
 * false when memory runs out. */
bool mr_repairs_add_trusted(json_t *trusted, const mr_call_syntax *syntax);

/* Applies the MR_REPAIR_ bits in `repairs` to adapted `messages`, which are not modified. Gives a
 * new reference, or NULL when memory runs out. */
json_t *mr_messages_repair(json_t *messages, unsigned repairs, const mr_call_syntax *syntax,
                           const json_t *trusted);
