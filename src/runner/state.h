/* The inside of a runner, for the files of this folder. */
#pragma once

#include "base/error.h"
#include "runner/packer.h"
#include "runner/runner.h"

typedef struct mr_keyed_graph {
    mr_graph_key key;
    mr_graph *graph;
} mr_keyed_graph;

struct mr_runner {
    mr_device *device;
    const mr_backend *backend;
    const mr_program *program;
    mr_limits limits;

    /* On the device. */
    void *values[MR_MAX_VALUES];
    void *step, *slots;     /* the copy of packer.step; mr_batch.slots */
    mr_prepared **prepared; /* [n_ops] */
    mr_sampler *sampler;
    mr_keyed_graph *graphs; /* those captured so far, with room for every key */
    int32_t n_graphs;
    mr_cache_memory cache[MR_MAX_POOLS];

    mr_packer packer;
    bool deferred;    /* the step is packed, and has not been queued */
    bool uncollected; /* mr_runner_sample() has not been followed by mr_runner_collect() */
};

/* Packs a step in place of the last, which is queued first if it was deferred. */
mr_status mr_runner_pack(mr_runner *runner, const mr_step_sequence *sequences, int32_t n_sequences,
                         mr_error *err);
mr_status mr_runner_send_step(mr_runner *runner, mr_error *err);

/* Whether a step runs an operator, and with a `name`, whether the operator also has that name. */
bool mr_runner_selects(const mr_runner *runner, const mr_step *step, const char *name, int32_t op);

/* These queue one operator, or queue or capture all that are selected. They take only a step's
 * header: the kernels read its arrays from the device's copy. */
mr_status mr_runner_run_op(mr_runner *runner, const mr_step *step, const char *name, int32_t index,
                           mr_error *err);
mr_status mr_runner_run(mr_runner *runner, const mr_step *step, const char *name, mr_error *err);
mr_status mr_runner_capture(mr_graph **out, mr_runner *runner, const mr_step *step,
                            const char *name, mr_error *err);
