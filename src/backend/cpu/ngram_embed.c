/* The n-gram look-up: a recurrence with no heads, whose one channel is the token. */
#include "backend/cpu/recurrence.h"
#include "backend/cpu/values.h"

static void read_token(float *x, const mr_recurrent_job *job, int32_t token, int32_t channel,
                       int32_t count)
{
    (void)channel, (void)count;
    int32_t id = job->batch->tokens[token];
    *x = (float)(id < 0 ? job->batch->slots[-1 - id] : id) + 1;
}

static void look_up(void *context, size_t token, int worker)
{
    const mr_recurrent_job *job = context;
    const mr_ngram_embed_op *op = &job->op->ngram_embed;
    mr_cpu_run run = mr_cpu_find_run(job, job->batch->sequences[token]);
    uint64_t hashes[MR_MAX_NGRAM + 1] = {0}; /* of so many tokens */
    bool ended = false;
    for (int32_t back = 0; back < op->ngram_size; back++) {
        float held;
        mr_cpu_read_input(&held, job, &run, job->batch->positions[token] - back, 0, 1);
        int32_t id = ended || !(held >= 1) ? op->end_token : (int32_t)held - 1;
        ended = back > 0 && id == op->end_token;
        hashes[back + 1] = hashes[back] ^ id * op->multipliers[back];
    }

    const mr_host_table *table = &op->table;
    float *row = mr_cpu_worker_scratch(job->cpu, worker);
    for (int32_t h = 0; h < op->n_heads; h++) {
        const mr_ngram_head *head = &op->heads[h];
        size_t index = (head->first_row + hashes[head->n_tokens] % head->n_rows) %
                       mr_host_table_held_rows(table);
        mr_widen(row, (const char *)table->held + index * mr_host_table_row_bytes(table),
                 table->type, table->columns);
        for (int32_t c = 0; c < table->columns; c++) row[c] *= table->scale;
        mr_write_values(job->operands->dst, &job->op->dst, token, (size_t)h * table->columns, row,
                        table->columns);
    }
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    (void)limits;
    return (mr_cpu_scratch_size){.per_worker = op->ngram_embed.table.columns};
}

static void run_embed(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                      const mr_batch *batch)
{
    mr_recurrent_job job = {cpu,
                            op,
                            operands,
                            batch,
                            mr_ngram_embed_recurrence(&op->ngram_embed),
                            .read_channels = read_token};
    mr_pool_run(cpu->pool, batch->n_tokens, look_up, &job);
    mr_cpu_run_recurrence(&job);
}

const mr_cpu_operator mr_cpu_ngram_embed_operator = {scratch_size, run_embed};
