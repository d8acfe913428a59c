/* Computes the token masks of constrained requests on threads of its own, so that a costly schema
 * delays only its own request. A request is paused from when it is posted until it is taken back,
 * and in between a worker has its matcher. All but the workers' computing happens under the
 * engine's lock. */
#pragma once

#include <pthread.h>

#include "millrace.h"

enum { MR_MAX_MASK_THREADS = 8 };

/* A request's next mask. */
typedef struct mr_mask_task {
    int32_t token;        /* to accept first, or -1 */
    const uint32_t *mask; /* these three are the outcome */
    mr_error error;
    double seconds;
    uint64_t awaited_in; /* a round */
    bool abandoned;      /* its request has ended */
    mr_request *next;
} mr_mask_task;

typedef struct mr_masks {
    mr_request *posted, *last_posted, *done;
    int32_t n_in_flight; /* posted, and not taken back */
    int32_t n_awaited;   /* in this round, and not done */
    uint64_t round;
    pthread_cond_t changed;
    bool closing;
    int n_workers;
    struct mr_mask_worker {
        mr_engine *engine;
        pthread_t thread;
        uint64_t group; /* of the request that it has, or 0 */
    } workers[MR_MAX_MASK_THREADS];
} mr_masks;

/* Starts the threads, unless they run already. */
mr_status mr_masks_start(mr_engine *engine, mr_error *err);

/* Ends the threads. It is called without the lock, once no request is out. */
void mr_masks_stop(mr_engine *engine);

/* Asks for the mask that follows request->mask_task.token. The engine's `called` is signalled when
 * it is done, or for those that are `awaited`, when the last of them is. */
void mr_masks_post(mr_engine *engine, mr_request *request, bool awaited);
void mr_masks_end_round(mr_engine *engine); /* after which none of those is awaited */

/* Resumes the requests whose masks are done, and ends those whose masks have failed. */
void mr_masks_take(mr_engine *engine);
