/* Decides which text of a reply is a tool call, and reads it.
 *
 * A call that is plainly one is read once, and streams. A doubtful one, inside reasoning or without
 * its opener in the middle of a sentence, gets a trial: it is read without output, and judged by
 * what follows it. The cursor then goes back, and it is read again as a call or as text. Text that
 * was rejected is not searched for calls again, so no byte is read more than twice. */
#pragma once

#include "text/reply/calls.h"

/* Where in a reply the cursor is. */
typedef enum mr_place {
    MR_AT_START,  /* no content since the start or the last marker */
    MR_AT_HEADER, /* of a message */
    MR_IN_CONTENT,
    MR_IN_REASONING,
} mr_place;

typedef struct mr_detector {
    const mr_reply_form *form;
    mr_parts *parts;
    mr_call_reader reader;
    mr_prose prose;        /* the text since the last marker, which the parser adds */
    bool begins_call[256]; /* the first bytes of calls that have no opener */

    /* Offsets in the reply. */
    size_t start;       /* of the present call or trial: the cursor may go back to here */
    size_t text_until;  /* no call begins before this */
    size_t calls_until; /* calls before this have passed their trial */

    bool is_active;
    bool on_trial;
    bool in_reasoning;
    bool is_bare; /* the syntax itself lets this call go without an opener */
    /* Something that is no content has begun the answer, so a mask takes the rest for free text. */
    bool has_begun;
    bool after_call; /* on trial, and at the text that follows a call */
} mr_detector;

/* `form` and `parts` must outlive the detector, which keeps a reference to `tools`. */
void mr_detector_init(mr_detector *detector, const mr_reply_form *form, json_t *tools,
                      mr_parts *parts);
void mr_detector_release(mr_detector *detector);

/* Becomes active, and says so, if a call may begin at the cursor. Does not move it. */
bool mr_detector_begin(mr_detector *detector, mr_cursor *in, mr_place place);

/* The same at the body of a message to the tool `name`, whose header is at `start`. */
bool mr_detector_begin_message(mr_detector *detector, size_t start, mr_slice name);

/* Takes a step while active. Returns whether that ended a call, which is now among the parts. */
bool mr_detector_step(mr_detector *detector, mr_cursor *in);
