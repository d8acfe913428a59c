/* Measures MoE load balance. The routing never leaves the device, so this copies out each router's
 * logits and repeats the top-k on the host. */
#include <math.h>

#include "runner/state.h"

typedef struct arrays {
    float *logits, *scratch;
    mr_expert_choice *choices;
    int32_t *loads; /* starts as zeros */
} arrays;

/* The busiest expert's tokens over the mean. */
static double imbalance(const mr_op *op, const arrays *a, int32_t n_tokens)
{
    const mr_moe_op *moe = &op->moe;
    int32_t most = 0;
    for (size_t token = 0; token < (size_t)n_tokens; token++) {
        mr_route_token(a->choices, a->scratch, a->logits + token * op->src[1].width, moe);
        for (int32_t k = 0; k < moe->top_k; k++) {
            int32_t load = ++a->loads[a->choices[k].expert];
            most = MR_MAX(most, load);
        }
    }
    return (double)most * moe->n_routed / ((double)n_tokens * moe->top_k);
}

static mr_status measure(double *busiest, mr_runner *runner, const mr_op *op, mr_error *err)
{
    int32_t n_tokens = runner->packer.step->n_tokens;
    size_t size = (size_t)n_tokens * op->src[1].width * sizeof(float);
    const arrays a = {mr_alloc(size, 1), mr_alloc(op->moe.n_routed, 2 * sizeof *a.scratch),
                      mr_alloc(mr_experts_per_token(&op->moe), sizeof *a.choices),
                      mr_alloc(op->moe.n_routed, sizeof *a.loads)};
    mr_status status = a.logits && a.scratch && a.choices && a.loads ? MR_OK : mr_fail_memory(err);
    const void *on_device = runner->values[op->src[1].value];
    if (status == MR_OK)
        status = runner->backend->copy_out(runner->device, a.logits, on_device, size, err);
    if (status == MR_OK) *busiest = fmax(*busiest, imbalance(op, &a, n_tokens));
    mr_free(a.logits);
    mr_free(a.scratch);
    mr_free(a.choices);
    mr_free(a.loads);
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
