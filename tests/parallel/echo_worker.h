/* For a test program that is its own rank_program. This worker takes the library's place, and obeys
 * the kinds below. It is no fixture, since every test program would then get it. */
#pragma once

#include <dirent.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "check.h"
#include "parallel/worker.h"

enum { ECHO, ECHO_TOO, DESCRIBE, FAIL, LOSE_LINK, DIE, EXIT, BROADCAST };

static int count_descriptors(void)
{
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    if (folder) closedir(folder);
    return count - 1;
}

static void describe(mr_buffer *text, const mr_rank *rank)
{
    const char *secret = getenv("MILLRACE_CLUSTER_SECRET"), *name = getenv("NCCL_SOCKET_IFNAME");
    struct sigaction action;
    sigaction(SIGUSR1, NULL, &action);
    mr_buffer_printf(text,
                     "rank %d on %s with %d, share %g, %d descriptors, secret %s, interface %s, "
                     "own group %d, default signals %d",
                     rank->index, rank->options.device, rank->n_sharing, rank->options.memory_share,
                     count_descriptors(), secret ? secret : "none", name ? name : "none",
                     getpgrp() == getpid(), action.sa_handler == SIG_DFL);
}

mr_status mr_worker_run(mr_rank *rank, mr_error *err)
{
    static mr_buffer message;
    for (int kind;;) {
        MR_TRY(mr_rank_receive(&message, &kind, rank, err));
        if (kind == FAIL) return mr_fail(err, MR_ERR_MEMORY, "no room");
        if (kind == LOSE_LINK) return mr_fail(err, MR_ERR_DEVICE, "lost a peer");
        if (kind == DIE) raise(SIGKILL);
        if (kind == EXIT) _exit(3);
        if (kind == DESCRIBE) describe(&message, rank);
        if (kind == BROADCAST)
            MR_TRY(
                rank->device->backend->broadcast(rank->device, message.data, message.length, err));
        MR_TRY(mr_rank_send(rank, kind, message.data, message.length, err));
    }
}

static mr_model *model;

static int make_model(void **state)
{
    (void)state;
    json_t *config = json_pack("{sssisisisisisi}", "model_type", "llama", "num_hidden_layers", 2,
                               "hidden_size", 64, "intermediate_size", 64, "num_attention_heads", 4,
                               "vocab_size", 64, "max_position_embeddings", 64);
    mr_status status = mr_model_from_config(&model, config, NULL);
    json_decref(config);
    return status;
}

static int free_model(void **state)
{
    (void)state;
    mr_model_free(model);
    return 0;
}
