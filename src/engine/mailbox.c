#include "engine/mailbox.h"

#include <stdalign.h>

#include "base/numbers.h"

/* An event is packed as itself, its alternatives, its text, and zeros up to the next. */
static size_t packed_size(const mr_event *event)
{
    size_t size = sizeof *event + event->n_top * sizeof *event->top + event->length + 1;
    return MR_ROUND_UP(size, alignof(mr_event));
}

void mr_mailbox_init(mr_mailbox *mailbox, void (*on_ready)(void *user), void *user)
{
    *mailbox = (mr_mailbox){.on_ready = on_ready, .user = user};
    pthread_mutex_init(&mailbox->lock, NULL);
    pthread_cond_init(&mailbox->changed, NULL);
}

void mr_mailbox_release(mr_mailbox *mailbox)
{
    mr_buffer_release(&mailbox->posted);
    mr_buffer_release(&mailbox->taken);
    pthread_cond_destroy(&mailbox->changed);
    pthread_mutex_destroy(&mailbox->lock);
}

bool mr_mailbox_post(mr_mailbox *mailbox, const mr_event *event)
{
    static const char ZEROS[alignof(mr_event)];
    pthread_mutex_lock(&mailbox->lock);
    mr_buffer *posted = &mailbox->posted;
    size_t start = posted->length;
    mr_buffer_append(posted, event, sizeof *event);
    mr_buffer_append(posted, event->top, event->n_top * sizeof *event->top);
    mr_buffer_append(posted, event->text, event->length);
    mr_buffer_append(posted, ZEROS, start + packed_size(event) - posted->length);
    bool failed = posted->failed;
    if (failed) posted->length = start;
    pthread_mutex_unlock(&mailbox->lock);
    return !failed;
}

void mr_mailbox_wake(mr_mailbox *mailbox)
{
    pthread_mutex_lock(&mailbox->lock);
    if (mailbox->on_ready) mailbox->on_ready(mailbox->user);
    pthread_mutex_unlock(&mailbox->lock);
    pthread_cond_signal(&mailbox->changed);
}

void mr_mailbox_close(mr_mailbox *mailbox, const mr_event *last, const mr_error *error)
{
    pthread_mutex_lock(&mailbox->lock);
    mailbox->last = *last;
    mailbox->error = *error;
    mailbox->closed = true;
    pthread_mutex_unlock(&mailbox->lock);
    mr_mailbox_wake(mailbox);
}

/* Takes over what was posted. Returns whether nothing will follow it. */
static bool refill(mr_mailbox *mailbox, bool wait)
{
    mr_buffer emptied = mailbox->taken;
    mr_buffer_truncate(&emptied, 0);
    pthread_mutex_lock(&mailbox->lock);
    while (wait && mailbox->posted.length == 0 && !mailbox->closed)
        pthread_cond_wait(&mailbox->changed, &mailbox->lock);
    mailbox->taken = mailbox->posted;
    mailbox->posted = emptied;
    bool closed = mailbox->closed;
    pthread_mutex_unlock(&mailbox->lock);
    mailbox->read = 0;
    return closed;
}

mr_status mr_mailbox_take(mr_event *event, mr_mailbox *mailbox, bool wait, mr_error *err)
{
    *event = (mr_event){.size = sizeof *event, .text = ""};
    bool closed = mailbox->read == mailbox->taken.length && refill(mailbox, wait);
    if (mailbox->read < mailbox->taken.length) {
        const mr_event *packed = (const mr_event *)(mailbox->taken.data + mailbox->read);
        *event = *packed;
        event->top = (const mr_token_value *)(packed + 1);
        event->text = (const char *)(event->top + event->n_top);
        mailbox->read += packed_size(event);
    } else if (closed && mailbox->error.status != MR_OK) {
        if (err) *err = mailbox->error;
        return mailbox->error.status;
    } else if (closed) {
        *event = mailbox->last;
        mailbox->last.text = ""; /* the event repeats, but its text is no longer new */
        mailbox->last.length = 0;
    }
    return MR_OK;
}

bool mr_mailbox_is_closed(mr_mailbox *mailbox)
{
    pthread_mutex_lock(&mailbox->lock);
    bool closed = mailbox->closed;
    pthread_mutex_unlock(&mailbox->lock);
    return closed;
}

void mr_mailbox_silence(mr_mailbox *mailbox)
{
    pthread_mutex_lock(&mailbox->lock);
    mailbox->on_ready = NULL;
    pthread_mutex_unlock(&mailbox->lock);
}
