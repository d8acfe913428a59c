/* The gated delta rule, a token at a time, just as it is defined. */
#include "backend/cpu/recurrence.h"
#include "backend/cpu/values.h"

static void read_columns(float *x, const mr_recurrent_job *job, int32_t token, int32_t column,
                         int32_t count)
{
    mr_read_values(x, job->operands->src[0], &job->op->src[0], token, column, count);
}

static void scale_to_length(float *x, int32_t count, float length)
{
    float squares = 0;
    for (int32_t i = 0; i < count; i++) squares += x[i] * x[i];
    float factor = length / sqrtf(squares + 1e-6f);
    for (int32_t i = 0; i < count; i++) x[i] *= factor;
}

static float take_token(float *state, const mr_recurrent_job *job, const mr_cpu_run *run,
                        int32_t head, int32_t position, float *scratch)
{
    const mr_delta_op *op = &job->op->delta;
    int32_t height = op->key_size, width = op->value_size, n_keys = op->n_key_heads * height;
    int32_t key_column = head / (op->n_value_heads / op->n_key_heads) * height;
    int32_t token = mr_token_at(run, position);
    float *k = scratch, *v = k + height, *q = v + width, *y = q + height, *x = y + width, a, b;
    mr_cpu_convolve(q, x, job, run, position, key_column, height);
    mr_cpu_convolve(k, x, job, run, position, n_keys + key_column, height);
    mr_cpu_convolve(v, x, job, run, position, 2 * n_keys + head * width, width);
    for (float *value = k; value < y; value++) *value = mr_apply_glu(MR_GLU_SILU, *value, 1);
    scale_to_length(q, height, 1 / sqrtf((float)height));
    scale_to_length(k, height, 1);
    read_columns(&a, job, token, op->a_column + head, 1);
    read_columns(&b, job, token, op->b_column + head, 1);
    float decay = expf(op->decay[head] * mr_softplus(a + op->a_bias[head])), beta = mr_sigmoid(b);

    mr_cpu_multiply_matrix(y, job, state, k);
    for (int32_t c = 0; c < width; c++) v[c] = beta * (v[c] - decay * y[c]);
    mr_cpu_update_matrix(state, job, decay, k);
    mr_cpu_multiply_matrix(y, job, state, q);

    mr_apply_norm(y, width, &op->norm);
    read_columns(x, job, token, op->z_column + head * width, width);
    for (int32_t c = 0; c < width; c++)
        y[c] = op->sigmoid_gate ? mr_sigmoid(x[c]) * y[c] : mr_apply_glu(MR_GLU_SILU, x[c], y[c]);
    mr_write_values(job->operands->dst, &job->op->dst, token, (size_t)head * width, y, width);
    return decay;
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    (void)limits;
    return (mr_cpu_scratch_size){.per_worker =
                                     mr_cpu_head_scratch(mr_delta_recurrence(&op->delta))};
}

static void run_delta(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                      const mr_batch *batch)
{
    mr_cpu_run_recurrence(&(mr_recurrent_job){
        cpu, op, operands, batch, mr_delta_recurrence(&op->delta), op->delta.convolution,
        .read_channels = read_columns, .take_token = take_token});
}

const mr_cpu_operator mr_cpu_delta_operator = {scratch_size, run_delta};
