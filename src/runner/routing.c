/* Counts the tokens that a step sends to each expert. The choices never leave the device, so each
 * router runs once more, as a linear operator of its own, on the input that the experts get. */
#include <math.h>

#include "base/error.h"
#include "base/memory.h"
#include "runner/state.h"

typedef struct census {
    mr_runner *runner;
    mr_prepared **routers; /* [n_ops], NULL but for operators that route */
    void *device_scores;
    float *scores;  /* [n_tokens][experts] */
    int32_t *loads; /* [experts] */
    mr_op *ops;     /* [n_ops], from which the routers were prepared */
} census;

static bool routes(const mr_op *op)
{
    return op->kind == MR_OP_MOE && op->moe.n_routed > 0;
}

/* With the shared expert's row too, which lets a device use the matrix that it has. */
static mr_op router_of(const mr_op *op)
{
    const mr_moe_op *experts = &op->moe;
    return (mr_op){.kind = MR_OP_LINEAR,
                   .name = "router",
                   .activation_type = op->activation_type,
                   .input = op->input,
                   .output = {.width = mr_count_experts(experts), .type = MR_F32},
                   .linear = {.parts = {experts->router, experts->shared_router},
                              .n_parts = experts->shared_router ? 2 : 1,
                              .norm = experts->router_norm}};
}

static mr_status prepare(census *job, int32_t most_experts, mr_error *err)
{
    mr_runner *runner = job->runner;
    const mr_program *program = runner->program;
    size_t n_scores = (size_t)runner->limits.tokens * most_experts;
    job->routers = mr_alloc(program->n_ops, sizeof(mr_prepared *));
    job->ops = mr_alloc(program->n_ops, sizeof *job->ops);
    job->scores = mr_alloc(n_scores, sizeof *job->scores);
    job->loads = mr_alloc(most_experts, sizeof *job->loads);
    if (!job->routers || !job->ops || !job->scores || !job->loads) return mr_fail_memory(err);
    MR_TRY(runner->backend->allocate(&job->device_scores, runner->device, n_scores * sizeof(float),
                                     err));
    for (int32_t i = 0; i < program->n_ops; i++) {
        if (!routes(&program->ops[i])) continue;
        job->ops[i] = router_of(&program->ops[i]);
        MR_TRY(runner->backend->prepare(&job->routers[i], runner->device, &job->ops[i],
                                        &runner->limits, err));
    }
    return runner->backend->finish_preparing(runner->device, err);
}

static void release(census *job)
{
    const mr_runner *runner = job->runner;
    mr_error ignored; /* a failure has been reported already */
    runner->backend->wait(runner->device, &ignored);
    for (int32_t i = 0; job->routers && i < runner->program->n_ops; i++)
        if (job->routers[i]) runner->backend->free_prepared(runner->device, job->routers[i]);
    if (job->device_scores) runner->backend->release(runner->device, job->device_scores);
    mr_free(job->routers);
    mr_free(job->ops);
    mr_free(job->scores);
    mr_free(job->loads);
}

/* The busiest expert's tokens over the mean. Uses up the scores. */
static double imbalance(const census *job, const mr_moe_op *op, int32_t n_tokens)
{
    int32_t most = 0;
    memset(job->loads, 0, op->n_routed * sizeof *job->loads);
    for (int32_t token = 0; token < n_tokens; token++) {
        float *scores = job->scores + (size_t)token * mr_count_experts(op);
        for (int32_t e = 0; op->router_bias && e < op->n_routed; e++)
            scores[e] += op->router_bias[e];
        for (int32_t k = 0; k < op->top_k; k++) {
            int32_t best = 0;
            for (int32_t e = 1; e < op->n_routed; e++)
                if (scores[e] > scores[best]) best = e;
            scores[best] = -INFINITY;
            job->loads[best]++;
            most = MR_MAX(most, job->loads[best]);
        }
    }
    return (double)most * op->n_routed / ((double)n_tokens * op->top_k);
}

static mr_status count(double *busiest, const census *job, mr_error *err)
{
    mr_runner *runner = job->runner;
    const mr_backend *backend = runner->backend;
    mr_batch batch = mr_step_batch(&runner->step, &runner->step.counts, runner->block);
    batch.slots = runner->slots;
    for (int32_t i = 0; !mr_is_head(&runner->program->ops[i]); i++) {
        const mr_op *op = &runner->program->ops[i];
        mr_operands operands = mr_runner_operands(runner, op);
        if (routes(op)) {
            mr_operands own = {.input = operands.input, .output = job->device_scores};
            size_t size = (size_t)batch.n_tokens * job->ops[i].output.width * sizeof(float);
            MR_TRY(backend->run(runner->device, job->routers[i], &own, &batch, err));
            MR_TRY(backend->copy_out(runner->device, job->scores, job->device_scores, size, err));
            *busiest = fmax(*busiest, imbalance(job, &op->moe, batch.n_tokens));
        }
        MR_TRY(backend->run(runner->device, runner->prepared[i], &operands, &batch, err));
    }
    return MR_OK;
}

mr_status mr_runner_measure_routing(double *busiest, mr_runner *runner,
                                    const mr_step_sequence *sequence, mr_error *err)
{
    const mr_program *program = runner->program;
    int32_t most_experts = 0;
    for (const mr_op *op = program->ops; op < program->ops + program->n_ops; op++)
        if (routes(op)) most_experts = MR_MAX(most_experts, mr_count_experts(&op->moe));
    *busiest = 0;
    if (most_experts == 0) return MR_OK;

    MR_TRY(mr_runner_pack(runner, sequence, 1, err));
    MR_TRY(mr_runner_send_step(runner, err));
    census job = {.runner = runner};
    mr_status status = prepare(&job, most_experts, err);
    if (status == MR_OK) status = count(busiest, &job, err);
    release(&job);
    return status;
}
