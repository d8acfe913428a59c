/* The concat operator: joins rows, each after its own RMSNorm. */
#include "backend/cpu/cpu.h"
#include "backend/cpu/values.h"

typedef struct concat_job {
    mr_cpu *cpu;
    const mr_op *op;
    const mr_operands *operands;
} concat_job;

static void concat_row(void *context, size_t token, int worker)
{
    const concat_job *job = context;
    const mr_op *op = job->op;
    float *part = mr_cpu_worker_scratch(job->cpu, worker);
    for (int32_t i = 0, column = 0; i < MR_MAX_SRC; column += op->concat.widths[i++]) {
        int32_t width = op->concat.widths[i];
        if (!width) continue;
        mr_read_values(part, job->operands->src[i], &op->src[i], token, 0, width);
        mr_apply_norm(part, width, &op->concat.norms[i]);
        mr_write_values(job->operands->dst, &op->dst, token, column, part, width);
    }
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    (void)limits;
    return (mr_cpu_scratch_size){.per_worker = op->dst.width};
}

static void run_concat(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                       const mr_batch *batch)
{
    mr_pool_run(cpu->pool, batch->n_tokens, concat_row, &(concat_job){cpu, op, operands});
}

const mr_cpu_operator mr_cpu_concat_operator = {scratch_size, run_concat};
