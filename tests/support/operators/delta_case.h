/* Gated delta rules with random weights, their inputs, and their states. */
#pragma once

#include "trial.h"

typedef struct delta_shape {
    int32_t key_heads, value_heads, key_size, value_size;
    int32_t round_tokens;
    float decay;  /* typical; 0 spreads the heads from 0.001 to 10 */
    int32_t taps; /* 0 for 4 */
    int32_t gap;  /* columns before z, which can leave rows unaligned */
    bool f16;
    bool alike; /* tokens are nearly the same, which makes a chunk's equations hardest */
} delta_shape;

mr_op make_delta_op(trial *t, const delta_shape *shape);

/* Rows of the operator's source, in its type. */
void *random_delta_rows(trial *t, const delta_shape *shape, const mr_op *op, size_t n_rows);

float *delta_state_in(uint8_t *states, const mr_delta_op *op, int32_t index);

/* Every head's S as a run that starts at `position` finds it, with NaN where a log cannot serve
 * that position. */
float *delta_matrices_at(trial *t, const float *state, const mr_delta_op *op, int32_t position);
