/* Mamba-2. */
#pragma once

#include "program/operators/recurrence.h"

/* A row of src[0] is z | x | B | C | dt. z and x have a head each, B and C a vector of state_size
 * for each group of consecutive heads, and dt a number for each head. x | B | C pass a causal
 * depthwise convolution, with a bias, and then SiLU. For each head, with its f32 state
 * S[state_size][head_size] and step = softplus(dt + dt_bias), clamped to its limits:
 *
 *   S = exp(decay step) S + step B x^T;  y = S^T C + skip x;  dst = norm(y * silu(z))
 *
 * That is the gated delta rule without its correction term, with C, B and x as q, k and v. */
typedef struct mr_mamba_op {
    int32_t n_groups, n_heads, state_size, head_size, taps;
    int32_t round_tokens; /* as in mr_recurrence */
    float least_step, most_step;
    const float *convolution;            /* [channels][taps]; the last tap is the token's own */
    const float *convolution_bias;       /* [channels] */
    const float *decay, *dt_bias, *skip; /* [n_heads]; A, which is negative, dt_bias and D */
    /* The norm is over each norm_width columns, which are whole heads. Its weight is as long as a
     * row of dst, or NULL. */
    mr_rmsnorm norm;
    int32_t norm_width;
    mr_cache_layout cache;
} mr_mamba_op;

/* Of z, of x and of dst. */
static inline int32_t mr_mamba_width(const mr_mamba_op *op)
{
    return op->n_heads * op->head_size;
}

static inline int32_t mr_mamba_channels(const mr_mamba_op *op)
{
    return mr_mamba_width(op) + 2 * op->n_groups * op->state_size;
}

static inline int32_t mr_mamba_dt_column(const mr_mamba_op *op)
{
    return mr_mamba_width(op) + mr_mamba_channels(op);
}

static inline mr_recurrence mr_mamba_recurrence(const mr_mamba_op *op)
{
    return (mr_recurrence){mr_mamba_channels(op), op->taps,      op->round_tokens, op->n_heads,
                           op->state_size,        op->head_size, op->cache};
}

static inline size_t mr_mamba_gathered(const mr_mamba_op *op, const mr_step_shape *shape)
{
    return mr_recurrence_gathered(mr_mamba_recurrence(op), shape);
}
