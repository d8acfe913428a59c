/* The gated delta rule. */
#pragma once

#include "program/operators/common.h"

/* The linear attention of Gated DeltaNet. A row of src[0] starts with q | k | v, which pass a
 * causal depthwise convolution and then SiLU. Each head of q and k is divided by
 * sqrt(sum of squares + 1e-6), and q by sqrt(key_size) too. Consecutive value heads share a key
 * head. For each value head, with its f32 state S[key_size][value_size], beta = sigmoid(b) and
 * g = decay * softplus(a + a_bias):
 *
 *   S *= exp(g);  S += beta k (v - S^T k)^T;  dst = norm(S^T q) * silu(z)
 *
 * A sequence's recurrent state is S and the last taps - 1 inputs of the convolution. A run of a
 * round (mr_round) leaves a state that serves every position from the round's start to the run's
 * end. The next run, of any kind, picks one by where it starts, so rejected drafts need no undoing.
 */
typedef struct mr_delta_op {
    int32_t n_key_heads, n_value_heads, key_size, value_size, taps;
    int32_t z_column, a_column, b_column; /* where they start in a row of src[0] */
    int32_t round_tokens;                 /* the most that a sequence has in a round, or 0 */
    const float *convolution;             /* [channels][taps]; the last tap is the token's own */
    const float *decay, *a_bias;          /* [n_value_heads]; the decay is negative */
    mr_rmsnorm norm;                      /* over a value head */
    mr_cache_layout cache;                /* a slice of mr_delta_state_bytes() in each state */
} mr_delta_op;

static inline int32_t mr_delta_channels(const mr_delta_op *op)
{
    return 2 * op->n_key_heads * op->key_size + op->n_value_heads * op->value_size;
}

/* A layer's state has three parts, whose offsets below are in floats:
 *
 *   each value head's S, as it was before the position that its log calls the base
 *   a ring buffer of the convolution's inputs, [rows][channels]
 *   each value head's log of the tokens from the base on [ReplaySSM]
 *
 * The ring holds a whole round beside what the convolution looks back on, so a round or a single
 * token overwrites nothing that another head has yet to read. */
static inline int32_t mr_delta_ring_rows(const mr_delta_op *op)
{
    return op->taps - 1 + MR_MAX(op->round_tokens, 1);
}

/* The convolution's input at a position, which may be as low as minus the ring's rows. */
static inline size_t mr_delta_history(const mr_delta_op *op, int32_t position)
{
    size_t matrices = (size_t)op->n_value_heads * op->key_size * op->value_size;
    int32_t rows = mr_delta_ring_rows(op);
    return matrices + (size_t)((position + rows) % rows) * mr_delta_channels(op);
}

/* A log is MR_DELTA_LOG_BASES copies of the base, as int32_t; then each entry's decay; and then
 * each entry's k[key_size] and u[value_size]. An entry stands for S = decay S + k u^T, and a run
 * replays the first start - base of them. A state of random bytes, as in a profile, has no valid
 * base, so that count is always checked. */
#define MR_DELTA_LOG_BASES 8 /* on a GPU, each 16 columns of S have their own copy */
#define MR_DELTA_LOG_PERIOD                                                                        \
    8 /* a GPU's decode writes S once in so many tokens, and logs the rest */

static inline int32_t mr_delta_log_capacity(const mr_delta_op *op)
{
    return MR_MAX(op->round_tokens, MR_DELTA_LOG_PERIOD - 1);
}

/* An entry's k, from the start of its log. */
static inline size_t mr_delta_log_entry(const mr_delta_op *op, int32_t entry)
{
    return MR_DELTA_LOG_BASES + MR_ROUND_UP(mr_delta_log_capacity(op), 8) +
           (size_t)entry * (op->key_size + op->value_size);
}

static inline size_t mr_delta_log(const mr_delta_op *op, int32_t head)
{
    return mr_delta_history(op, 0) + (size_t)mr_delta_ring_rows(op) * mr_delta_channels(op) +
           head * mr_delta_log_entry(op, mr_delta_log_capacity(op));
}

static inline size_t mr_delta_state_bytes(const mr_delta_op *op)
{
    return MR_ROUND_UP(mr_delta_log(op, op->n_value_heads) * sizeof(float), 256);
}
