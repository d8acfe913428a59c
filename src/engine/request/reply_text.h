/* The text of a reply: its tokens, detokenized and cut at the first stop string. */
#pragma once

#include "text/stops.h"
#include "text/tokenizer.h"

/* A zeroed one can be released. */
typedef struct mr_reply_text {
    mr_buffer text; /* what is new; its reader empties it */
    bool
        in_value; /* the tokens that are pushed belong to a constrained value, which is never cut */

    mr_detokenizer detokenizer;
    mr_stops stops;
    mr_buffer hidden; /* for each byte that `stops` holds, whether it stays out of the text */
} mr_reply_text;

mr_status mr_reply_text_init(mr_reply_text *reply, mr_model *model,
                             const mr_request_options *options, const int32_t *prompt,
                             int32_t n_prompt, mr_error *err);
void mr_reply_text_release(mr_reply_text *reply);

/* These two set `text`, and return whether a stop string is complete, which counts only if `armed`.
 * A `silent` token has no text. Such a token, or a special one that is not kept, still matches a
 * stop string that spells it. */
bool mr_reply_text_push(mr_reply_text *reply, int32_t token, bool silent, bool may_stop);
bool mr_reply_text_finish(mr_reply_text *reply, bool may_stop);
