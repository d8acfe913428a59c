#include "backend/cpu/cpu.h"
#include "backend/cpu/values.h"

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    (void)limits;
    return (mr_cpu_scratch_size){.shared = op->embed.table->columns};
}

static void run_embed(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                      const mr_batch *batch)
{
    const mr_weight *table = op->embed.table;
    float *row = cpu->scratch;
    for (int32_t t = 0; t < batch->n_tokens; t++) {
        int32_t id = batch->tokens[t];
        if (id < 0) id = batch->slots[-1 - id];
        mr_weight_read_row(row, table, MR_MIN(id, table->rows - 1));
        for (int32_t c = 0; c < table->columns; c++) row[c] *= op->embed.scale;
        mr_write_values(operands->dst, &op->dst, t, 0, row, table->columns);
    }
}

const mr_cpu_operator mr_cpu_embed_operator = {scratch_size, run_embed};
