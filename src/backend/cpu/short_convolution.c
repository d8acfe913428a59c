/* The gated short convolution: a recurrence with no heads, whose state is only the last inputs. */
#include "backend/cpu/recurrence.h"
#include "backend/cpu/values.h"

enum { B, C, X };    /* the thirds of an input row */
enum { BLOCK = 64 }; /* channels that are taken at a time */

static void read_third(float *to, const mr_recurrent_job *job, int32_t token, int32_t third,
                       int32_t channel, int32_t count)
{
    mr_read_values(to, job->operands->src[0], &job->op->src[0], token,
                   third * job->shape.channels + channel, count);
}

static void read_products(float *x, const mr_recurrent_job *job, int32_t token, int32_t channel,
                          int32_t count)
{
    read_third(x, job, token, X, channel, count);
    for (int32_t first = 0; first < count; first += BLOCK) {
        float b[BLOCK];
        int32_t n = MR_MIN(count - first, BLOCK);
        read_third(b, job, token, B, channel + first, n);
        for (int32_t i = 0; i < n; i++) x[first + i] *= b[i];
    }
}

static void run_block(void *context, size_t index, int worker)
{
    (void)worker;
    const mr_recurrent_job *job = context;
    int32_t n_blocks = MR_DIVIDE_UP(job->shape.channels, BLOCK);
    int32_t channel = (int32_t)(index % n_blocks) * BLOCK;
    int32_t count = MR_MIN(job->shape.channels - channel, BLOCK);
    mr_cpu_run run = mr_cpu_find_run(job, (int32_t)(index / n_blocks));
    for (int32_t position = run.start; position < run.end; position++) {
        float y[BLOCK], c[BLOCK];
        int32_t token = mr_token_at(&run, position);
        mr_cpu_convolve(y, c, job, &run, position, channel, count);
        read_third(c, job, token, C, channel, count);
        for (int32_t i = 0; i < count; i++) y[i] *= c[i];
        mr_write_values(job->operands->dst, &job->op->dst, token, channel, y, count);
    }
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    (void)op, (void)limits;
    return (mr_cpu_scratch_size){0};
}

static void run_convolution(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                            const mr_batch *batch)
{
    const mr_short_convolution_op *own = &op->short_convolution;
    mr_recurrent_job job = {cpu,
                            op,
                            operands,
                            batch,
                            mr_short_convolution_recurrence(own),
                            own->weights,
                            own->bias,
                            .read_channels = read_products};
    size_t n_blocks = MR_DIVIDE_UP(own->channels, BLOCK);
    mr_pool_run(cpu->pool, batch->n_sequences * n_blocks, run_block, &job);
    mr_cpu_run_recurrence(&job);
}

const mr_cpu_operator mr_cpu_short_convolution_operator = {scratch_size, run_convolution};
