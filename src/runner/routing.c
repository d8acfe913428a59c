/* Measures MoE load balance. The routing never leaves the device, so this copies out each router's
 * logits and repeats the top-k on the host. */
#include <math.h>

#include "runner/state.h"

/* The busiest expert's tokens over the mean. Uses up the logits; `loads` starts as zeros. */
static double imbalance(const mr_op *op, float *logits, int32_t *loads, int32_t n_tokens)
{
    const mr_moe_op *moe = &op->moe;
    int32_t most = 0;
    for (int32_t token = 0; token < n_tokens; token++, logits += op->src[1].width) {
        for (int32_t k = 0; k < moe->top_k; k++) {
            int32_t best = 0;
            for (int32_t e = 1; e < moe->n_routed; e++)
                if (logits[e] > logits[best]) best = e;
            logits[best] = -INFINITY;
            loads[best]++;
            most = MR_MAX(most, loads[best]);
        }
    }
    return (double)most * moe->n_routed / ((double)n_tokens * moe->top_k);
}

static mr_status measure(double *busiest, mr_runner *runner, const mr_op *op, mr_error *err)
{
    int32_t n_tokens = runner->packer.step->n_tokens;
    size_t size = (size_t)n_tokens * op->src[1].width * sizeof(float);
    float *logits = mr_alloc(size, 1);
    int32_t *loads = mr_alloc(op->moe.n_routed, sizeof *loads);
    mr_status status = logits && loads ? MR_OK : mr_fail_memory(err);
    const void *on_device = runner->values[op->src[1].value];
    if (status == MR_OK)
        status = runner->backend->copy_out(runner->device, logits, on_device, size, err);
    if (status == MR_OK) *busiest = fmax(*busiest, imbalance(op, logits, loads, n_tokens));
    mr_free(logits);
    mr_free(loads);
    return status;
}

mr_status mr_runner_measure_routing(double *busiest, mr_runner *runner,
                                    const mr_step_sequence *sequence, mr_error *err)
{
    *busiest = 0;
    MR_TRY(mr_runner_send(runner, sequence, 1, err));
    for (int32_t i = 0; i < runner->program->passes[MR_PASS_BODY].end; i++) {
        const mr_op *op = &runner->program->ops[i];
        if (op->kind == MR_OP_MOE && op->moe.n_routed) MR_TRY(measure(busiest, runner, op, err));
        MR_TRY(mr_runner_run_op(runner, runner->packer.step, i, err));
    }
    return MR_OK;
}
