/* The inside of a runner, for the files of this folder. */
#pragma once

#include "base/error.h"
#include "runner/packer.h"
#include "runner/runner.h"

typedef struct mr_keyed_graph {
    mr_graph_key key;
    mr_graph *graph;
} mr_keyed_graph;

typedef enum mr_step_stage {
    MR_STAGE_QUEUED,  /* all of its forward pass */
    MR_STAGE_DRAFTED, /* its block, and any draft passes */
    MR_STAGE_PACKED,  /* nothing */
} mr_step_stage;

struct mr_runner {
    mr_device *device;
    const mr_backend *backend;
    const mr_program *program;
    mr_limits limits;

    /* On the device. */
    void *values[MR_MAX_VALUES];
    void *step;             /* the copy of packer.step */
    void *slots;            /* mr_batch.slots, with mr_round.drafts */
    void *slot_accepted;    /* as in mr_round */
    mr_prepared **prepared; /* [n_ops] */
    mr_sampler *sampler;
    mr_keyed_graph *graphs; /* those captured so far, with room for every key */
    int32_t n_graphs;
    mr_cache_memory cache[MR_MAX_POOLS];

    mr_packer packer;
    mr_step_stage stage; /* how much of the packed step has been queued */
    bool uncollected;    /* mr_runner_sample() has not been followed by mr_runner_collect() */
};

/* ---- runner.c -------------------------------------------------------------------------------- */

/* Packs an ordinary step in place of the last, which is queued first if it was deferred, and copies
 * it to the device. */
mr_status mr_runner_send(mr_runner *runner, const mr_step_sequence *sequences, int32_t n_sequences,
                         mr_error *err);

/* ---- passes.c -------------------------------------------------------------------------------- */

/* Some of a program's operators: those of some passes, and perhaps only those of one name. */
typedef struct mr_selection {
    int32_t passes; /* as in mr_graph_key */
    const char *name;
} mr_selection;

enum { MR_DRAFT_PASSES = 1 << MR_PASS_DRAFT_START | 1 << MR_PASS_DRAFT };

/* The batch of a step as the device has it. Like those below, this takes only the step's header:
 * the kernels read its arrays from the device's copy. */
mr_batch mr_runner_batch(const mr_runner *runner, const mr_step *step);

/* These queue one operator of the body, or queue or capture all that are selected. A selection has
 * both of MR_DRAFT_PASSES and no other pass, or neither. */
mr_status mr_runner_run_op(mr_runner *runner, const mr_step *step, int32_t index, mr_error *err);
mr_status mr_runner_run(mr_runner *runner, const mr_step *step, mr_selection selection,
                        mr_error *err);
mr_status mr_runner_capture(mr_graph **out, mr_runner *runner, const mr_step *step,
                            mr_selection selection, mr_error *err);
