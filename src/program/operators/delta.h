/* The gated delta rule. */
#pragma once

#include "program/operators/recurrence.h"

/* The linear attention of Gated DeltaNet. A row of src[0] starts with q | k | v, which pass a
 * causal depthwise convolution and then SiLU. Each head of q and k is divided by
 * sqrt(sum of squares + 1e-6), and q by sqrt(key_size) too. Consecutive value heads share a key
 * head. For each value head, with its f32 state S[key_size][value_size], beta = sigmoid(b) and
 * g = decay * softplus(a + a_bias):
 *
 *   S *= exp(g);  S += beta k (v - S^T k)^T;  dst = norm(S^T q) * silu(z) */
typedef struct mr_delta_op {
    int32_t n_key_heads, n_value_heads, key_size, value_size, taps;
    int32_t z_column, a_column, b_column; /* where they start in a row of src[0] */
    int32_t round_tokens;                 /* as in mr_recurrence */
    const float *convolution;             /* [channels][taps]; the last tap is the token's own */
    const float *decay, *a_bias;          /* [n_value_heads]; the decay is negative */
    mr_rmsnorm norm;                      /* over a value head */
    bool sigmoid_gate;                    /* sigmoid(z), in place of silu(z) */
    mr_cache_layout cache;
} mr_delta_op;

static inline int32_t mr_delta_channels(const mr_delta_op *op)
{
    return 2 * op->n_key_heads * op->key_size + op->n_value_heads * op->value_size;
}

static inline mr_recurrence mr_delta_recurrence(const mr_delta_op *op)
{
    return (mr_recurrence){
        mr_delta_channels(op), op->taps,       op->round_tokens, op->n_value_heads,
        op->key_size,          op->value_size, op->cache};
}
