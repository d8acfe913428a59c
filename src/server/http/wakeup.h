/* Lets any thread schedule a callback on the event loop, as libuv's uv_async_t does. Posting a
 * wakeup that is already pending does nothing. All wakeups share one eventfd, so an engine step
 * that has tokens for many requests costs one system call. */
#pragma once

#include <event2/event.h>
#include <pthread.h>
#include <sys/queue.h>

#include "millrace.h"

typedef struct http_wakeup_queue {
    struct event *event; /* on the eventfd */
    int descriptor;
    pthread_mutex_t lock; /* guards what follows, and each wakeup's `pending` and `link` */
    TAILQ_HEAD(, http_wakeup) pending;
    size_t count;
    bool signalled; /* the eventfd has been written, so further posts need no system call */
} http_wakeup_queue;

/* Set the first three fields, and zero the rest. */
typedef struct http_wakeup {
    http_wakeup_queue *queue;
    void (*run)(void *user);
    void *user;
    bool pending;
    TAILQ_ENTRY(http_wakeup) link;
} http_wakeup;

/* Releasing first runs the callbacks that are still pending. It is needed even if init() failed,
 * and does nothing to a zeroed queue. */
mr_status http_wakeup_queue_init(http_wakeup_queue *queue, struct event_base *loop, mr_error *err);
void http_wakeup_queue_release(http_wakeup_queue *queue);

/* May be called from any thread. `user` is an http_wakeup; it is untyped so that this function can
 * be mr_request_options.on_ready. */
void http_wakeup_post(void *user);

/* Call on the event loop's thread, once no other thread can post the wakeup again. */
void http_wakeup_cancel(http_wakeup *wakeup);
