/* The sample operator: draws a drafter's tokens as the sampler would. */
#include "backend/cpu/cpu.h"

typedef struct sample_job {
    mr_cpu *cpu;
    const mr_op *op;
    const float *logits;
    const mr_batch *batch;
} sample_job;

static void sample_row(void *context, size_t row, int worker)
{
    const sample_job *job = context;
    const mr_round *round = &job->batch->round;
    int32_t rows_each = job->batch->n_logit_rows / job->batch->n_sequences;
    int32_t sequence = (int32_t)row / rows_each;
    int32_t draft = round->first_draft + (int32_t)row % rows_each;
    const mr_draft_params *params = &round->params[sequence];
    mr_sample request = {
        .forced = -1,
        .temperature = params->temperature,
        .top_k = params->top_k,
        .top_p = params->top_p,
        .min_p = params->min_p,
        .noise = mr_sample_noise(params->seed, round->starts[sequence] + 1 + draft),
    };
    int32_t token =
        mr_cpu_sample_token(job->logits + row * job->op->src[0].width, job->op->sample.vocabulary,
                            &request, mr_cpu_worker_scratch(job->cpu, worker));
    round->drafts[sequence * MR_MAX_DRAFTS + draft] = MR_MAX(token, 0);
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    (void)limits;
    return mr_cpu_sampling_scratch(op->sample.vocabulary);
}

static void run_sample(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                       const mr_batch *batch)
{
    mr_pool_run(cpu->pool, batch->n_logit_rows, sample_row,
                &(sample_job){cpu, op, operands->src[0], batch});
}

const mr_cpu_operator mr_cpu_sample_operator = {scratch_size, run_sample};
