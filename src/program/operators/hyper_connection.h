/* Hyper-connections: several residual streams, which each branch reads and adds to through gates.
 */
#pragma once

#include "program/operators/common.h"

/* How the last branch's output y reaches the streams. */
typedef enum mr_injection {
    MR_INJECT_NOTHING, /* they have it already */
    MR_INJECT_FIRST,   /* y is the embedding, and every stream starts as that */
    MR_INJECT_GATED,   /* X[s] += w[s] y */
} mr_injection;

/* Ends one branch and begins the next. src[0] is y, in f32. src[1], in f32 too, is updated in
 * place: a row has the n streams X, each as wide as y, and then their n weights w.
 *
 * After the injection, with N the streams each normed by itself:
 *
 *   dst = the mean over the streams of sigmoid(up silu(down N / n)) * N
 *   w = 2 sigmoid(inject N / n)
 *
 * Without `inject`, w is left alone. Without any matrix there is only the injection, and no dst. */
typedef struct mr_hyper_connection_op {
    int32_t n_streams;
    mr_injection injection;
    mr_rmsnorm norm; /* with weights for all the streams */
    const mr_weight *down, *up, *inject;
    bool quantize_input, repeatable; /* as in mr_linear_op */
} mr_hyper_connection_op;

/* The columns of a row of streams, which is a whole number of vectors if a stream is. */
static inline int32_t mr_streams_pitch(int32_t n_streams, int32_t width)
{
    return n_streams * width + MR_ROUND_UP(n_streams, 8);
}

static inline int32_t mr_hyper_connection_weights(mr_weight_field *fields,
                                                  const mr_hyper_connection_op *op)
{
    fields[0] = (mr_weight_field){&op->down, 1};
    fields[1] = (mr_weight_field){&op->up, 1};
    fields[2] = (mr_weight_field){&op->inject, 1};
    return op->inject ? 3 : op->down ? 2 : 0;
}
