/* Repairs are rewrites of the message list that keep its meaning. They are applied for a template
 * that would otherwise reject the conversation or drop part of it. None moves a message towards the
 * top, so a conversation that grows keeps its prefix. */
#pragma once

#include "text/reply/syntax.h"

enum {
    /* Within one message: */
    MR_REPAIR_FIELDS = 1 << 0,         /* empty fields go, and missing ones are filled in */
    MR_REPAIR_EMPTY_ANSWER = 1 << 1,   /* an empty answer becomes a space */
    MR_REPAIR_NAMES = 1 << 2,          /* a speaker's name goes before the content */
    MR_REPAIR_RESULT_AS_TEXT = 1 << 3, /* a tool's structured result becomes JSON text */
    MR_REPAIR_NAME_RESULTS = 1 << 4,   /* a result has a name, in case its id matches no call */
    MR_REPAIR_WRAP_ARGUMENTS = 1 << 5, /* arguments that are no object become {"arguments": them} */
    MR_REPAIR_THINK_TAGS = 1 << 6,     /* current reasoning goes before the content, in <think> */
    MR_REPAIR_PLAIN_THINKING = 1 << 7, /* the same, as a paragraph */
    MR_REPAIR_QUOTED_CHANNEL = 1 << 8, /* a zero-width space follows an assistant's "<|channel|>" */

    /* The order of turns: */
    MR_REPAIR_USER_FIRST = 1 << 9,     /* an empty user message opens a chat that has no other */
    MR_REPAIR_MERGE_SYSTEM = 1 << 10,  /* the leading system messages become one */
    MR_REPAIR_FOLD_SYSTEM = 1 << 11,   /* they go before the first user message's content */
    MR_REPAIR_LATE_SYSTEM = 1 << 12,   /* a later system message becomes a user's */
    MR_REPAIR_STRAY_RESULTS = 1 << 13, /* so does a result that does not follow its call */
    MR_REPAIR_ALTERNATE = 1 << 14,     /* turns of one role are joined, or parted by an empty one */

    /* Calls: */
    MR_REPAIR_SHORT_IDS = 1 << 15,     /* ids become nine letters and digits */
    MR_REPAIR_SINGLE_CALLS = 1 << 16,  /* each call gets a message of its own */
    MR_REPAIR_PAIR_RESULTS = 1 << 17,  /* each result follows the message with its call */
    MR_REPAIR_SPLIT_CURRENT = 1 << 18, /* content beside this turn's calls gets its own message */
    MR_REPAIR_SPLIT_EARLIER = 1 << 19, /* the same in earlier turns */
    MR_REPAIR_CALLS_AS_TEXT = 1 << 20, /* calls go after the content, as the model writes them */
};

/* Adds the tool-call markers of `syntax` to `trusted`, an array as for mr_jinja_render(). Returns
 * false when memory runs out. */
bool mr_repairs_add_trusted(json_t *trusted, const mr_call_syntax *syntax);

/* Applies the MR_REPAIR_ bits in `repairs` to adapted `messages`, which are not modified. Gives a
 * new reference, or NULL when memory runs out. */
json_t *mr_messages_repair(json_t *messages, unsigned repairs, const mr_call_syntax *syntax,
                           const json_t *trusted);
