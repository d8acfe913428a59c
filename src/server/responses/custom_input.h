/* Recovers a custom tool's free text from the JSON arguments that the model writes for it.
 *
 * Arguments that begin {"input": " are decoded as they arrive. Any others give their text only at
 * the end. */
#pragma once

#include "base/buffer.h"

/* A zeroed struct is ready for a call. */
typedef struct responses_custom_input {
    mr_buffer arguments;
    size_t used;    /* bytes of `arguments` that have been read */
    size_t matched; /* bytes of the expected opening that they hold */
    bool closed;    /* the string has ended */
} responses_custom_input;

/* Both append to `text` what has become known. Running out of memory marks `text` as failed. */
void responses_custom_input_feed(mr_buffer *text, responses_custom_input *input,
                                 const char *arguments, size_t length);
/* `is_cut` says that the reply was cut off. Leaves `input` ready for another call. */
void responses_custom_input_finish(mr_buffer *text, responses_custom_input *input, bool is_cut);
