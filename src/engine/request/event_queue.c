#include "engine/request/event_queue.h"

#include <stdalign.h>

#include "base/error.h"
#include "base/numbers.h"

/* An event is packed as its struct, its top logprobs, its text, a NUL and alignment padding. */
static size_t packed_size(const mr_event *event)
{
    size_t size = sizeof *event + event->n_top * sizeof *event->top + event->length + 1;
    return MR_ROUND_UP(size, alignof(mr_event));
}

void mr_event_queue_init(mr_event_queue *queue, void (*on_ready)(void *user), void *user)
{
    *queue = (mr_event_queue){.on_ready = on_ready, .user = user};
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->changed, NULL);
}

void mr_event_queue_release(mr_event_queue *queue)
{
    mr_buffer_release(&queue->posted);
    mr_buffer_release(&queue->taken);
    pthread_cond_destroy(&queue->changed);
    pthread_mutex_destroy(&queue->lock);
}

bool mr_event_queue_post(mr_event_queue *queue, const mr_event *event)
{
    static const char ZEROS[alignof(mr_event)];
    pthread_mutex_lock(&queue->lock);
    mr_buffer *posted = &queue->posted;
    size_t start = posted->length;
    mr_buffer_append(posted, event, sizeof *event);
    mr_buffer_append(posted, event->top, event->n_top * sizeof *event->top);
    mr_buffer_append(posted, event->text, event->length);
    mr_buffer_append(posted, ZEROS, start + packed_size(event) - posted->length);
    bool failed = posted->failed;
    if (failed) posted->length = start;
    pthread_mutex_unlock(&queue->lock);
    return !failed;
}

void mr_event_queue_wake(mr_event_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    if (queue->on_ready) queue->on_ready(queue->user);
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_signal(&queue->changed);
}

void mr_event_queue_close(mr_event_queue *queue, const mr_event *last, const mr_error *error)
{
    pthread_mutex_lock(&queue->lock);
    queue->last = *last;
    queue->error = *error;
    queue->closed = true;
    pthread_mutex_unlock(&queue->lock);
    mr_event_queue_wake(queue);
}

/* Swaps the buffers, once the reader has emptied its own. Returns whether the queue is closed. */
static bool refill(mr_event_queue *queue, bool wait)
{
    mr_buffer emptied = queue->taken;
    mr_buffer_truncate(&emptied, 0);
    pthread_mutex_lock(&queue->lock);
    while (wait && queue->posted.length == 0 && !queue->closed)
        pthread_cond_wait(&queue->changed, &queue->lock);
    queue->taken = queue->posted;
    queue->posted = emptied;
    bool closed = queue->closed;
    pthread_mutex_unlock(&queue->lock);
    queue->read = 0;
    return closed;
}

mr_status mr_event_queue_take(mr_event *event, mr_event_queue *queue, bool wait, mr_error *err)
{
    *event = (mr_event){.size = sizeof *event, .text = ""};
    bool closed = queue->read == queue->taken.length && refill(queue, wait);
    if (queue->read < queue->taken.length) {
        const mr_event *packed = (const mr_event *)(queue->taken.data + queue->read);
        *event = *packed;
        event->top = (const mr_token_value *)(packed + 1);
        event->text = (const char *)(event->top + event->n_top);
        queue->read += packed_size(event);
    } else if (closed && queue->error.status != MR_OK) {
        return mr_fail_again(err, &queue->error);
    } else if (closed) {
        *event = queue->last;
        queue->last.text = ""; /* the last event repeats, but its text is given only once */
        queue->last.length = 0;
    }
    return MR_OK;
}

bool mr_event_queue_is_closed(mr_event_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    bool closed = queue->closed;
    pthread_mutex_unlock(&queue->lock);
    return closed;
}

void mr_event_queue_clear_callback(mr_event_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->on_ready = NULL;
    pthread_mutex_unlock(&queue->lock);
}
