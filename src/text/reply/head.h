/* Reads what surrounds the arguments of a call: its markers and its name, or the members of
 * {"name": ..., "arguments": ...}. These functions change nothing but the cursor and their output,
 * which counts only if they succeed without waiting for more text. */
#pragma once

#include "text/reply/arguments.h"

/* The names that a call may have. The less sure it is that a call is meant, the fewer they are. */
typedef enum mr_names {
    MR_NAMES_ANY,
    MR_NAMES_OFFERED,
    MR_NAMES_NOT_STRICT, /* offered, and not "strict": a mask has not seen this call as one */
} mr_names;

typedef struct mr_call_rules {
    const mr_call_syntax *syntax;
    json_t *tools;
    mr_names names;
    bool opened; /* the call begins with its opening marker */
} mr_call_rules;

typedef struct mr_head {
    mr_slice name; /* empty if it was not among what was read */
    enum {
        MR_NEXT_MEMBER, /* of the object that holds the name and the arguments */
        MR_NEXT_ARGUMENTS,
        MR_NEXT_TAIL, /* that object has no more members */
    } next;
    mr_arguments_form form; /* MR_NEXT_ARGUMENTS */
    bool name_is_escaped;   /* a backslash in it only precedes a byte of the name */
    bool in_array, in_fence;
} mr_head;

/* From the start of a call. */
bool mr_read_head(mr_head *head, const mr_call_rules *rules, mr_cursor *in);

/* From the name of a call in a list of Python calls. */
bool mr_read_python_call(mr_head *head, const mr_call_rules *rules, mr_cursor *in);

/* From after a name that was given elsewhere, as in a harmony header. */
bool mr_read_body(mr_head *head, const mr_call_rules *rules, mr_cursor *in);

/* From where a member of the object may begin. */
bool mr_read_member(mr_head *head, const mr_call_rules *rules, mr_cursor *in);
