/* The header of a message in harmony, the format of gpt-oss:
 *
 *   <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>
 *
 * The model often damages one, so its parts are read in any order, with stray text between them. */
#pragma once

#include "text/reply/markers.h"

typedef struct mr_message_header {
    bool is_reasoning;
    bool has_channel;
    bool has_body; /* <|message|> was there */
    mr_slice recipient;
} mr_message_header;

/* Moves to the message's body. If <|message|> is missing, that is the first word that has no place
 * in a header. Plain text has an empty header. */
void mr_read_harmony_header(mr_message_header *header, mr_cursor *in,
                            const mr_message_syntax *messages);

/* Whether a header begins here, although the message before it has not been closed. */
bool mr_sees_harmony_header(mr_cursor *in, const mr_message_syntax *messages);

/* The name of the function that the message calls; else empty. */
mr_slice mr_harmony_function(const mr_message_header *header, const json_t *tools);
