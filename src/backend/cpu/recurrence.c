/* A round leaves S as it was at the round's start, and logs its tokens. Replaying an entry is the
 * very update that its token made, so rejected drafts change no bit of what follows. */
#include "backend/cpu/recurrence.h"

#include <assert.h>

static float *find_state(const mr_recurrent_job *job, int32_t index)
{
    const mr_cache_layout *cache = &job->shape.cache;
    return (float *)((char *)job->operands->cache + index * cache->page_bytes +
                     cache->layer_offset);
}

mr_cpu_run mr_cpu_find_run(const mr_recurrent_job *job, int32_t sequence)
{
    const mr_batch *batch = job->batch;
    int32_t first = batch->first_token[sequence], from = batch->old_states[sequence];
    return (mr_cpu_run){
        .first_token = first,
        .start = batch->positions[first],
        .end = batch->positions[first] + batch->first_token[sequence + 1] - first,
        .from = from == MR_SPARE_STATE ? NULL : find_state(job, from),
        .to = find_state(job, batch->new_states[sequence]),
    };
}

/* ---- The convolution ------------------------------------------------------------------------- */

void mr_cpu_read_input(float *x, const mr_recurrent_job *job, const mr_cpu_run *run,
                       int32_t position, int32_t channel, int32_t count)
{
    if (position >= run->start)
        job->read_channels(x, job, mr_token_at(run, position), channel, count);
    else if (run->from)
        memmove(x, run->from + mr_state_history(job->shape, position) + channel, count * sizeof *x);
    else
        memset(x, 0, count * sizeof *x);
}

void mr_cpu_convolve(float *y, float *x, const mr_recurrent_job *job, const mr_cpu_run *run,
                     int32_t position, int32_t channel, int32_t count)
{
    int32_t taps = job->shape.taps;
    const float *weights = job->weights + (size_t)channel * taps;
    for (int32_t c = 0; c < count; c++) y[c] = job->bias ? job->bias[channel + c] : 0;
    for (int32_t tap = 0; tap < taps; tap++) {
        mr_cpu_read_input(x, job, run, position - (taps - 1) + tap, channel, count);
        for (int32_t c = 0; c < count; c++) y[c] += weights[c * taps + tap] * x[c];
    }
}

static void write_history(const mr_recurrent_job *job, const mr_cpu_run *run)
{
    const mr_round *round = &job->batch->round;
    int32_t first_served = round->n_tokens ? run->start - round->first_draft : run->end;
    for (int32_t position = first_served - (job->shape.taps - 1); position < run->end; position++)
        mr_cpu_read_input(run->to + mr_state_history(job->shape, position), job, run, position, 0,
                          job->shape.channels);
}

/* ---- Matrices and their logs ----------------------------------------------------------------- */

void mr_cpu_update_matrix(float *state, const mr_recurrent_job *job, float decay, const float *k)
{
    int32_t height = job->shape.key_size, width = job->shape.value_size;
    for (int32_t r = 0; r < height; r++)
        job->cpu->kernels->blend(state + (size_t)r * width, decay, &k[r], k + height, 1, width);
}

void mr_cpu_multiply_matrix(float *y, const mr_recurrent_job *job, const float *state,
                            const float *x)
{
    memset(y, 0, job->shape.value_size * sizeof *y);
    job->cpu->kernels->blend(y, 1, x, state, job->shape.key_size, job->shape.value_size);
}

/* The entries of a head's old log that come before the run. */
static int32_t count_entries(mr_recurrence shape, const mr_cpu_run *run, int32_t head)
{
    if (!run->from) return 0;
    uint32_t base;
    memcpy(&base, run->from + mr_state_log(shape, head), sizeof base);
    uint32_t count = (uint32_t)run->start - base;
    return count <= (uint32_t)mr_log_capacity(shape) ? (int32_t)count : 0;
}

static void write_entry(float *log, mr_recurrence shape, int32_t entry, float decay, const float *k)
{
    log[MR_LOG_BASES + entry] = decay;
    memmove(log + mr_log_entry(shape, entry), k, (shape.key_size + shape.value_size) * sizeof *k);
}

/* Writes a head's S, which has taken every token before `base`. */
static void write_matrix(float *to, mr_recurrence shape, int32_t head, const float *state,
                         int32_t base)
{
    memcpy(to + mr_state_matrix(shape, head), state, mr_state_matrix(shape, 1) * sizeof *state);
    for (int32_t i = 0; i < MR_LOG_BASES; i++)
        memcpy(to + mr_state_log(shape, head) + i, &base, sizeof base);
}

/* Works on a copy of the head's matrix, which stays in cache and which padding does not share. */
static void run_head(void *context, size_t index, int worker)
{
    const mr_recurrent_job *job = context;
    const mr_recurrence shape = job->shape;
    const mr_round *round = &job->batch->round;
    mr_cpu_run run = mr_cpu_find_run(job, (int32_t)(index / shape.n_heads));
    int32_t head = (int32_t)(index % shape.n_heads), n_old = count_entries(shape, &run, head);
    size_t size = mr_state_matrix(shape, 1), log = mr_state_log(shape, head);
    float *state = mr_cpu_worker_scratch(job->cpu, worker), *scratch = state + size;
    if (run.from)
        memcpy(state, run.from + head * size, size * sizeof *state);
    else
        memset(state, 0, size * sizeof *state);

    /* The new S stands before `base`, and the tokens from there on go to the new log. */
    int32_t base = round->n_tokens ? run.start - MR_MIN(round->first_draft, n_old) : run.end;
    for (int32_t entry = 0, position = run.start - n_old; position < run.end; entry++, position++) {
        if (position == base) write_matrix(run.to, shape, head, state, base);
        const float *k = scratch;
        float decay;
        if (entry < n_old) {
            decay = run.from[log + MR_LOG_BASES + entry];
            k = run.from + log + mr_log_entry(shape, entry);
            mr_cpu_update_matrix(state, job, decay, k);
        } else {
            decay = job->take_token(state, job, &run, head, position, scratch);
        }
        if (position >= base) write_entry(run.to + log, shape, position - base, decay, k);
    }
    if (base == run.end) write_matrix(run.to, shape, head, state, base);
}

/* ---- Running --------------------------------------------------------------------------------- */

size_t mr_cpu_head_scratch(mr_recurrence shape)
{
    return mr_state_matrix(shape, 1) + 3 * (size_t)(shape.key_size + shape.value_size);
}

void mr_cpu_run_recurrence(mr_recurrent_job *job)
{
    const mr_batch *batch = job->batch;
    assert(!batch->round.n_tokens ||
           batch->round.first_draft + batch->longest_run <= job->shape.round_tokens);
    mr_pool_run(job->cpu->pool, (size_t)batch->n_sequences * job->shape.n_heads, run_head, job);
    for (int32_t s = 0; s < batch->n_sequences; s++) {
        mr_cpu_run run = mr_cpu_find_run(job, s);
        write_history(job, &run);
    }
}
