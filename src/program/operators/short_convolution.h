/* LFM2's gated short convolution. */
#pragma once

#include "program/operators/recurrence.h"

/* A row of src[0] is B | C | x, each of `channels`. With a causal depthwise convolution and no
 * activation, dst = C * (convolve(B * x) + bias). */
typedef struct mr_short_convolution_op {
    int32_t channels, taps;
    int32_t round_tokens; /* as in mr_recurrence */
    const float *weights; /* [channels][taps]; the last tap is the token's own */
    const float *bias;    /* [channels], or NULL */
    mr_cache_layout cache;
} mr_short_convolution_op;

static inline mr_recurrence mr_short_convolution_recurrence(const mr_short_convolution_op *op)
{
    return (mr_recurrence){op->channels, op->taps, op->round_tokens, .cache = op->cache};
}

static inline size_t mr_short_convolution_gathered(const mr_short_convolution_op *op,
                                                   const mr_step_shape *shape)
{
    return mr_recurrence_gathered(mr_short_convolution_recurrence(op), shape);
}
