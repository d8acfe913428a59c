/* The operator that joins branches to the residual stream. */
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
    int32_t width = op->output.width;
    float *sum = mr_cpu_worker_scratch(job->cpu, worker), *term = sum + width;

    mr_read_values(sum, job->operands->input, &op->input, token, 0, width);
    mr_apply_norm(sum, width, &merge->input_norm);
    if (op->second.width) {
        mr_read_values(term, job->operands->up, &op->second, token, 0, width);
        mr_apply_norm(term, width, &merge->second_norm);
        add(sum, term, width);
    }
    mr_apply_norm(sum, width, &merge->sum_norm);
    if (!merge->replaces) {
        mr_read_values(term, job->operands->output, &op->output, token, 0, width);
        add(sum, term, width);
    }
    for (int32_t c = 0; c < width; c++) sum[c] *= merge->scale;
    mr_write_values(job->operands->output, &op->output, token, 0, sum, width);
}

mr_cpu_scratch_size mr_cpu_merge_scratch(const mr_op *op)
{
    return (mr_cpu_scratch_size){.per_worker = 2 * (size_t)op->output.width};
}

void mr_cpu_merge(mr_cpu *cpu, const mr_op *op, const mr_operands *operands, const mr_batch *batch)
{
    mr_pool_run(cpu->pool, batch->n_tokens, merge_row, &(merge_job){cpu, op, operands});
}
