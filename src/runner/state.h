/* What the runner's own files share. */
#pragma once

#include "runner/step.h"

struct mr_runner {
    mr_device *device;
    const mr_backend *backend;
    const mr_program *program;
    mr_limits limits;

    /* On the device. */
    void **buffers;         /* [n_buffers] */
    void *block, *slots;    /* the copy of step.block; mr_batch.slots */
    mr_prepared **prepared; /* [n_ops] */
    mr_sampler *sampler;
    mr_graph **graphs; /* [limits.sequences + 1], by size class */
    mr_graph *draft_graphs[MR_MAX_VERIFIED_TOKENS + 1];
    mr_cache_memory cache[MR_MAX_POOLS];

    mr_step step;
    bool put_off;     /* the step is packed, and has not been queued */
    bool uncollected; /* a sample awaits its collect */
};

/* Whether an operator computes only the rows that need logits. */
static inline bool mr_is_head(const mr_op *op)
{
    return op->kind == MR_OP_LINEAR && op->linear.logit_rows;
}

mr_operands mr_runner_operands(const mr_runner *runner, const mr_op *op);

/* Packs a step in place of the last, which is queued first if it was put off. */
mr_status mr_runner_pack(mr_runner *runner, const mr_step_sequence *sequences, int32_t n_sequences,
                         mr_error *err);
mr_status mr_runner_send_step(mr_runner *runner, mr_error *err);

/* These queue, or record, the operators of this name, or with NULL all of them. */
mr_status mr_runner_run(mr_runner *runner, const mr_batch *counts, const char *name, mr_error *err);
mr_status mr_runner_capture(mr_graph **out, mr_runner *runner, const mr_batch *counts,
                            const char *name, mr_error *err);
