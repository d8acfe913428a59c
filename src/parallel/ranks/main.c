/* `millrace rank`. A second thread opens the model and the device, and works. The first never waits
 * for the device, so it can tell that the rank is alive, and notice that its parent is not. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/error.h"
#include "parallel/ranks/channel.h"
#include "parallel/ranks/frame.h"
#include "parallel/ranks/process.h"
#include "parallel/ranks/setup.h"
#include "parallel/worker.h"

typedef struct rank_process {
    mr_rank rank;
    mr_rank_channel channel;
    char *setup_text;
    mr_setup setup;
    atomic_bool connected;
} rank_process;

/* The rank then waits to be killed. If it left, its peers would fail too, and might be blamed. */
static void report(mr_rank_channel *channel, const mr_error *why)
{
    pthread_mutex_lock(&channel->sending);
    mr_frame_send(channel->socket, MR_FRAME_ERROR, why->status, why->message, strlen(why->message),
                  NULL);
    pthread_mutex_unlock(&channel->sending);
}

static mr_status open_and_work(rank_process *self, mr_error *err)
{
    const mr_setup *setup = &self->setup;
    mr_rank *rank = &self->rank;
    *rank = (mr_rank){.index = setup->index,
                      .options = setup->options,
                      .n_sharing = setup->n_sharing,
                      .channel = &self->channel};
    MR_TRY(mr_setup_open_model(&rank->model, &setup->model, err));
    MR_TRY(mr_setup_open_model(&rank->options.draft, &setup->draft, err));
    mr_device_config config = mr_device_config_from(&rank->options);
    MR_TRY(mr_device_open(&rank->device, &config, err));
    MR_TRY(rank->device->backend->connect(rank->device, &setup->links, err));
    self->connected = true;
    return mr_worker_run(rank, err);
}

static void *work(void *context)
{
    rank_process *self = context;
    mr_error why = {0};
    open_and_work(self, &why);
    report(&self->channel, &why);
    return NULL;
}

static mr_status start_work(rank_process *self, size_t setup_size, mr_error *err)
{
    self->setup_text = mr_alloc(setup_size, 1);
    if (!self->setup_text) return mr_fail_memory(err);
    if (pread(MR_SETUP_DESCRIPTOR, self->setup_text, setup_size, 0) != (ssize_t)setup_size)
        return mr_fail_system(err, "read", "the rank's setup");
    close(MR_SETUP_DESCRIPTOR);
    MR_TRY(mr_setup_read(&self->setup, self->setup_text, setup_size, err));
    prctl(PR_SET_NAME, mr_make_name("millrace-r%d", self->setup.index).text);

    pthread_t thread;
    if (mr_thread_start(&thread, work, self) != 0)
        return mr_fail(err, MR_ERR_MEMORY, "cannot start a thread");
    pthread_detach(thread);
    return MR_OK;
}

/* A message on its way shows life as well, and a full socket means that nobody is listening. */
static void send_heartbeat(mr_rank_channel *channel)
{
    if (pthread_mutex_trylock(&channel->sending) != 0) return;
    if (poll(&(struct pollfd){channel->socket, POLLOUT, 0}, 1, 0) > 0)
        mr_frame_send(channel->socket, MR_FRAME_HEARTBEAT, 0, NULL, 0, NULL);
    pthread_mutex_unlock(&channel->sending);
}

/* Waits up to a second. The socket alone does not tell: a fork() of the parent holds it open. */
static bool parent_is_gone(const rank_process *self, pid_t first_parent)
{
    return poll(&(struct pollfd){self->channel.socket, POLLRDHUP, 0}, 1, 1000) > 0 ||
           getppid() != first_parent || (kill(self->setup.parent, 0) != 0 && errno == ESRCH);
}

mr_status mr_rank_run(mr_error *err)
{
    struct stat control, setup;
    if (fstat(MR_CONTROL_DESCRIPTOR, &control) != 0 || !S_ISSOCK(control.st_mode) ||
        fstat(MR_SETUP_DESCRIPTOR, &setup) != 0 || !S_ISREG(setup.st_mode))
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "ranks are started by Millrace itself; give --tensor-parallel-size or "
                       "--pipeline-parallel-size to a command such as serve");

    /* The second thread still uses it when this returns. */
    static rank_process self = {.channel = {MR_CONTROL_DESCRIPTOR, PTHREAD_MUTEX_INITIALIZER}};
    /* This wakes a stopped rank to see that its parent is gone. It cannot be SIGKILL, since it also
     * comes when just the thread that started the rank ends. */
    prctl(PR_SET_PDEATHSIG, SIGCONT);
    const pid_t first_parent = getppid();
    mr_error why;
    send_heartbeat(&self.channel);
    bool failed = start_work(&self, setup.st_size, &why) != MR_OK;
    if (failed) report(&self.channel, &why);

    while (!parent_is_gone(&self, first_parent)) {
        send_heartbeat(&self.channel);
        mr_device *device = self.connected && !failed ? self.rank.device : NULL;
        if (!device || !device->backend->check_connections) continue;
        failed = device->backend->check_connections(device, &why) != MR_OK;
        if (failed) report(&self.channel, &why);
    }
    return MR_OK;
}
