/* The inside of an mr_group, and its thread: that reads all ranks, decides whether the group has
 * failed and who is to blame, and ends it. */
#pragma once

#include <pthread.h>

#include "parallel/cluster/rendezvous.h"
#include "parallel/group.h"
#include "parallel/ranks/frame.h"
#include "parallel/ranks/machine.h"

/* The watcher measures time by counting its own ticks. So no time passes for it while the process
 * is stopped (Ctrl-Z) or the machine is suspended. */
enum { MR_TICKS_PER_SECOND = 4 };

typedef struct mr_watched_rank {
    mr_inbox inbox;
    int64_t heard_at; /* the tick of its last bytes */
    bool has_spoken, has_closed;
} mr_watched_rank;

struct mr_group {
    mr_machine machine;
    mr_tunnel *tunnels[MR_MAX_RANKS]; /* to the other machines, by node_rank */
    int32_t n_ranks;
    mr_group_listener *listener;
    void *user;
    int wake; /* an eventfd, which makes the watcher look at what follows */
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock;   /* for the rest */
    pthread_cond_t changed; /* a message has come from the awaited rank, or `fault` is set */
    mr_watched_rank ranks[MR_MAX_RANKS];
    int64_t ticks;
    struct {
        int32_t rank; /* -1 unless mr_group_receive() is waiting */
        int64_t since;
        double seconds;
    } awaited;
    /* The first failure that may be only the effect of another, such as a lost connection. It
     * becomes the fault unless a rank turns out to have died. */
    mr_error suspected;
    int64_t suspected_at;
    mr_error verdict; /* a failure that is sure, and that the watcher is to act on */
    mr_error fault;   /* the verdict, once the ranks have ended */
    bool freeing;
};

/* The thread's function, which takes the group. */
void *mr_watch(void *context);

/* Notes a rank's failure as `suspected`, or as the verdict if it cannot be another's effect. The
 * lock is held. */
void mr_watcher_report(mr_group *group, int32_t rank, const mr_error *why, bool is_sure);
