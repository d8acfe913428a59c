#include "parallel/watcher.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "base/error.h"

enum { READ_BYTES = 1 << 16 };

static bool has_verdict(const mr_group *group)
{
    return group->verdict.status != MR_OK;
}

static const char *name_of(const mr_group *group, int32_t rank)
{
    return group->machine.names[rank].text;
}

void mr_watcher_report(mr_group *group, int32_t rank, const mr_error *why, bool is_sure)
{
    mr_error *slot = is_sure ? &group->verdict : &group->suspected;
    if (slot->status != MR_OK) return;
    mr_error_set(slot, why->status ? why->status : MR_ERR_IO, "%s", why->message);
    if (rank >= 0) mr_error_prefix(slot, "%s", name_of(group, rank));
    if (!is_sure) group->suspected_at = group->ticks;
}

static void read_rank(mr_group *group, int32_t index, int socket)
{
    mr_watched_rank *rank = &group->ranks[index];
    char bytes[READ_BYTES];
    ssize_t size = recv(socket, bytes, sizeof bytes, MSG_DONTWAIT);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
    /* The cause is known once its process is reaped, which takes seconds if it held a GPU. */
    rank->has_closed = size <= 0;
    if (rank->has_closed) return;
    mr_error why;
    rank->heard_at = group->ticks;
    rank->has_spoken = true;
    if (mr_inbox_add(&rank->inbox, bytes, size, &why) != MR_OK)
        mr_watcher_report(group, index, &why, true);

    /* These two are the statuses that a lost connection gives. */
    mr_status reported = rank->inbox.reported.status;
    if (reported != MR_OK)
        mr_watcher_report(group, index, &rank->inbox.reported,
                          reported != MR_ERR_IO && reported != MR_ERR_DEVICE);
}

static void check_processes(mr_group *group)
{
    int32_t index;
    mr_error *verdict = &group->verdict;
    if (has_verdict(group) || mr_machine_check_ranks(&index, &group->machine, verdict) == MR_OK)
        return;
    if (!group->ranks[index].has_spoken && strstr(verdict->message, "exited"))
        mr_error_set(
            verdict, verdict->status,
            "%s before it answered; rank_program must be the program millrace of this build",
            verdict->message);
}

/* A suspicion stands once every rank has shown that it outlived the failure. One that does not
 * show it is found dead or silent. */
static void check_suspicion(mr_group *group)
{
    if (has_verdict(group) || group->suspected.status == MR_OK) return;
    bool all_alive = true;
    for (int32_t i = 0; i < group->n_ranks; i++)
        all_alive &= !group->ranks[i].has_closed && group->ranks[i].heard_at > group->suspected_at;
    if (all_alive) group->verdict = group->suspected;
}

static void check_silence(mr_group *group)
{
    for (int32_t i = 0; i < group->n_ranks && !has_verdict(group); i++)
        if (group->ticks - group->ranks[i].heard_at > MR_SILENCE_SECONDS * MR_TICKS_PER_SECOND)
            mr_error_set(&group->verdict, MR_ERR_DEVICE, "%s has not answered for %d s",
                         name_of(group, i), MR_SILENCE_SECONDS);

    if (group->awaited.rank < 0 || group->suspected.status != MR_OK ||
        (double)(group->ticks - group->awaited.since) <=
            group->awaited.seconds * MR_TICKS_PER_SECOND)
        return;
    /* It may be waiting for a rank that has stopped, so this is only a suspicion. */
    mr_error why;
    mr_error_set(&why, MR_ERR_DEVICE, "no reply has come in %g s", group->awaited.seconds);
    mr_watcher_report(group, group->awaited.rank, &why, false);
}

/* Returns, with the lock held, when there is a verdict or the group is being freed. */
static void watch(mr_group *group)
{
    struct pollfd polled[MR_MAX_RANKS + 1];
    const int32_t n_ranks = group->n_ranks;
    for (int32_t i = 0; i < n_ranks; i++)
        polled[i] = (struct pollfd){mr_control_ends(&group->machine.streams, i)[1], POLLIN, 0};
    polled[n_ranks] = (struct pollfd){group->wake, POLLIN, 0};

    for (double next_tick = 0;;) {
        int n_ready = poll(polled, n_ranks + 1, mr_milliseconds_until(next_tick));
        pthread_mutex_lock(&group->lock);
        bool awaited_spoke = false;
        for (int32_t i = 0; n_ready > 0 && i < n_ranks && !has_verdict(group); i++) {
            if (!polled[i].revents) continue;
            read_rank(group, i, polled[i].fd);
            if (group->ranks[i].has_closed) polled[i].fd = -1;
            awaited_spoke |= i == group->awaited.rank && group->ranks[i].inbox.n_whole;
        }
        if (n_ready > 0 && polled[n_ranks].revents) eventfd_read(group->wake, &(eventfd_t){0});
        if (mr_now() >= next_tick) {
            next_tick = mr_now() + 1.0 / MR_TICKS_PER_SECOND;
            group->ticks++;
            check_processes(group);
            if (!has_verdict(group))
                mr_check_machines(group->tunnels, MR_MAX_RANKS, &group->verdict);
            check_silence(group);
            check_suspicion(group);
        }
        if (has_verdict(group) || group->freeing) return;
        pthread_mutex_unlock(&group->lock);
        if (awaited_spoke) pthread_cond_signal(&group->changed);
    }
}

void *mr_watch(void *context)
{
    mr_group *group = context;
    watch(group);
    const mr_error verdict = group->verdict;
    pthread_mutex_unlock(&group->lock);

    mr_tunnels_end(group->tunnels, MR_MAX_RANKS, &verdict);
    mr_machine_kill_ranks(&group->machine);
    /* This wakes a send that is blocked, which closing would not. */
    for (int32_t i = 0; i < group->n_ranks; i++)
        shutdown(mr_control_ends(&group->machine.streams, i)[1], SHUT_RDWR);

    pthread_mutex_lock(&group->lock);
    group->fault = verdict;
    bool tells = !group->freeing && group->listener;
    pthread_cond_broadcast(&group->changed);
    pthread_mutex_unlock(&group->lock);
    if (tells) group->listener(group->user, &verdict);
    return NULL;
}
