/* The text of a reply: incremental detokenization, and stop strings. Text that may be the start of
 * a stop string is held back, and the reply is cut at the first complete one. */
#pragma once

#include "text/stops.h"
#include "text/tokenizer.h"

/* A zeroed one can be released. */
typedef struct mr_reply_text {
    mr_buffer text; /* the new text; the caller empties it before the next push */
    /* The caller sets this while tokens are in a constrained value, which no stop string cuts. */
    bool in_value;

    mr_detokenizer detokenizer;
    mr_stops stops;
    /* A bool for each byte that `stops` holds back: true if the byte is only there to be matched,
     * and must stay out of the text. */
    mr_buffer hidden;
} mr_reply_text;

mr_status mr_reply_text_init(mr_reply_text *reply, mr_model *model,
                             const mr_request_options *options, const int32_t *prompt,
                             int32_t n_prompt, mr_error *err);
void mr_reply_text_release(mr_reply_text *reply);

/* Adds a token, and leaves any new text in `text`. Returns whether a stop string is complete; stop
 * strings are ignored unless `may_stop`.
 *
 * A `silent` token adds no text, and nor does a special token without keep_special. But a stop
 * string that spells such a token still matches it. */
bool mr_reply_text_push(mr_reply_text *reply, int32_t token, bool silent, bool may_stop);

/* The same for the end of the reply: releases what was held back into `text`. */
bool mr_reply_text_finish(mr_reply_text *reply, bool may_stop);
