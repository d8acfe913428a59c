/* Mamba-2, a token at a time, just as it is defined. The norm spans several heads, so their y waits
 * in the shared scratch until all are done. */
#include "backend/cpu/recurrence.h"
#include "backend/cpu/values.h"

static void read_channels(float *x, const mr_recurrent_job *job, int32_t token, int32_t channel,
                          int32_t count)
{
    const mr_op *op = job->op;
    mr_read_values(x, job->operands->src[0], &op->src[0], token,
                   mr_mamba_width(&op->mamba) + channel, count);
}

/* Unlike fminf() and fmaxf(), these comparisons keep a NaN. */
static float read_step(const mr_recurrent_job *job, int32_t token, int32_t head)
{
    const mr_mamba_op *op = &job->op->mamba;
    float dt;
    mr_read_values(&dt, job->operands->src[0], &job->op->src[0], token,
                   mr_mamba_dt_column(op) + head, 1);
    float step = mr_softplus(dt + op->dt_bias[head]);
    return step < op->least_step ? op->least_step : step > op->most_step ? op->most_step : step;
}

static float take_token(float *state, const mr_recurrent_job *job, const mr_cpu_run *run,
                        int32_t head, int32_t position, float *scratch)
{
    const mr_mamba_op *op = &job->op->mamba;
    int32_t height = op->state_size, width = op->head_size, token = mr_token_at(run, position);
    int32_t b_channel = mr_mamba_width(op) + head / (op->n_heads / op->n_groups) * height;
    float *b = scratch, *u = b + height, *x = u + width, *c = x + width, *spare = c + height;
    mr_cpu_convolve(x, spare, job, run, position, head * width, width);
    mr_cpu_convolve(b, spare, job, run, position, b_channel, height);
    mr_cpu_convolve(c, spare, job, run, position, b_channel + op->n_groups * height, height);
    for (int32_t i = 0; i < height; i++)
        b[i] = mr_apply_glu(MR_GLU_SILU, b[i], 1), c[i] = mr_apply_glu(MR_GLU_SILU, c[i], 1);
    float step = read_step(job, token, head), decay = expf(op->decay[head] * step);
    for (int32_t i = 0; i < width; i++)
        x[i] = mr_apply_glu(MR_GLU_SILU, x[i], 1), u[i] = step * x[i];

    float *y = job->cpu->scratch + ((size_t)token * op->n_heads + head) * width;
    mr_cpu_update_matrix(state, job, decay, b);
    mr_cpu_multiply_matrix(y, job, state, c);
    for (int32_t i = 0; i < width; i++) y[i] += op->skip[head] * x[i];
    return decay;
}

static void gate_token(void *context, size_t token, int worker)
{
    const mr_recurrent_job *job = context;
    const mr_mamba_op *op = &job->op->mamba;
    int32_t width = mr_mamba_width(op);
    float *y = job->cpu->scratch + token * width, *z = mr_cpu_worker_scratch(job->cpu, worker);
    mr_read_values(z, job->operands->src[0], &job->op->src[0], token, 0, width);
    for (int32_t i = 0; i < width; i++) y[i] = mr_apply_glu(MR_GLU_SILU, z[i], y[i]);
    for (int32_t first = 0; op->norm.weight && first < width; first += op->norm_width)
        mr_apply_norm(y + first, op->norm_width,
                      &(mr_rmsnorm){op->norm.weight + first, op->norm.epsilon});
    mr_write_values(job->operands->dst, &job->op->dst, token, 0, y, width);
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    size_t width = mr_mamba_width(&op->mamba);
    size_t head = mr_cpu_head_scratch(mr_mamba_recurrence(&op->mamba));
    return (mr_cpu_scratch_size){limits->tokens * width, MR_MAX(head, width)};
}

static void run_mamba(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                      const mr_batch *batch)
{
    const mr_mamba_op *mamba = &op->mamba;
    mr_recurrent_job job = {cpu,
                            op,
                            operands,
                            batch,
                            mr_mamba_recurrence(mamba),
                            mamba->convolution,
                            mamba->convolution_bias,
                            read_channels,
                            take_token};
    mr_cpu_run_recurrence(&job);
    mr_pool_run(cpu->pool, batch->n_tokens, gate_token, &job);
}

const mr_cpu_operator mr_cpu_mamba_operator = {scratch_size, run_mamba};
