/* The recurrent state that the gated delta rule, Mamba-2 and the short convolution all keep. */
#pragma once

#include "program/operators/common.h"

/* A causal depthwise convolution over some channels, and after it any number of heads. Each head
 * has an f32 matrix S[key_size][value_size], which a token updates as S = decay S + k u^T.
 *
 * A sequence's recurrent state is the matrices and the last taps - 1 inputs of the convolution. A
 * run of a round (mr_round) leaves a state that serves every position from the round's start to the
 * run's end. The next run, of any kind, picks one by where it starts, so rejected drafts need no
 * undoing. */
typedef struct mr_recurrence {
    int32_t channels, taps;
    int32_t round_tokens; /* the most that a sequence has in a round, or 0 */
    int32_t n_heads, key_size, value_size;
    mr_cache_layout cache; /* a slice of mr_state_bytes() in each state */
} mr_recurrence;

/* A layer's state has three parts, whose offsets below are in floats:
 *
 *   each head's S, as it was before the position that its log calls the base
 *   a ring buffer of the convolution's inputs, [rows][channels]
 *   each head's log of the tokens from the base on [ReplaySSM] */
static inline size_t mr_state_matrix(mr_recurrence r, int32_t head)
{
    return (size_t)head * r.key_size * r.value_size;
}

/* The ring holds a whole round beside what the convolution looks back on, so a round or a single
 * token overwrites nothing that another head has yet to read. */
static inline int32_t mr_ring_rows(mr_recurrence r)
{
    return r.taps - 1 + MR_MAX(r.round_tokens, 1);
}

/* The convolution's input at a position, which may be as low as minus the ring's rows. */
static inline size_t mr_state_history(mr_recurrence r, int32_t position)
{
    int32_t rows = mr_ring_rows(r);
    return mr_state_matrix(r, r.n_heads) + (size_t)((position + rows) % rows) * r.channels;
}

/* A log is MR_LOG_BASES copies of the base, as int32_t; then each entry's decay; and then each
 * entry's k[key_size] and u[value_size]. A run replays the first start - base entries. A state of
 * random bytes, as in a profile, has no valid base, so that count is always checked. */
#define MR_LOG_BASES 8  /* on a GPU, each 16 columns of S have their own copy */
#define MR_LOG_PERIOD 8 /* a GPU's decode writes S once in so many tokens, and logs the rest */

static inline int32_t mr_log_capacity(mr_recurrence r)
{
    return MR_MAX(r.round_tokens, MR_LOG_PERIOD - 1);
}

/* An entry's k, from the start of its log. */
static inline size_t mr_log_entry(mr_recurrence r, int32_t entry)
{
    return MR_LOG_BASES + MR_ROUND_UP(mr_log_capacity(r), 8) +
           (size_t)entry * (r.key_size + r.value_size);
}

static inline size_t mr_state_log(mr_recurrence r, int32_t head)
{
    return mr_state_history(r, 0) + (size_t)mr_ring_rows(r) * r.channels +
           head * mr_log_entry(r, mr_log_capacity(r));
}

static inline size_t mr_state_bytes(mr_recurrence r)
{
    return MR_ROUND_UP(mr_state_log(r, r.n_heads) * sizeof(float), 256);
}

/* As mr_cost.gathered: a step reads and writes the matrices, and the inputs that the convolution
 * looks back on. What a back end keeps besides is not counted. */
static inline size_t mr_recurrence_gathered(mr_recurrence r, const mr_step_shape *shape)
{
    size_t floats = mr_state_matrix(r, r.n_heads) + (size_t)(r.taps - 1) * r.channels;
    return 2 * floats * sizeof(float) * shape->n_sequences;
}
