/* Reads one tool call, or one array of them, and streams it to the parts.
 *
 * A call is announced once its name is known and its arguments have begun. Until then, text that
 * does not fit shows that it was no call. From then on, such text makes it malformed
 * (malformed.h). */
#pragma once

#include "text/reply/head.h"
#include "text/reply/parts.h"

typedef enum mr_call_outcome {
    MR_CALL_READING,
    MR_CALL_REJECTED, /* nothing was announced, and the text is no call */
    MR_CALL_CUT,      /* the reply ended inside the call; all of it has been consumed */
    MR_CALL_NEXT,     /* a call is complete, and another of its list follows it */
    MR_CALL_UNCLOSED, /* a call is complete, with no marker that closes it */
    MR_CALL_CLOSED,
} mr_call_outcome;

typedef struct mr_call_reader {
    mr_call_rules rules;
    mr_parts *parts; /* NULL to read without output */
    bool in_object, in_array, in_fence;

    /* The present call. */
    enum {
        MR_AT_HEAD,
        MR_AT_BODY,
        MR_AT_NEXT_CALL,
        MR_AT_MEMBER,
        MR_IN_ARGUMENTS,
        MR_IN_MALFORMED,
        MR_AT_TAIL,
    } phase;
    bool has_arguments, is_announced, is_malformed;
    bool is_strict; /* known once its arguments have begun */
    mr_buffer name;
    mr_arguments arguments;
    size_t n_sent;     /* bytes of the arguments' JSON */
    mr_buffer written; /* the model's text, from the start of the arguments */
} mr_call_reader;

/* Keeps a reference to `tools`. */
void mr_call_reader_init(mr_call_reader *reader, const mr_call_syntax *syntax, json_t *tools);
void mr_call_reader_release(mr_call_reader *reader);

/* Begins at a call's first marker. With a `name`, begins at its arguments. */
void mr_call_reader_begin(mr_call_reader *reader, mr_parts *parts, mr_names names, bool opened,
                          const mr_slice *name);

/* Gives MR_CALL_READING, with nothing changed, if the cursor then waits. */
mr_call_outcome mr_call_reader_step(mr_call_reader *reader, mr_cursor *in);

/* Whether memory ran out. */
bool mr_call_reader_failed(const mr_call_reader *reader);
