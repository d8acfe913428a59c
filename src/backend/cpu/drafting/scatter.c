/* The scatter operator: from the logits of a reduced vocabulary to a row of the whole one. */
#include "backend/cpu/cpu.h"

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    (void)op, (void)limits;
    return (mr_cpu_scratch_size){0};
}

static void run_scatter(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                        const mr_batch *batch)
{
    (void)cpu;
    for (size_t row = 0; row < (size_t)batch->n_tokens; row++) {
        const float *reduced = (const float *)operands->src[0] + row * op->src[0].width;
        float *logits = (float *)operands->dst + row * op->dst.width;
        for (int32_t id = 0; id < op->dst.width; id++) logits[id] = -INFINITY;
        for (int32_t i = 0; i < op->src[0].width; i++) logits[op->scatter.tokens[i]] = reduced[i];
    }
}

const mr_cpu_operator mr_cpu_scatter_operator = {scratch_size, run_scatter};
