/* The hyper-connection operator: three passes over the tokens, with its two GEMMs between them. */
#include "backend/cpu/cpu.h"
#include "backend/cpu/values.h"

/* The arrays lie in the scratch, after the GEMMs' own. */
typedef struct connection_job {
    mr_cpu *cpu;
    const mr_op *op;
    const mr_operands *operands;
    mr_op down, up;
    void *normed, *activated, *gates; /* the GEMMs' operands */
    float *low;                       /* the first one's result */
} connection_job;

static float *streams_of(const connection_job *job, size_t token)
{
    return (float *)job->operands->src[1] + token * job->op->src[1].width;
}

static void inject_and_norm(void *context, size_t token, int worker)
{
    const connection_job *job = context;
    const mr_hyper_connection_op *op = &job->op->hyper_connection;
    int32_t width = job->op->src[0].width;
    const float *y = (const float *)job->operands->src[0] + token * width;
    float *x = streams_of(job, token), *weights = x + op->n_streams * width;
    float *normed = mr_cpu_worker_scratch(job->cpu, worker);
    for (int32_t s = 0; s < op->n_streams; s++, x += width) {
        for (int32_t c = 0; op->injection && c < width; c++)
            x[c] = op->injection == MR_INJECT_FIRST ? y[c] : x[c] + weights[s] * y[c];
        if (!op->down) continue;
        memcpy(normed, x, width * sizeof *x);
        mr_apply_stream_norm(normed, width, &op->norm, s);
        mr_write_values(job->normed, &job->down.src[0], token, (size_t)s * width, normed, width);
    }
}

static void activate(void *context, size_t token, int worker)
{
    (void)worker;
    const connection_job *job = context;
    const mr_hyper_connection_op *op = &job->op->hyper_connection;
    int32_t rank = op->down->rows;
    float *low = job->low + token * job->down.dst.width, n = (float)op->n_streams;
    float *weights = streams_of(job, token) + op->down->columns;
    for (int32_t r = 0; r < rank; r++) low[r] = mr_apply_glu(MR_GLU_SILU, low[r] / n, 1);
    mr_write_values(job->activated, &job->up.src[0], token, 0, low, rank);
    for (int32_t s = 0; op->inject && s < op->n_streams; s++)
        weights[s] = 2 * mr_sigmoid(low[rank + s] / n);
}

static void mix(void *context, size_t token, int worker)
{
    const connection_job *job = context;
    int32_t width = job->op->src[0].width, n = job->op->hyper_connection.n_streams;
    float *sum = mr_cpu_worker_scratch(job->cpu, worker), *x = sum + width, *gates = x + width;
    memset(sum, 0, width * sizeof *sum);
    for (size_t column = 0; column < (size_t)n * width; column += width) {
        mr_read_values(x, job->normed, &job->down.src[0], token, column, width);
        mr_read_values(gates, job->gates, &job->up.dst, token, column, width);
        for (int32_t c = 0; c < width; c++) sum[c] += mr_sigmoid(gates[c]) * x[c] / (float)n;
    }
    mr_write_values(job->operands->dst, &job->op->dst, token, 0, sum, width);
}

/* The first GEMM has the longer rows, unless the model is tiny. */
static mr_cpu_scratch_size gemm_scratch(const mr_op *op, size_t n_tokens)
{
    const mr_weight *down = op->hyper_connection.down;
    return mr_cpu_gemm_scratch(n_tokens, MR_MAX(down->rows, down->columns), 2);
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    if (!op->hyper_connection.down) return (mr_cpu_scratch_size){0};
    mr_op down, up;
    mr_hyper_connection_linears(&down, &up, op);
    mr_cpu_scratch_size size = gemm_scratch(op, limits->tokens);
    size.shared += (size_t)limits->tokens * 2 * (down.src[0].width + down.dst.width);
    size.per_worker = MR_MAX(size.per_worker, 3 * (size_t)op->src[0].width);
    return size;
}

static void run_connection(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                           const mr_batch *batch)
{
    size_t n_tokens = batch->n_tokens;
    connection_job job = {.cpu = cpu, .op = op, .operands = operands};
    if (op->hyper_connection.down) {
        mr_hyper_connection_linears(&job.down, &job.up, op);
        size_t wide = n_tokens * job.down.src[0].width, narrow = n_tokens * job.down.dst.width;
        job.low = cpu->scratch + gemm_scratch(op, n_tokens).shared;
        job.activated = job.low + narrow;
        job.normed = job.low + 2 * narrow, job.gates = job.low + 2 * narrow + wide;
    }
    mr_pool_run(cpu->pool, n_tokens, inject_and_norm, &job);
    if (!op->hyper_connection.down) return;
    mr_cpu_linear_operator.run(cpu, &job.down, &(mr_operands){{job.normed}, .dst = job.low}, batch);
    mr_pool_run(cpu->pool, n_tokens, activate, &job);
    mr_cpu_linear_operator.run(cpu, &job.up, &(mr_operands){{job.activated}, .dst = job.gates},
                               batch);
    mr_pool_run(cpu->pool, n_tokens, mix, &job);
}

const mr_cpu_operator mr_cpu_hyper_connection_operator = {scratch_size, run_connection};
