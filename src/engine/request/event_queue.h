/* A request's event queue, from the engine's thread to the thread that reads the events.
 *
 * It is double-buffered: events are packed into one buffer while the reader empties the other, and
 * then the two are swapped. So the memory that the reader's event points to never moves under it,
 * and a steady stream allocates nothing. */
#pragma once

#include <pthread.h>

#include "base/buffer.h"
#include "millrace.h"

typedef struct mr_event_queue {
    pthread_mutex_t lock; /* guards this paragraph, and is held while on_ready runs */
    pthread_cond_t changed;
    mr_buffer posted; /* events that the reader has not taken yet */
    bool closed;
    mr_event last; /* `last` and `error` belong to the reader once the queue is closed */
    mr_error error;
    void (*on_ready)(void *user);
    void *user;

    /* Used only by the reader. */
    mr_buffer taken;
    size_t read; /* bytes of `taken` that have been returned */
} mr_event_queue;

void mr_event_queue_init(mr_event_queue *queue, void (*on_ready)(void *user), void *user);
void mr_event_queue_release(mr_event_queue *queue);

/* Copies an event into the queue, without waking the reader, so that one wake can serve all the
 * events of a step. Returns false when memory runs out. */
bool mr_event_queue_post(mr_event_queue *queue, const mr_event *event);

/* Calls on_ready, and wakes a reader that is waiting. */
void mr_event_queue_wake(mr_event_queue *queue);

/* Ends the stream with `error` if that holds a failure, or else with `last`, whose text must live
 * as long as the queue. Wakes the reader. It never allocates, so it can report a lack of memory. */
void mr_event_queue_close(mr_event_queue *queue, const mr_event *last, const mr_error *error);

/* Returns the next event, as mr_request_next() describes. */
mr_status mr_event_queue_take(mr_event *event, mr_event_queue *queue, bool wait, mr_error *err);

bool mr_event_queue_is_closed(mr_event_queue *queue);

/* Once this has returned, on_ready is not running and is never called again. */
void mr_event_queue_clear_callback(mr_event_queue *queue);
