/* "continue_final_message", as transformers does it: the chat is rendered with a tag after the text
 * of its last message, and the prompt is cut at that tag. The reply then goes on from the text. */
#pragma once

#include "text/chat/variant.h"

/* Reads the field from `chat` or from its "chat_template_kwargs". If it is true, sets `continues`
 * in `rendering` and turns the generation prompt off. */
mr_status mr_continuation_read(mr_rendering *rendering, const json_t *chat, mr_error *err);

/* Appends the tag to the last of the adapted `messages`. */
mr_status mr_continuation_tag(json_t *messages, mr_error *err);

/* Cuts a rendering of such messages at the tag. */
mr_status mr_continuation_cut(mr_marked_text *prompt, mr_error *err);
