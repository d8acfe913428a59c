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

/* Block-sparse attention. Positions form blocks of `block_tokens`. Of the blocks that are complete
 * with it, a token sees only `top_k`; and it sees all the positions after them. */
typedef struct mr_sparsity {
    int32_t block_tokens, top_k; /* both 0 if attention is dense */
    int32_t column; /* where an mr_indexer_op left its choice in the rows of the queries */
} mr_sparsity;

/* The most positions that a token sees. Up to a context of so many, attention is dense. */
static inline int32_t mr_most_attended(mr_sparsity sparsity)
{
    return (sparsity.top_k + 1) * sparsity.block_tokens - 1;
}

/* Causal attention over a paged KV cache, with GQA: consecutive query heads share a KV head. The
 * sources are Q, K and V, whose rows have the same width. Each head is first normed, and those of Q
 * and K are rotated; K and V are then written to the cache. */
typedef struct mr_attention_op {
    int32_t n_heads; /* 0 only writes the cache */
    int32_t n_kv_heads, head_size;
    mr_output_gates gates;
    mr_rmsnorm query_norm, key_norm, value_norm;
    mr_rope rope;
    const float *sinks; /* [n_heads] or NULL: one more score for the softmax, with no value */
    mr_query_scaling query_scaling;
    float scale;          /* multiplies the scores */
    float cap;            /* soft-capping, if not 0: a scaled score s becomes cap * tanh(s / cap) */
    int32_t window;       /* sliding: position p sees p - window + 1 to p; 0 sees everything */
    mr_sparsity sparsity; /* excludes a window, and the drafters' flags below */
    int32_t round_tokens; /* the most that a sequence has in a round, or 0 */
    bool reads_only;      /* there is no K or V: the cache already holds them */
    bool chunked; /* the window does not slide, but starts at the last multiple of its size */
    /* These three are for drafters, which attend only in rounds, and only from position 1 on. A
     * token that sees no position gives zeros. */
    bool skips_first;   /* position 0 is never seen */
    bool skips_own;     /* with `reads_only`: a token sees only the positions before its own */
    bool bidirectional; /* a token also sees the later ones of its run, at distances below window */
    mr_cache_layout cache;
} mr_attention_op;

/* From one query head to the next. */
static inline int32_t mr_query_pitch(const mr_attention_op *op)
{
    return op->gates.function && !op->gates.column ? 2 * op->head_size : op->head_size;
}

static inline mr_cost mr_attention_cost(const mr_attention_op *op, const mr_step_shape *shape)
{
    size_t each = 2 * mr_float_size(op->cache.type) * op->n_kv_heads * op->head_size;
    int64_t n_read = shape->n_attended;
    if (op->sparsity.top_k)
        n_read = MR_MIN(n_read, (int64_t)shape->n_tokens * mr_most_attended(op->sparsity));
    return (mr_cost){.gathered = n_read * each, .unread = (shape->n_attended - n_read) * each};
}

/* The first position that a token may attend to. */
static inline int32_t mr_window_start(int32_t position, int32_t window)
{
    return window ? MR_MAX(position - window + 1, 0) : 0;
}
