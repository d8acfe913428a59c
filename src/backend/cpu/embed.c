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
    int32_t n_ids = op->embed.n_ids ? op->embed.n_ids : table->rows;
    float *row = cpu->scratch;
    for (int32_t t = 0; t < batch->n_tokens; t++) {
        int32_t id = batch->tokens[t];
        if (id < 0) id = batch->slots[-1 - id];
        int32_t index = MR_MIN(id, n_ids - 1) - op->embed.first_id;
        if (index >= 0 && index < table->rows) {
            mr_weight_read_row(row, table, index);
            for (int32_t c = 0; c < table->columns; c++) row[c] *= op->embed.scale;
        } else {
            memset(row, 0, table->columns * sizeof *row);
        }
        mr_write_values(operands->dst, &op->dst, t, 0, row, table->columns);
    }
}

const mr_cpu_operator mr_cpu_embed_operator = {scratch_size, run_embed};
