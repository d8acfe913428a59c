/* N-gram embeddings: rows of a vast table, found by hashing the last few tokens, and gated into the
 * residual streams. */
#pragma once

#include "checkpoint/host_table.h"
#include "program/operators/recurrence.h"

#define MR_MAX_NGRAM 8

/* A hash head has the table's rows from `first_row` on, and hashes so many tokens. */
typedef struct mr_ngram_head {
    int64_t first_row, n_rows;
    int32_t n_tokens;
} mr_ngram_head;

/* A row of dst is each head's row of the table, side by side. It has no source. With t[0] the token
 * and t[i] the one i places before, a head takes its row number
 *
 *   (t[0] multipliers[0] xor t[1] multipliers[1] xor ...) mod n_rows
 *
 * An earlier token reads as `end_token` if it lies before the start, or before an end token other
 * than t[0]. The state holds the last tokens, each as the float of its id plus one. */
typedef struct mr_ngram_embed_op {
    int32_t ngram_size, n_heads, end_token;
    int32_t round_tokens; /* as in mr_recurrence */
    uint64_t multipliers[MR_MAX_NGRAM];
    const mr_ngram_head *heads;
    mr_host_table table;
    mr_cache_layout cache;
} mr_ngram_embed_op;

static inline mr_recurrence mr_ngram_embed_recurrence(const mr_ngram_embed_op *op)
{
    return (mr_recurrence){1, op->ngram_size, op->round_tokens, .cache = op->cache};
}

/* A row of src[0] is a key for each stream and then one value, all of `width`. dst is the streams X
 * of mr_hyper_connection_op. Each norm is over one stream, with weights for all. For each stream:
 *
 *   a = key_norm(key) . query_norm(X) / sqrt(width)
 *   u = sigmoid(sign(a) sqrt(max(|a|, 1e-6))) value
 *   X += u + silu(convolve(convolution_norm(u)))
 *
 * The convolution is causal and depthwise, and its taps lie `dilation` positions apart. */
typedef struct mr_ngram_gate_op {
    int32_t n_streams, width, taps, dilation;
    int32_t round_tokens; /* as in mr_recurrence */
    mr_rmsnorm key_norm, query_norm, convolution_norm;
    const float *convolution; /* [n_streams * width][taps]; the last tap is the token's own */
    mr_cache_layout cache;
} mr_ngram_gate_op;

/* The state is that of a convolution with a tap at every position of this one's span. */
static inline mr_recurrence mr_ngram_gate_recurrence(const mr_ngram_gate_op *op)
{
    return (mr_recurrence){op->n_streams * op->width, (op->taps - 1) * op->dilation + 1,
                           op->round_tokens, .cache = op->cache};
}
