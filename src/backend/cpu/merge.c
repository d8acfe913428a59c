/* The merge operator: a residual add, with optional RMSNorms. */
#include "backend/cpu/cpu.h"
#include "backend/cpu/values.h"

typedef struct merge_job {
    mr_cpu *cpu;
    const mr_op *op;
    const mr_operands *operands;
} merge_job;

static void add(float *sum, const float *term, int32_t count)
{
    for (int32_t c = 0; c < count; c++) sum[c] += term[c];
}

static void merge_row(void *context, size_t token, int worker)
{
    const merge_job *job = context;
    const mr_op *op = job->op;
    const mr_merge_op *merge = &op->merge;
    int32_t width = op->dst.width;
    float *sum = mr_cpu_worker_scratch(job->cpu, worker), *term = sum + width;

    mr_read_values(sum, job->operands->src[0], &op->src[0], token, 0, width);
    mr_apply_norm(sum, width, &merge->input_norm);
    if (op->src[1].width) {
        mr_read_values(term, job->operands->src[1], &op->src[1], token, 0, width);
        mr_apply_norm(term, width, &merge->second_norm);
        add(sum, term, width);
    }
    mr_apply_norm(sum, width, &merge->sum_norm);
    if (!merge->replaces) {
        mr_read_values(term, job->operands->dst, &op->dst, token, 0, width);
        add(sum, term, width);
    }
    for (int32_t c = 0; c < width; c++) sum[c] *= merge->scale;
    mr_write_values(job->operands->dst, &op->dst, token, 0, sum, width);
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    (void)limits;
    return (mr_cpu_scratch_size){.per_worker = 2 * (size_t)op->dst.width};
}

static void run_merge(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                      const mr_batch *batch)
{
    mr_pool_run(cpu->pool, batch->n_tokens, merge_row, &(merge_job){cpu, op, operands});
}

const mr_cpu_operator mr_cpu_merge_operator = {scratch_size, run_merge};
