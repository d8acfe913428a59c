/* Softmax attention. */
#pragma once

#include "program/operators/common.h"

/* Causal attention over a paged KV cache, with GQA: consecutive query heads share a KV head. The
 * sources are Q, K and V, whose rows have the same width. Each head is first normed, and those of Q
 * and K are rotated; K and V are then written to the cache. */
typedef struct mr_attention_op {
    int32_t n_heads; /* 0 only writes the cache */
    int32_t n_kv_heads, head_size;
    bool reads_only; /* there is no K or V: the cache already holds them */
    /* Each query head is followed by head_size gates, whose sigmoid multiplies its output. */
    bool gated;
    mr_rmsnorm query_norm, key_norm, value_norm;
    mr_rope rope;
    float scale;        /* multiplies the scores */
    float cap;          /* soft-capping, if not 0: a scaled score s becomes cap * tanh(s / cap) */
    const float *sinks; /* [n_heads] or NULL: one more score for the softmax, with no value */
    int32_t window;     /* sliding: position p sees p - window + 1 to p; 0 sees everything */
    /* These three are for drafters, which attend only in rounds, and only from position 1 on. A
     * token that sees no position gives zeros. */
    bool skips_first;   /* position 0 is never seen */
    bool skips_own;     /* with `reads_only`: a token sees only the positions before its own */
    bool bidirectional; /* a token also sees the later ones of its run, at distances below window */
    int32_t round_tokens; /* the most that a sequence has in a round, or 0 */
    mr_cache_layout cache;
} mr_attention_op;

/* The first position that a token attends to. */
static inline int32_t mr_window_start(int32_t position, int32_t window)
{
    return window ? MR_MAX(position - window + 1, 0) : 0;
}
