/* The gate of n-gram embeddings. One pass adds u, and leaves the convolution's inputs in the
 * scratch. A second adds the convolution. */
#include "backend/cpu/recurrence.h"
#include "backend/cpu/values.h"

static float *inputs_of(const mr_recurrent_job *job, size_t token)
{
    return job->cpu->scratch + token * job->shape.channels;
}

static float *streams_of(const mr_recurrent_job *job, size_t token)
{
    return (float *)job->operands->dst + token * job->op->dst.width;
}

static void read_inputs(float *x, const mr_recurrent_job *job, int32_t token, int32_t channel,
                        int32_t count)
{
    memcpy(x, inputs_of(job, token) + channel, count * sizeof *x);
}

static void add_gated_value(void *context, size_t token, int worker)
{
    const mr_recurrent_job *job = context;
    const mr_ngram_gate_op *op = &job->op->ngram_gate;
    const mr_view *projected = &job->op->src[0];
    int32_t width = op->width;
    float *key = mr_cpu_worker_scratch(job->cpu, worker), *query = key + width;
    float *x = streams_of(job, token), *u = inputs_of(job, token);
    for (int32_t s = 0; s < op->n_streams; s++, x += width, u += width) {
        mr_read_values(key, job->operands->src[0], projected, token, (size_t)s * width, width);
        memcpy(query, x, width * sizeof *x);
        mr_apply_stream_norm(key, width, &op->key_norm, s);
        mr_apply_stream_norm(query, width, &op->query_norm, s);
        float a = 0;
        for (int32_t c = 0; c < width; c++) a += key[c] * query[c];
        a /= sqrtf((float)width);
        float gate = mr_sigmoid(a == 0 ? 0 : copysignf(sqrtf(fmaxf(fabsf(a), 1e-6f)), a));

        mr_read_values(u, job->operands->src[0], projected, token, job->shape.channels, width);
        for (int32_t c = 0; c < width; c++) u[c] *= gate, x[c] += u[c];
        mr_apply_stream_norm(u, width, &op->convolution_norm, s);
    }
}

static void add_convolution(void *context, size_t token, int worker)
{
    const mr_recurrent_job *job = context;
    const mr_ngram_gate_op *op = &job->op->ngram_gate;
    mr_cpu_run run = mr_cpu_find_run(job, job->batch->sequences[token]);
    int32_t channels = job->shape.channels;
    float *sum = mr_cpu_worker_scratch(job->cpu, worker), *input = sum + channels;
    float *x = streams_of(job, token);
    memset(sum, 0, channels * sizeof *sum);
    for (int32_t tap = 0; tap < op->taps; tap++) {
        int32_t position = job->batch->positions[token] - (op->taps - 1 - tap) * op->dilation;
        mr_cpu_read_input(input, job, &run, position, 0, channels);
        for (int32_t c = 0; c < channels; c++)
            sum[c] += op->convolution[(size_t)c * op->taps + tap] * input[c];
    }
    for (int32_t c = 0; c < channels; c++) x[c] += mr_apply_glu(MR_GLU_SILU, sum[c], 1);
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    size_t channels = mr_ngram_gate_recurrence(&op->ngram_gate).channels;
    return (mr_cpu_scratch_size){limits->tokens * channels, 2 * channels};
}

static void run_gate(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                     const mr_batch *batch)
{
    mr_recurrent_job job = {cpu,
                            op,
                            operands,
                            batch,
                            mr_ngram_gate_recurrence(&op->ngram_gate),
                            .read_channels = read_inputs};
    mr_pool_run(cpu->pool, batch->n_tokens, add_gated_value, &job);
    mr_pool_run(cpu->pool, batch->n_tokens, add_convolution, &job);
    mr_cpu_run_recurrence(&job);
}

const mr_cpu_operator mr_cpu_ngram_gate_operator = {scratch_size, run_gate};
