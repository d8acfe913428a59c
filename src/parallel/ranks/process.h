/* A rank's process, from the outside. All of this works in a program that ignores SIGCHLD, or that
 * reaps children itself; only the exit status is then unknown. */
#pragma once

#include <sys/types.h>

#include "checkpoint/tensor.h"

/* The descriptors that a rank is started with. Its links follow. */
enum { MR_CONTROL_DESCRIPTOR = 3, MR_SETUP_DESCRIPTOR, MR_FIRST_LINK_DESCRIPTOR };

typedef struct mr_process {
    pid_t id;    /* 0 before it starts, and once it has ended */
    mr_name end; /* then "was killed by SIGKILL", "exited with status 2", ... */
} mr_process;

/* Runs `program rank` in a process group of its own, with `descriptors` numbered from
 * MR_CONTROL_DESCRIPTOR on, and no others but the standard three. Its environment is ours without
 * the cluster's secret, and with `variables`, which are NAME=VALUE and end with NULL. */
mr_status mr_process_start(mr_process *process, const char *program, const int *descriptors,
                           int n_descriptors, const char *const *variables, mr_error *err);

/* Reaps it if it has ended. Does not wait. */
bool mr_process_has_ended(mr_process *process);

/* Kills them all, and then reaps them. */
void mr_processes_kill(mr_process *processes, int32_t count);
