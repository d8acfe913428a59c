#include "engine/event_queue.h"

#include <stdalign.h>

#include "base/numbers.h"

/* An event is packed as itself, its alternatives, its text, and zeros up to the next. */
static size_t packed_size(const mr_event *event)
{
    size_t size = sizeof *event + event->n_top * sizeof *event->top + event->length + 1;
    return MR_ROUND_UP(size, alignof(mr_event));
}

void mr_event_queue_init(mr_event_queue *event_queue, void (*on_ready)(void *user), void *user)
{
    *event_queue = (mr_event_queue){.on_ready = on_ready, .user = user};
    pthread_mutex_init(&event_queue->lock, NULL);
    pthread_cond_init(&event_queue->changed, NULL);
}

void mr_event_queue_release(mr_event_queue *event_queue)
{
    mr_buffer_release(&event_queue->posted);
    mr_buffer_release(&event_queue->taken);
    pthread_cond_destroy(&event_queue->changed);
    pthread_mutex_destroy(&event_queue->lock);
}

bool mr_event_queue_post(mr_event_queue *event_queue, const mr_event *event)
{
    static const char ZEROS[alignof(mr_event)];
    pthread_mutex_lock(&event_queue->lock);
    mr_buffer *posted = &event_queue->posted;
    size_t start = posted->length;
    mr_buffer_append(posted, event, sizeof *event);
    mr_buffer_append(posted, event->top, event->n_top * sizeof *event->top);
    mr_buffer_append(posted, event->text, event->length);
    mr_buffer_append(posted, ZEROS, start + packed_size(event) - posted->length);
    bool failed = posted->failed;
    if (failed) posted->length = start;
    pthread_mutex_unlock(&event_queue->lock);
    return !failed;
}

void mr_event_queue_wake(mr_event_queue *event_queue)
{
    pthread_mutex_lock(&event_queue->lock);
    if (event_queue->on_ready) event_queue->on_ready(event_queue->user);
    pthread_mutex_unlock(&event_queue->lock);
    pthread_cond_signal(&event_queue->changed);
}

void mr_event_queue_close(mr_event_queue *event_queue, const mr_event *last, const mr_error *error)
{
    pthread_mutex_lock(&event_queue->lock);
    event_queue->last = *last;
    event_queue->error = *error;
    event_queue->closed = true;
    pthread_mutex_unlock(&event_queue->lock);
    mr_event_queue_wake(event_queue);
}

/* Takes over what was posted. Returns whether nothing will follow it. */
static bool refill(mr_event_queue *event_queue, bool wait)
{
    mr_buffer emptied = event_queue->taken;
    mr_buffer_truncate(&emptied, 0);
    pthread_mutex_lock(&event_queue->lock);
    while (wait && event_queue->posted.length == 0 && !event_queue->closed)
        pthread_cond_wait(&event_queue->changed, &event_queue->lock);
    event_queue->taken = event_queue->posted;
    event_queue->posted = emptied;
    bool closed = event_queue->closed;
    pthread_mutex_unlock(&event_queue->lock);
    event_queue->read = 0;
    return closed;
}

mr_status mr_event_queue_take(mr_event *event, mr_event_queue *event_queue, bool wait,
                              mr_error *err)
{
    *event = (mr_event){.size = sizeof *event, .text = ""};
    bool closed = event_queue->read == event_queue->taken.length && refill(event_queue, wait);
    if (event_queue->read < event_queue->taken.length) {
        const mr_event *packed = (const mr_event *)(event_queue->taken.data + event_queue->read);
        *event = *packed;
        event->top = (const mr_token_value *)(packed + 1);
        event->text = (const char *)(event->top + event->n_top);
        event_queue->read += packed_size(event);
    } else if (closed && event_queue->error.status != MR_OK) {
        if (err) *err = event_queue->error;
        return event_queue->error.status;
    } else if (closed) {
        *event = event_queue->last;
        event_queue->last.text = ""; /* the event repeats, but its text is no longer new */
        event_queue->last.length = 0;
    }
    return MR_OK;
}

bool mr_event_queue_is_closed(mr_event_queue *event_queue)
{
    pthread_mutex_lock(&event_queue->lock);
    bool closed = event_queue->closed;
    pthread_mutex_unlock(&event_queue->lock);
    return closed;
}

void mr_event_queue_silence(mr_event_queue *event_queue)
{
    pthread_mutex_lock(&event_queue->lock);
    event_queue->on_ready = NULL;
    pthread_mutex_unlock(&event_queue->lock);
}
