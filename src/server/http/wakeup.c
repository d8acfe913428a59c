#include "server/http/wakeup.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"

static void unqueue(http_wakeup *wakeup)
{
    if (!wakeup->pending) return;
    TAILQ_REMOVE(&wakeup->queue->pending, wakeup, link);
    wakeup->queue->count--;
    wakeup->pending = false;
}

static void run_pending(evutil_socket_t descriptor, short what, void *user)
{
    (void)what;
    http_wakeup_queue *queue = user;
    eventfd_t ignored;
    eventfd_read(descriptor, &ignored);
    pthread_mutex_lock(&queue->lock);
    queue->signalled = false;
    /* Wakeups posted from now on wait for the loop's next iteration, so sockets are not starved. */
    for (size_t due = queue->count; due && queue->count; due--) {
        http_wakeup *wakeup = TAILQ_FIRST(&queue->pending);
        unqueue(wakeup);
        pthread_mutex_unlock(&queue->lock);
        wakeup->run(wakeup->user);
        pthread_mutex_lock(&queue->lock);
    }
    pthread_mutex_unlock(&queue->lock);
}

mr_status http_wakeup_queue_init(http_wakeup_queue *queue, struct event_base *loop, mr_error *err)
{
    *queue = (http_wakeup_queue){.descriptor = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
    pthread_mutex_init(&queue->lock, NULL);
    TAILQ_INIT(&queue->pending);
    if (queue->descriptor >= 0)
        queue->event = event_new(loop, queue->descriptor, EV_READ | EV_PERSIST, run_pending, queue);
    if (queue->event && event_add(queue->event, NULL) == 0) return MR_OK;
    if (!queue->event && queue->descriptor >= 0) close(queue->descriptor);
    return mr_fail(err, MR_ERR_MEMORY, "out of memory or descriptors for an event loop");
}

void http_wakeup_queue_release(http_wakeup_queue *queue)
{
    if (!queue->event) return;
    run_pending(queue->descriptor, EV_READ, queue);
    event_free(queue->event);
    close(queue->descriptor);
    pthread_mutex_destroy(&queue->lock);
}

void http_wakeup_post(void *user)
{
    http_wakeup *wakeup = user;
    http_wakeup_queue *queue = wakeup->queue;
    pthread_mutex_lock(&queue->lock);
    bool must_signal = !wakeup->pending && !queue->signalled;
    if (!wakeup->pending) {
        TAILQ_INSERT_TAIL(&queue->pending, wakeup, link);
        queue->count++;
        wakeup->pending = queue->signalled = true;
    }
    pthread_mutex_unlock(&queue->lock);
    if (must_signal) eventfd_write(queue->descriptor, 1);
}

void http_wakeup_cancel(http_wakeup *wakeup)
{
    pthread_mutex_lock(&wakeup->queue->lock);
    unqueue(wakeup);
    pthread_mutex_unlock(&wakeup->queue->lock);
}
