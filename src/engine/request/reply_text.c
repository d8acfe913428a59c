#include "engine/request/reply_text.h"

#include "base/error.h"
#include "model/model.h"

mr_status mr_reply_text_init(mr_reply_text *reply, mr_model *model,
                             const mr_request_options *options, const int32_t *prompt,
                             int32_t n_prompt, mr_error *err)
{
    mr_detokenizer *detokenizer = &reply->detokenizer;
    MR_TRY(mr_model_tokenizer(&detokenizer->tokenizer, model, err));
    detokenizer->keep_special = options->keep_special;
    /* If the prompt has any text, the reply continues it, and so keeps its leading space. */
    for (int32_t i = 0; i < n_prompt && !detokenizer->started; i++)
        detokenizer->started = !mr_tokenizer_is_special(detokenizer->tokenizer, prompt[i]);
    bool copied = mr_stops_init(&reply->stops, options->stop, options->n_stop);
    return copied ? MR_OK : mr_fail_memory(err);
}

void mr_reply_text_release(mr_reply_text *reply)
{
    mr_buffer_release(&reply->text);
    mr_buffer_release(&reply->detokenizer.held);
    mr_stops_release(&reply->stops);
    mr_buffer_release(&reply->hidden);
}

/* Records whether the bytes of `text` from `start` on are hidden. */
static void note_bytes(mr_reply_text *reply, size_t start, bool hidden)
{
    for (size_t i = start; i < reply->text.length; i++)
        mr_buffer_append(&reply->hidden, &hidden, 1);
    reply->text.failed |= reply->hidden.failed;
}

/* Removes the hidden bytes from the text that the stop filter has let through. */
static void drop_hidden(mr_reply_text *reply)
{
    mr_buffer *text = &reply->text, *hidden = &reply->hidden;
    size_t n_passed = text->length, n_kept = 0;
    if (n_passed == 0 || text->failed) return;
    for (size_t i = 0; i < n_passed; i++)
        if (!hidden->data[i]) text->data[n_kept++] = text->data[i];
    mr_buffer_truncate(text, n_kept);
    mr_buffer_drop_front(hidden, n_passed);
}

static bool filter(mr_reply_text *reply, bool may_stop, bool last)
{
    bool stopped = mr_stops_filter(&reply->text, &reply->stops, may_stop && !reply->in_value);
    /* No match may begin inside a constrained value, so none of its text is held back. */
    if (last || reply->in_value) mr_stops_flush(&reply->text, &reply->stops);
    drop_hidden(reply);
    if (stopped) mr_buffer_release(&reply->detokenizer.held); /* it comes after the stop string */
    return stopped;
}

bool mr_reply_text_push(mr_reply_text *reply, int32_t token, bool silent, bool may_stop)
{
    mr_detokenizer *detokenizer = &reply->detokenizer;
    if (!silent) mr_detokenizer_push(&reply->text, detokenizer, token);
    if (reply->stops.count == 0) return false;
    note_bytes(reply, 0, false);

    const mr_tokenizer *tokenizer = detokenizer->tokenizer;
    if (silent || (!detokenizer->keep_special && mr_tokenizer_is_special(tokenizer, token))) {
        size_t start = reply->text.length, length;
        const char *spelling = mr_tokenizer_bytes(&length, tokenizer, token);
        if (mr_stops_mention(&reply->stops, (mr_slice){spelling, length}))
            mr_buffer_append(&reply->text, spelling, length);
        note_bytes(reply, start, true);
    }
    return filter(reply, may_stop, false);
}

bool mr_reply_text_finish(mr_reply_text *reply, bool may_stop)
{
    mr_detokenizer_finish(&reply->text, &reply->detokenizer);
    if (reply->stops.count == 0) return false;
    note_bytes(reply, 0, false);
    return filter(reply, may_stop, true);
}
