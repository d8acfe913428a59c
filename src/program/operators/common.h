/* What the descriptions of several operators use. */
#pragma once

#include <math.h>

#include "checkpoint/weight.h"

#define MR_MAX_PARTS 6
#define MR_MAX_SRC 3

/* The most drafts that a round of speculation verifies for one sequence. */
#define MR_MAX_DRAFTS 15

/* The most ranks of an engine, over all its pipeline stages. */
#define MR_MAX_RANKS 64

/* RMSNorm over a row or a head: y = x / sqrt(mean(x * x) + epsilon) * weight. */
typedef struct mr_rmsnorm {
    const float *weight; /* NULL: there is no norm */
    float epsilon;
} mr_rmsnorm;

/* A gated linear unit: act(gate) * up. */
typedef enum mr_glu {
    MR_GLU_SILU,      /* SwiGLU */
    MR_GLU_GELU_TANH, /* GeGLU */
    MR_GLU_CLAMPED,   /* gpt-oss's: g sigmoid(1.702 g) (u + 1); g = min(gate, 7), u = up in +-7 */
    MR_GLU_RELU2,     /* Nemotron's, which has no gate: relu(up)^2 */
} mr_glu;

/* What a GEMM does with its result y. */
typedef enum mr_epilogue {
    MR_EPILOGUE_STORE, /* dst = y */
    MR_EPILOGUE_ADD,   /* dst += y, the residual add; dst is f32 */
    MR_EPILOGUE_GLU,   /* dst = glu(y of the first part, y of the second); not MR_GLU_RELU2 */
    MR_EPILOGUE_RELU2, /* dst = relu(y)^2 */
} mr_epilogue;

#define MR_DEFAULT_BLOCK_SIZE 16

/* Where a layer keeps its KV cache or recurrent state: in the same slice of every page of a pool.
 * For attention the slice is [keys, values][n_kv_heads][block_size][head_size]. */
typedef struct mr_cache_layout {
    int32_t pool; /* a cache group, or MR_STATE_POOL */
    mr_float_type type;
    int32_t block_size;                     /* tokens in a KV page */
    size_t page_bytes;                      /* from one page to the next; a multiple of 16 */
    size_t layer_offset;                    /* of the slice in a page; a multiple of 16 */
    const float *key_scales, *value_scales; /* E4M3 only, [n_kv_heads]: stored = value / scale */
} mr_cache_layout;

/* RoPE: rotates pair j of a head by the angle (float)position * frequencies[j]. The pair is
 * elements j and j + width / 2, as in rotate-half, or else the neighbours 2j and 2j + 1. */
typedef struct mr_rope {
    int32_t width; /* 0 for none; the rest of the head passes through */
    const float *frequencies;
    float gain; /* multiplies the cosine and the sine, as YaRN's attention factor does */
    bool pairs_neighbours;
} mr_rope;

/* Multiplies the query at position p by 1 + strength * ln(1 + floor((p + offset) / period)), which
 * keeps attention sharp in a long context. A strength of 0 is none. */
typedef struct mr_query_scaling {
    float strength;
    int32_t period, offset;
} mr_query_scaling;

static inline float mr_query_factor(mr_query_scaling scaling, int32_t position)
{
    int32_t periods = scaling.strength != 0 ? (position + scaling.offset) / scaling.period : 0;
    return 1 + scaling.strength * log1pf((float)periods);
}

/* A field of an operator that points to an array of `count` weights of one shape and format. */
typedef struct mr_weight_field {
    const mr_weight *const *weights;
    int32_t count;
} mr_weight_field;

/* The size of a step, as far as an operator's cost depends on it. */
typedef struct mr_step_shape {
    int32_t n_tokens, n_sequences;
    int64_t n_attended; /* cached tokens within the operator's window, over all sequences */
    bool on_gpu;
} mr_step_shape;

/* The bytes that an operator must move in a step, without activations and a device's padding. */
typedef struct mr_cost {
    size_t matrices; /* for MoE, those that even routing is expected to reach */
    size_t gathered; /* KV cache, embedding rows, or recurrent state both read and written */
    size_t unread;   /* what it has cached for the attended tokens, and yet need not read */
} mr_cost;
