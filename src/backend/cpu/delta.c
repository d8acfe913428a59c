/* The gated delta rule, a token at a time, just as it is defined. A round leaves S as it was at the
 * round's start, and logs its tokens. Replaying an entry is the very update that its token made, so
 * rejected drafts change no bit of what follows. */
#include <assert.h>
#include <math.h>

#include "backend/cpu/cpu.h"
#include "backend/cpu/values.h"

typedef struct delta_job {
    mr_cpu *cpu;
    const mr_op *op;
    const mr_operands *operands;
    const mr_batch *batch;
} delta_job;

/* A sequence's part in the step. */
typedef struct delta_run {
    int32_t first_token, start, end; /* the last two are positions */
    const float *from;               /* NULL for zeros */
    float *to;                       /* perhaps the same */
} delta_run;

static float *find_state(const delta_job *job, int32_t index)
{
    const mr_delta_op *op = &job->op->delta;
    return (float *)((char *)job->operands->cache + index * op->cache.page_bytes +
                     op->cache.layer_offset);
}

static delta_run find_run(const delta_job *job, int32_t sequence)
{
    const mr_batch *batch = job->batch;
    int32_t first = batch->first_token[sequence], from = batch->old_states[sequence];
    return (delta_run){
        .first_token = first,
        .start = batch->positions[first],
        .end = batch->positions[first] + batch->first_token[sequence + 1] - first,
        .from = from == MR_SPARE_STATE ? NULL : find_state(job, from),
        .to = find_state(job, batch->new_states[sequence]),
    };
}

/* Part of the input at a position, which may lie before the run. */
static void read_input(float *x, const delta_job *job, const delta_run *run, int32_t position,
                       int32_t column, int32_t count)
{
    if (position >= run->start)
        mr_read_values(x, job->operands->src[0], &job->op->src[0],
                       run->first_token + position - run->start, column, count);
    else if (run->from)
        memmove(x, run->from + mr_delta_history(&job->op->delta, position) + column,
                count * sizeof *x);
    else
        memset(x, 0, count * sizeof *x);
}

static void convolve(float *y, float *x, const delta_job *job, const delta_run *run,
                     int32_t position, int32_t channel, int32_t count)
{
    int32_t taps = job->op->delta.taps;
    const float *weights = job->op->delta.convolution + (size_t)channel * taps;
    memset(y, 0, count * sizeof *y);
    for (int32_t tap = 0; tap < taps; tap++) {
        read_input(x, job, run, position - (taps - 1) + tap, channel, count);
        for (int32_t c = 0; c < count; c++) y[c] += weights[c * taps + tap] * x[c];
    }
    for (int32_t c = 0; c < count; c++) y[c] = mr_apply_glu(MR_GLU_SILU, y[c], 1);
}

static void scale_to_length(float *x, int32_t count, float length)
{
    float squares = 0;
    for (int32_t i = 0; i < count; i++) squares += x[i] * x[i];
    float factor = length / sqrtf(squares + 1e-6f);
    for (int32_t i = 0; i < count; i++) x[i] *= factor;
}

static float softplus(float x)
{
    return fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
}

/* S = decay S + k u^T. As in a log's entry, u follows k. */
static void update(float *state, const delta_job *job, float decay, const float *k)
{
    int32_t height = job->op->delta.key_size, width = job->op->delta.value_size;
    for (int32_t r = 0; r < height; r++)
        job->cpu->kernels->blend(state + (size_t)r * width, decay, &k[r], k + height, 1, width);
}

/* Returns the token's decay, and leaves its q, k and u at the start of `scratch`. */
static float take_token(float *state, const delta_job *job, const delta_run *run, int32_t head,
                        int32_t position, float *scratch)
{
    const mr_delta_op *op = &job->op->delta;
    const mr_cpu_kernels *kernels = job->cpu->kernels;
    int32_t height = op->key_size, width = op->value_size, n_keys = op->n_key_heads * height;
    int32_t key_column = head / (op->n_value_heads / op->n_key_heads) * height;
    float *q = scratch, *k = q + height, *v = k + height, *y = v + width, *x = y + width, a, b;
    convolve(q, x, job, run, position, key_column, height);
    convolve(k, x, job, run, position, n_keys + key_column, height);
    convolve(v, x, job, run, position, 2 * n_keys + head * width, width);
    scale_to_length(q, height, 1 / sqrtf((float)height));
    scale_to_length(k, height, 1);
    read_input(&a, job, run, position, op->a_column + head, 1);
    read_input(&b, job, run, position, op->b_column + head, 1);
    float decay = expf(op->decay[head] * softplus(a + op->a_bias[head])), beta = mr_sigmoid(b);

    memset(y, 0, width * sizeof *y);
    kernels->blend(y, 1, k, state, height, width);
    for (int32_t c = 0; c < width; c++) v[c] = beta * (v[c] - decay * y[c]);
    update(state, job, decay, k);
    memset(y, 0, width * sizeof *y);
    kernels->blend(y, 1, q, state, height, width);

    mr_apply_norm(y, width, &op->norm);
    read_input(x, job, run, position, op->z_column + head * width, width);
    for (int32_t c = 0; c < width; c++) y[c] = mr_apply_glu(MR_GLU_SILU, x[c], y[c]);
    mr_write_values(job->operands->dst, &job->op->dst, run->first_token + position - run->start,
                    (size_t)head * width, y, width);
    return decay;
}

/* ---- Logs ------------------------------------------------------------------------------------ */

/* The entries of a head's old log that come before the run. */
static int32_t count_entries(const mr_delta_op *op, const delta_run *run, int32_t head)
{
    if (!run->from) return 0;
    uint32_t base;
    memcpy(&base, run->from + mr_delta_log(op, head), sizeof base);
    uint32_t count = (uint32_t)run->start - base;
    return count <= (uint32_t)mr_delta_log_capacity(op) ? (int32_t)count : 0;
}

static void write_entry(float *log, const mr_delta_op *op, int32_t entry, float decay,
                        const float *k)
{
    log[MR_DELTA_LOG_BASES + entry] = decay;
    memmove(log + mr_delta_log_entry(op, entry), k, (op->key_size + op->value_size) * sizeof *k);
}

/* Writes a head's S, which has taken every token before `base`. */
static void write_matrix(float *to, const mr_delta_op *op, int32_t head, const float *state,
                         int32_t base)
{
    size_t size = (size_t)op->key_size * op->value_size;
    memcpy(to + head * size, state, size * sizeof *state);
    for (int32_t i = 0; i < MR_DELTA_LOG_BASES; i++)
        memcpy(to + mr_delta_log(op, head) + i, &base, sizeof base);
}

/* ---- Running --------------------------------------------------------------------------------- */

/* Works on a copy of the head's matrix, which stays in cache and which padding does not share. */
static void run_head(void *context, size_t index, int worker)
{
    const delta_job *job = context;
    const mr_delta_op *op = &job->op->delta;
    const mr_round *round = &job->batch->round;
    delta_run run = find_run(job, (int32_t)(index / op->n_value_heads));
    int32_t head = (int32_t)(index % op->n_value_heads), n_old = count_entries(op, &run, head);
    size_t size = (size_t)op->key_size * op->value_size, log = mr_delta_log(op, head);
    float *state = mr_cpu_worker_scratch(job->cpu, worker), *scratch = state + size;
    if (run.from)
        memcpy(state, run.from + head * size, size * sizeof *state);
    else
        memset(state, 0, size * sizeof *state);

    /* The new S stands before `base`, and the tokens from there on go to the new log. */
    int32_t base = round->n_tokens ? run.start - MR_MIN(round->first_draft, n_old) : run.end;
    for (int32_t entry = 0, position = run.start - n_old; position < run.end; entry++, position++) {
        if (position == base) write_matrix(run.to, op, head, state, base);
        const float *k = scratch + op->key_size;
        float decay;
        if (entry < n_old) {
            decay = run.from[log + MR_DELTA_LOG_BASES + entry];
            k = run.from + log + mr_delta_log_entry(op, entry);
            update(state, job, decay, k);
        } else {
            decay = take_token(state, job, &run, head, position, scratch);
        }
        if (position >= base) write_entry(run.to + log, op, position - base, decay, k);
    }
    if (base == run.end) write_matrix(run.to, op, head, state, base);
}

static mr_cpu_scratch_size scratch_size(const mr_op *op, const mr_limits *limits)
{
    (void)limits;
    size_t height = op->delta.key_size, width = op->delta.value_size;
    return (mr_cpu_scratch_size){.per_worker = height * width + 3 * (height + width)};
}

static void run_delta(mr_cpu *cpu, const mr_op *op, const mr_operands *operands,
                      const mr_batch *batch)
{
    const mr_delta_op *delta = &op->delta;
    const mr_round *round = &batch->round;
    assert(!round->n_tokens || round->first_draft + batch->longest_run <= delta->round_tokens);
    delta_job job = {cpu, op, operands, batch};
    mr_pool_run(cpu->pool, (size_t)batch->n_sequences * delta->n_value_heads, run_head, &job);
    for (int32_t s = 0; s < batch->n_sequences; s++) {
        delta_run run = find_run(&job, s);
        int32_t first_served = round->n_tokens ? run.start - round->first_draft : run.end;
        for (int32_t position = first_served - (delta->taps - 1); position < run.end; position++)
            read_input(run.to + mr_delta_history(delta, position), &job, &run, position, 0,
                       mr_delta_channels(delta));
    }
}

const mr_cpu_operator mr_cpu_delta_operator = {scratch_size, run_delta};
