/* Carries a request's events from the engine's thread to the thread that reads them.
 *
 * Events are packed into one buffer while the reader empties another, and the two then change
 * places. So what the reader was given stays put, and a steady stream allocates nothing. */
#pragma once

#include <pthread.h>

#include "base/buffer.h"
#include "millrace.h"

typedef struct mr_event_queue {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    mr_buffer posted;
    bool closed;
    mr_event last; /* these two are the reader's once it is closed */
    mr_error error;
    void (*on_ready)(void *user);
    void *user;

    /* The reader's alone. */
    mr_buffer taken;
    size_t read;
} mr_event_queue;

void mr_event_queue_init(mr_event_queue *queue, void (*on_ready)(void *user), void *user);
void mr_event_queue_release(mr_event_queue *queue);

/* Copies an event, without waking the reader. Returns false when memory runs out. */
bool mr_event_queue_post(mr_event_queue *queue, const mr_event *event);
void mr_event_queue_wake(mr_event_queue *queue);

/* Ends the stream with `error` if that holds a failure, or else with `last`, whose text must live
 * as long as the mailbox. It needs no memory, and wakes the reader. */
void mr_event_queue_close(mr_event_queue *queue, const mr_event *last, const mr_error *error);

/* As mr_request_next(). */
mr_status mr_event_queue_take(mr_event *event, mr_event_queue *queue, bool wait, mr_error *err);

bool mr_event_queue_is_closed(mr_event_queue *queue);

/* Once this has returned, on_ready is not running and is never called again. */
void mr_event_queue_clear_callback(mr_event_queue *queue);
