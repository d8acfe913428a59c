#include "parallel/group.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "model/options.h"
#include "parallel/watcher.h"

static mr_status await_machines(mr_group *group, const mr_model *model,
                                const mr_engine_options *options, mr_error *err)
{
    mr_rendezvous rendezvous;
    mr_status status = mr_rendezvous_open(&rendezvous, &group->machine, model, options, err);
    if (status == MR_OK) status = mr_rendezvous_host(group->tunnels, &rendezvous, err);
    mr_rendezvous_close(&rendezvous);
    return status;
}

static mr_status start(mr_group *group, mr_error *no_gpu, const mr_model *model,
                       const mr_engine_options *options, mr_error *err)
{
    group->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (group->wake < 0) return mr_fail_system(err, "make", "an eventfd");
    if (options->node_rank != 0)
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "node_rank is %d, but only machine 0 has an engine; call mr_node_run()",
                       options->node_rank);
    MR_TRY(mr_machine_open(&group->machine, no_gpu, options, err));
    if (options->n_nodes > 1) MR_TRY(await_machines(group, model, options, err));
    MR_TRY(mr_machine_start_ranks(&group->machine, model, options, err));
    group->has_thread = mr_thread_start(&group->thread, mr_watch, group) == 0;
    return group->has_thread ? MR_OK : mr_fail(err, MR_ERR_MEMORY, "cannot start a thread");
}

mr_status mr_group_start(mr_group **out, mr_error *no_gpu, const mr_model *model,
                         const mr_engine_options *options, mr_group_listener *listener, void *user,
                         mr_error *err)
{
    *out = NULL;
    mr_group *group = mr_alloc(1, sizeof *group);
    if (!group) return mr_fail_memory(err);
    group->n_ranks = mr_count_ranks(options);
    group->listener = listener;
    group->user = user;
    group->awaited.rank = -1;
    pthread_mutex_init(&group->lock, NULL);
    pthread_cond_init(&group->changed, NULL);

    mr_error why = {0};
    mr_status status = start(group, no_gpu, model, options, &why);
    if (status == MR_OK) {
        *out = group;
        return MR_OK;
    }
    mr_error_set(err, status, "%s", why.message);
    mr_error_prefix(&why, "machine 0");
    mr_tunnels_end(group->tunnels, MR_MAX_RANKS, &why);
    mr_group_free(group);
    return status;
}

void mr_group_free(mr_group *group)
{
    if (!group) return;
    if (group->has_thread) {
        pthread_mutex_lock(&group->lock);
        group->freeing = true;
        pthread_mutex_unlock(&group->lock);
        eventfd_write(group->wake, 1);
        pthread_join(group->thread, NULL);
    }
    mr_machine_close(&group->machine);
    if (group->wake >= 0) close(group->wake);
    for (int32_t i = 0; i < group->n_ranks; i++) mr_inbox_release(&group->ranks[i].inbox);
    pthread_cond_destroy(&group->changed);
    pthread_mutex_destroy(&group->lock);
    mr_free(group);
}

/* Has the watcher end the group, and gives the fault that it settles on. */
static mr_status fail(mr_group *group, int32_t rank, const mr_error *why, bool is_sure,
                      mr_error *err)
{
    pthread_mutex_lock(&group->lock);
    mr_watcher_report(group, rank, why, is_sure);
    eventfd_write(group->wake, 1);
    while (group->fault.status == MR_OK) pthread_cond_wait(&group->changed, &group->lock);
    pthread_mutex_unlock(&group->lock);
    return mr_fail_again(err, &group->fault);
}

mr_status mr_group_fail(mr_group *group, int32_t rank, const mr_error *why, mr_error *err)
{
    return fail(group, rank, why, true, err);
}

mr_status mr_group_send(mr_group *group, int32_t rank, int kind, const void *bytes, size_t size,
                        mr_error *err)
{
    mr_error why; /* once the group has failed, its sockets are shut down */
    int socket = mr_control_ends(&group->machine.streams, rank)[1];
    mr_status status = mr_frame_send(socket, MR_FRAME_MESSAGE, kind, bytes, size, &why);
    return status == MR_OK ? MR_OK : fail(group, rank, &why, status != MR_ERR_IO, err);
}

mr_status mr_group_receive(mr_buffer *message, mr_group *group, int32_t rank, int kind,
                           double seconds, mr_error *err)
{
    pthread_mutex_lock(&group->lock);
    group->awaited.rank = rank;
    group->awaited.since = group->ticks;
    group->awaited.seconds = seconds;
    while (group->fault.status == MR_OK && !mr_inbox_take(message, &group->ranks[rank].inbox, kind))
        pthread_cond_wait(&group->changed, &group->lock);
    group->awaited.rank = -1;
    bool failed = group->fault.status != MR_OK;
    pthread_mutex_unlock(&group->lock);

    if (failed) return mr_fail_again(err, &group->fault);
    if (!message->failed) return MR_OK;
    return fail(group, rank, &(mr_error){MR_ERR_MEMORY, "out of host memory"}, true, err);
}

const char *mr_group_rank_name(const mr_group *group, int32_t rank)
{
    return group->machine.names[rank].text;
}
