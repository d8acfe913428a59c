#include "parallel/ranks/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "base/error.h"
#include "base/threads.h"

/* A killed process may be stuck in a driver, and must not take the engine with it. */
enum { REAP_SECONDS = 15 };

static bool same_name(const char *variable, const char *other)
{
    return strncmp(variable, other, strcspn(other, "=") + 1) == 0;
}

static const char **make_environment(const char *const *variables)
{
    size_t n_ours = 0, n_given = 0;
    while (environ && environ[n_ours]) n_ours++;
    while (variables[n_given]) n_given++;
    const char **all = mr_alloc(n_ours + n_given + 1, sizeof *all);
    if (!all) return NULL;
    memcpy(all, variables, n_given * sizeof *all);
    for (size_t i = 0, count = n_given; i < n_ours; i++) {
        bool hidden = same_name(environ[i], "MILLRACE_CLUSTER_SECRET=");
        for (size_t j = 0; j < n_given; j++) hidden |= same_name(environ[i], variables[j]);
        if (!hidden) all[count++] = environ[i];
    }
    return all;
}

/* These give an errno value, as posix_spawn() does. */

/* Standard output is the host program's results, so what a library prints goes to standard error.
 * In a program that has closed that, descriptor 2 may be any file of ours. */
static int plan_standard_streams(posix_spawn_file_actions_t *actions)
{
    int failure = posix_spawn_file_actions_addopen(actions, 0, "/dev/null", O_RDONLY, 0);
    if (!failure && fcntl(2, F_GETFD) != 0)
        failure = posix_spawn_file_actions_addopen(actions, 2, "/dev/null", O_WRONLY, 0);
    return failure ? failure : posix_spawn_file_actions_adddup2(actions, 2, 1);
}

/* Each descriptor goes by way of a number above them all, so that none overwrites another. */
static int plan_descriptors(posix_spawn_file_actions_t *actions, const int *descriptors, int count)
{
    int end = MR_CONTROL_DESCRIPTOR + count, spare = end, failure = 0;
    for (int i = 0; i < count; i++) spare = MR_MAX(spare, descriptors[i] + 1);
    for (int i = 0; !failure && i < count; i++)
        failure = posix_spawn_file_actions_adddup2(actions, descriptors[i], spare + i);
    for (int i = 0; !failure && i < count; i++)
        failure = posix_spawn_file_actions_adddup2(actions, spare + i, MR_CONTROL_DESCRIPTOR + i);
    if (!failure) failure = posix_spawn_file_actions_addclosefrom_np(actions, end);
    return failure ? failure : plan_standard_streams(actions);
}

static int spawn(pid_t *id, const char *program, const posix_spawn_file_actions_t *actions,
                 const char **environment)
{
    posix_spawnattr_t attributes;
    int failure = posix_spawnattr_init(&attributes);
    if (failure) return failure;
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF |
                                              POSIX_SPAWN_SETPGROUP);
    char *arguments[] = {"millrace", "rank", NULL};
    failure = posix_spawnp(id, program, actions, &attributes, arguments, (char **)environment);
    posix_spawnattr_destroy(&attributes);
    return failure;
}

mr_status mr_process_start(mr_process *process, const char *program, const int *descriptors,
                           int n_descriptors, const char *const *variables, mr_error *err)
{
    *process = (mr_process){0};
    posix_spawn_file_actions_t actions;
    if (posix_spawn_file_actions_init(&actions) != 0) return mr_fail_memory(err);
    pid_t id = 0;
    const char **environment = make_environment(variables);
    int failure = environment ? plan_descriptors(&actions, descriptors, n_descriptors) : ENOMEM;
    if (!failure) failure = spawn(&id, program, &actions, environment);
    posix_spawn_file_actions_destroy(&actions);
    mr_free(environment);
    if (failure == ENOMEM) return mr_fail_memory(err);
    if (failure)
        return mr_fail(err, MR_ERR_IO, "cannot start %s for a rank: %s%s", program,
                       strerror(failure),
                       failure == ENOENT ? "; put millrace on PATH, or set rank_program" : "");
    process->id = id;
    return MR_OK;
}

bool mr_process_has_ended(mr_process *process)
{
    if (!process->id) return true;
    int status;
    pid_t ended = waitpid(process->id, &status, WNOHANG);
    if (ended == 0) return false;
    process->id = 0;
    if (ended < 0)
        process->end = mr_make_name("has ended");
    else if (WIFEXITED(status))
        process->end = mr_make_name("exited with status %d", WEXITSTATUS(status));
    else if (sigabbrev_np(WTERMSIG(status)))
        process->end = mr_make_name("was killed by SIG%s", sigabbrev_np(WTERMSIG(status)));
    else
        process->end = mr_make_name("was killed by signal %d", WTERMSIG(status));
    return true;
}

void mr_processes_kill(mr_process *processes, int32_t count)
{
    /* The id of a process that someone else has reaped may be another's by now. */
    for (int32_t i = 0; i < count; i++)
        if (!mr_process_has_ended(&processes[i])) kill(-processes[i].id, SIGKILL);
    double deadline = mr_now() + REAP_SECONDS;
    for (int32_t i = 0; i < count; i++)
        while (!mr_process_has_ended(&processes[i]) && mr_now() < deadline)
            nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    for (int32_t i = 0; i < count; i++) processes[i].id = 0;
}
