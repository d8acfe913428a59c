/* Softmax attention. */
#pragma once

#include "program/operators/common.h"

typedef enum mr_gate_function { MR_GATE_NONE, MR_GATE_SIGMOID, MR_GATE_SOFTPLUS } mr_gate_function;

/* Gates, whose function multiplies the attention's output. They lie in the rows of the queries. */
typedef struct mr_output_gates {
    mr_gate_function function;
    bool per_head;  /* a head has one, and not one for each element */
    int32_t column; /* where the first head's start; or 0, if each head's follow its query */
} mr_output_gates;

/* Causal attention over a paged KV cache, with GQA: consecutive query heads share a KV head. The
 * sources are Q, K and V, whose rows have the same width. Each head is first normed, and those of Q
 * and K are rotated; K and V are then written to the cache. */
typedef struct mr_attention_op {
    int32_t n_heads; /* 0 only writes the cache */
    int32_t n_kv_heads, head_size;
    bool reads_only; /* there is no K or V: the cache already holds them */
    mr_output_gates gates;
    mr_rmsnorm query_norm, key_norm, value_norm;
    mr_rope rope;
    mr_query_scaling query_scaling;
    float scale;        /* multiplies the scores */
    float cap;          /* soft-capping, if not 0: a scaled score s becomes cap * tanh(s / cap) */
    const float *sinks; /* [n_heads] or NULL: one more score for the softmax, with no value */
    int32_t window;     /* sliding: position p sees p - window + 1 to p; 0 sees everything */
    bool chunked;       /* the window does not slide, but starts at the last multiple of its size */
    /* These three are for drafters, which attend only in rounds, and only from position 1 on. A
     * token that sees no position gives zeros. */
    bool skips_first;   /* position 0 is never seen */
    bool skips_own;     /* with `reads_only`: a token sees only the positions before its own */
    bool bidirectional; /* a token also sees the later ones of its run, at distances below window */
    int32_t round_tokens; /* the most that a sequence has in a round, or 0 */
    mr_cache_layout cache;
} mr_attention_op;

/* From one query head to the next. */
static inline int32_t mr_query_pitch(const mr_attention_op *op)
{
    return op->gates.function && !op->gates.column ? 2 * op->head_size : op->head_size;
}

/* The first position that a token may attend to. */
static inline int32_t mr_window_start(int32_t position, int32_t window)
{
    return window ? MR_MAX(position - window + 1, 0) : 0;
}
