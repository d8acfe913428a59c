/* What the operators with a recurrent state (mr_recurrence) share: the convolution, the walk
 * through a run's tokens, and the upkeep of the state. */
#pragma once

#include "backend/cpu/cpu.h"

/* A sequence's part in the step. */
typedef struct mr_cpu_run {
    int32_t first_token, start, end; /* the last two are positions */
    const float *from;               /* NULL for zeros */
    float *to;                       /* perhaps the same */
} mr_cpu_run;

typedef struct mr_recurrent_job {
    mr_cpu *cpu;
    const mr_op *op;
    const mr_operands *operands;
    const mr_batch *batch;
    mr_recurrence shape;
    const float *weights, *bias; /* of the convolution; the bias may be NULL */
    /* Reads some of a token's inputs to the convolution. */
    void (*read_channels)(float *x, const struct mr_recurrent_job *job, int32_t token,
                          int32_t channel, int32_t count);
    /* Takes a head's S through one token. Returns the decay, and leaves k and u at the start of
     * `scratch`, which has room for three of each. */
    float (*take_token)(float *state, const struct mr_recurrent_job *job, const mr_cpu_run *run,
                        int32_t head, int32_t position, float *scratch);
} mr_recurrent_job;

mr_cpu_run mr_cpu_find_run(const mr_recurrent_job *job, int32_t sequence);

static inline int32_t mr_token_at(const mr_cpu_run *run, int32_t position)
{
    return run->first_token + position - run->start;
}

/* Part of the convolution's input at a position, which may lie before the run. */
void mr_cpu_read_input(float *x, const mr_recurrent_job *job, const mr_cpu_run *run,
                       int32_t position, int32_t channel, int32_t count);

/* Convolves `count` channels at a position. `x` is scratch for as many. */
void mr_cpu_convolve(float *y, float *x, const mr_recurrent_job *job, const mr_cpu_run *run,
                     int32_t position, int32_t channel, int32_t count);

/* S = decay S + k u^T. As in a log's entry, u follows k. */
void mr_cpu_update_matrix(float *state, const mr_recurrent_job *job, float decay, const float *k);

/* y = S^T x. */
void mr_cpu_multiply_matrix(float *y, const mr_recurrent_job *job, const float *state,
                            const float *x);

/* The floats of scratch that each worker needs for mr_cpu_run_recurrence(). */
size_t mr_cpu_head_scratch(mr_recurrence shape);

/* Takes every head through its run, and leaves the new states. The old ones may then be gone. */
void mr_cpu_run_recurrence(mr_recurrent_job *job);
