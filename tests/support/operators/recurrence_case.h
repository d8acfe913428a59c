/* Operators with a recurrent state and random weights, their inputs, and their states. */
#pragma once

#include "trial.h"

typedef enum recurrent_rule { GATED_DELTA, MAMBA, SHORT_CONVOLUTION } recurrent_rule;

/* Mamba's groups, heads, state size and head size go by the delta rule's names. A short convolution
 * has only `channels`. */
typedef struct recurrent_shape {
    int32_t key_heads, value_heads, key_size, value_size;
    recurrent_rule rule;
    int32_t channels;
    int32_t round_tokens;
    float decay;         /* typical; 0 spreads the heads from 0.001 to 10 */
    int32_t taps;        /* 0 for 4 */
    int32_t gap;         /* columns before the delta rule's z, which can leave rows unaligned */
    int32_t norm_groups; /* Mamba's; 0 for no norm */
    bool f16;
    bool alike;   /* tokens are nearly the same, which makes a chunk's equations hardest */
    bool clamped; /* Mamba's steps meet both their limits */
    bool biased;  /* a short convolution */
    bool sigmoid_gate;
} recurrent_shape;

mr_op make_recurrent_op(trial *t, const recurrent_shape *shape);
mr_recurrence recurrence_of(const mr_op *op);

/* The same operator with no room for rounds. */
mr_op without_rounds(mr_op op);

/* Rows of the operator's source, in its type. */
void *random_recurrent_rows(trial *t, const recurrent_shape *shape, const mr_op *op, size_t n_rows);

float *state_in(uint8_t *states, mr_recurrence r, int32_t index);

/* Every head's S as a run that starts at `position` finds it, with NaN where a log cannot serve
 * that position. */
float *matrices_at(trial *t, const float *state, mr_recurrence r, int32_t position);
