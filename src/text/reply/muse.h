/* The header of a message from Muse Glimmer, which is harmony's with a recipient and no channel:
 *
 *   <|start|>assistant to=self<|message|>
 *
 * "self" gets the reasoning, and "user" the content. Any other recipient is a tool, whose calls are
 * in the body. */
#pragma once

#include "text/reply/harmony.h"

/* Moves to the message's body. Plain text has an empty header. The recipient is only ever a
 * tool. */
void mr_read_muse_header(mr_message_header *header, mr_cursor *in);

/* Whether a header begins here, although the message before it has not been closed. */
bool mr_sees_muse_header(mr_cursor *in);

/* Whether a message to this recipient is reasoning or content. */
bool mr_is_muse_channel(mr_slice recipient);
