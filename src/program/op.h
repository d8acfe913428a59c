/* What the operators compute, whatever the device. A description points into host memory, which
 * outlives everything prepared from it. All sums are f32. */
#pragma once

#include "checkpoint/weight.h"

#define MR_MAX_PARTS 4

/* y = x / sqrt(mean(x * x) + epsilon) * weight, over a row or a head. */
typedef struct mr_rmsnorm {
    const float *weight; /* NULL: there is no norm */
    float epsilon;
} mr_rmsnorm;

/* output[token] = table[id] * scale, in f32. */
typedef struct mr_embed_op {
    const mr_weight *table;
    float scale;
} mr_embed_op;

typedef enum mr_epilogue {
    MR_EPILOGUE_STORE, /* output = y */
    MR_EPILOGUE_ADD,   /* output += y; the output is the f32 residual stream */
    MR_EPILOGUE_GLU,   /* output = gate(y of the first part) * y of the second */
} mr_epilogue;

typedef enum mr_glu {
    MR_GLU_SILU,
    MR_GLU_GELU_TANH,
    MR_GLU_CLAMPED, /* g sigmoid(1.702 g) (u + 1), with g = min(gate, 7) and u = up within +-7 */
} mr_glu;

/* y = W norm(x) + bias, where W is the rows of the parts, one part after another. */
typedef struct mr_linear_op {
    const mr_weight *parts[MR_MAX_PARTS]; /* the same weight in two operators is stored once */
    int32_t n_parts;
    const float *bias; /* for all rows, or NULL */
    mr_rmsnorm norm;
    bool logit_rows;     /* row i of the output comes from input row batch->logit_rows[i] */
    bool quantize_input; /* as each part's `input` says, after rounding x to the activation type */
    /* The input is the codes and scales that an mr_rows_op wrote with parts[0]->input, which all
     * parts share, and the result is that of quantize_input. Excludes the three options above. */
    bool prequantized;
    mr_epilogue epilogue;
    mr_glu glu;
    float cap; /* if not 0, y becomes cap * tanh(y / cap); only where it is stored */
} mr_linear_op;

/* Each token's own few feed-forward networks, from the f32 input x:
 *
 *   p = softmax(router router_norm(x) + router_bias), over the routed experts
 *   h = gate(gates[e] norm(x) + bias, ups[e] norm(x) + bias)
 *   y = sum of w[e] (downs[e] h + bias)
 *
 * over the top_k experts of largest p, ties going to the lowest, in that order. w[e] is p[e],
 * over their sum if `renormalize`, times factors[e]. A shared expert comes after them, for every
 * token, with w = sigmoid(shared_router router_norm(x)). Both norms' results and h are rounded to
 * the activation type. All gates and ups have one shape and storage, and so have all downs. */
typedef struct mr_moe_op {
    int32_t n_routed, top_k; /* both 0 if there is only the shared expert */
    mr_rmsnorm router_norm, norm;
    const mr_weight *router;            /* n_routed rows */
    const mr_weight *shared_router;     /* one row, or NULL if no expert is shared */
    const float *router_bias, *factors; /* [n_routed], or NULL */
    bool renormalize;
    const mr_weight *gates, *ups, *downs; /* arrays: the routed experts, then any shared one */
    const float *gate_up_bias;            /* [expert][gate, up][width], or NULL */
    const float *down_bias;               /* [expert][output.width], or NULL */
    mr_input_format input, hidden_input;  /* quantisers of norm(x) and of h, for all experts */
    mr_glu glu;
    mr_epilogue epilogue; /* stores or adds, in f32; the output may be the input */
} mr_moe_op;

/* Both count the shared expert. */
static inline int32_t mr_count_experts(const mr_moe_op *op)
{
    return op->n_routed + (op->shared_router != NULL);
}

static inline int32_t mr_experts_per_token(const mr_moe_op *op)
{
    return op->top_k + (op->shared_router != NULL);
}

/* Joins branches to the residual stream, all in f32, over output.width columns:
 *
 *   output = (output + sum_norm(input_norm(input) + second_norm(second))) * scale */
typedef struct mr_merge_op {
    mr_rmsnorm input_norm, second_norm, sum_norm;
    float scale;
    bool replaces; /* the old output counts as zero */
} mr_merge_op;

/* Work on whole rows that stands alone. In f32, x is the first output.width values of an input row,
 * or their norm, or gate(those) * the same of operands.up. x is then rounded once to the activation
 * type, so a fused quantiser writes the same bytes as a separate one. MR_INPUT_16BIT stores that as
 * output.type. The other schemes ignore output.type and write, with w = output.width:
 *
 *   scheme        output                       output_scales
 *   E4M3_STATIC   E4M3 [tokens][w]             none
 *   E4M3_TOKEN    E4M3 [tokens][w]             f32 [tokens]
 *   E4M3_GROUP    E4M3 [tokens][w]             f32 [tokens][ceil(w / 128)]
 *   NVFP4         E2M1 [tokens][w / 2] bytes,  E4M3, e4m3(m / 6 / quantizer.scale), placed by
 *                 even columns in low nibbles  mr_tiled_scale_offset(); w is a multiple of 16
 *
 * Every run writes all mr_tiled_scale_bytes() of NVFP4's scales, with zeros as padding, and a block
 * whose scale is zero has zero codes. The integer schemes have no stand-alone form. */
typedef struct mr_rows_op {
    mr_rmsnorm norm;
    bool gated; /* excludes the norm */
    mr_glu glu;
    mr_input_format quantizer;
} mr_rows_op;

/* cuBLASLt's layout of block scales: tiles of 128 tokens by 4 blocks, of 512 bytes each. */
static inline size_t mr_tiled_scale_bytes(size_t tokens, size_t blocks)
{
    return MR_ROUND_UP(tokens, 128) * MR_ROUND_UP(blocks, 4);
}

static inline size_t mr_tiled_scale_offset(size_t token, size_t block, size_t blocks)
{
    size_t tile = token / 128 * MR_DIVIDE_UP(blocks, 4) + block / 4;
    return tile * 512 + token % 32 * 16 + token % 128 / 32 * 4 + block % 4;
}

/* The size of output_scales. */
static inline size_t mr_row_scale_bytes(mr_input_scheme scheme, size_t tokens, size_t width)
{
    if (scheme == MR_INPUT_NVFP4) return mr_tiled_scale_bytes(tokens, width / MR_NVFP4_BLOCK);
    if (scheme == MR_INPUT_E4M3_GROUP) return tokens * MR_DIVIDE_UP(width, 128) * sizeof(float);
    return scheme == MR_INPUT_E4M3_TOKEN ? tokens * sizeof(float) : 0;
}

/* Turns elements j and j + width / 2 of a head by (float)position * frequencies[j]. */
typedef struct mr_rope {
    int32_t width; /* 0 for none; the rest of the head passes through */
    const float *frequencies;
    float gain; /* on the cosine and the sine */
} mr_rope;

#define MR_DEFAULT_BLOCK_SIZE 16

/* A layer's place in the pages of its cache group. Within a page it holds
 * [keys, values][n_kv_heads][block_size][head_size]. */
typedef struct mr_cache_layout {
    mr_float_type type;
    int32_t block_size;                     /* tokens in a page */
    size_t page_bytes;                      /* from one page to the next; a multiple of 16 */
    size_t layer_offset;                    /* likewise */
    const float *key_scales, *value_scales; /* E4M3 only, [n_kv_heads]: stored = value / scale */
} mr_cache_layout;

/* Norms and turns each token's queries and keys, writes its keys and values to the cache, and
 * attends causally over the cache. Consecutive query heads share a KV head. */
typedef struct mr_attention_op {
    int32_t n_heads; /* 0 only writes the cache */
    int32_t n_kv_heads, head_size;
    bool reads_only; /* there are no new keys or values: the cache already holds them */
    int32_t key_column, value_column; /* where they start in an input row; queries start at 0 */
    /* Each query head is followed by as many gates, whose sigmoid multiplies its result. */
    bool gated;
    mr_rmsnorm query_norm, key_norm, value_norm;
    mr_rope rope;
    float scale;        /* on the scores */
    float cap;          /* if not 0, a scaled score s becomes cap * tanh(s / cap) */
    const float *sinks; /* [n_heads] or NULL: one more score for the softmax, with no value */
    int32_t window;     /* position p sees p - window + 1 to p; 0 sees everything */
    int32_t group;      /* whose pages and page tables it uses */
    mr_cache_layout cache;
} mr_attention_op;

/* The first position that a token sees. */
static inline int32_t mr_window_start(int32_t position, int32_t window)
{
    return window ? MR_MAX(position - window + 1, 0) : 0;
}

/* The gated delta rule. An input row starts with q | k | v, which pass a causal convolution over
 * each channel and then SiLU. Each head of q and k is divided by sqrt(sum of squares + 1e-6), and q
 * by sqrt(key_size) too. Consecutive value heads share a key head. For each value head, with its
 * f32 state S[key_size][value_size], beta = sigmoid(b) and g = decay * softplus(a + a_bias):
 *
 *   S *= exp(g);  S += beta k (v - S^T k)^T;  output = norm(S^T q) * silu(z)
 *
 * A sequence carries S and its last taps - 1 inputs of the convolution from step to step. */
typedef struct mr_delta_op {
    int32_t n_key_heads, n_value_heads, key_size, value_size, taps;
    int32_t z_column, a_column, b_column; /* where they start in an input row */
    const float *convolution;             /* [channels][taps]; the last tap is the token's own */
    const float *decay, *a_bias;          /* [n_value_heads]; the decay is negative */
    mr_rmsnorm norm;                      /* over a value head */
    size_t state_bytes;                   /* from one sequence's state to the next */
    size_t state_offset;                  /* of this layer's mr_delta_state_bytes() in it */
} mr_delta_op;

static inline int32_t mr_delta_channels(const mr_delta_op *op)
{
    return 2 * op->n_key_heads * op->key_size + op->n_value_heads * op->value_size;
}

/* A layer's state is each value head's S and then a ring of inputs, [taps][channels], all in f32.
 * This is where the ring keeps a position, which may be as low as 1 - taps. With a row more than
 * the convolution looks back, a token overwrites nothing that another head has yet to read. */
static inline size_t mr_delta_history(const mr_delta_op *op, int32_t position)
{
    size_t matrices = (size_t)op->n_value_heads * op->key_size * op->value_size;
    return matrices + (size_t)((position + op->taps) % op->taps) * mr_delta_channels(op);
}

static inline size_t mr_delta_state_bytes(const mr_delta_op *op)
{
    size_t floats = mr_delta_history(op, op->taps - 1) + mr_delta_channels(op);
    return MR_ROUND_UP(floats * sizeof(float), 256);
}

typedef enum mr_op_kind {
    MR_OP_EMBED,
    MR_OP_LINEAR,
    MR_OP_ATTENTION,
    MR_OP_ROWS,
    MR_OP_MERGE,
    MR_OP_MOE,
    MR_OP_DELTA,
} mr_op_kind;

/* A row-major [tokens][width] array. */
typedef struct mr_value {
    int32_t width;
    mr_float_type type; /* f32, or the activation type */
    int32_t buffer;     /* in a program: values with one number share memory */
    int32_t column;     /* in a program: where an input starts in each row; a multiple of 4 */
} mr_value;

typedef struct mr_op {
    mr_op_kind kind;
    const char *name; /* the same in every layer: "qkv", "attention", ... */
    /* What products take their inputs in: bf16 or f16 on a GPU; on the CPU also f32. */
    mr_float_type activation_type;
    mr_value input, output;
    mr_value second; /* a merge's, or the `up` of gated rows; its width is 0 if there is none */
    union {
        mr_embed_op embed;
        mr_linear_op linear;
        mr_attention_op attention;
        mr_rows_op rows;
        mr_merge_op merge;
        mr_moe_op moe;
        mr_delta_op delta;
    };
} mr_op;

#define MR_MAX_CACHE_GROUPS 4

/* The cache has a pool for each group, and one whose "pages" are whole recurrent states. */
#define MR_STATE_POOL MR_MAX_CACHE_GROUPS
#define MR_MAX_POOLS (MR_STATE_POOL + 1)

/* The layers that keep the same tokens for the same time, and so share page tables. */
typedef struct mr_cache_group {
    size_t page_bytes;
    int32_t window; /* 0 keeps every token */
} mr_cache_group;

/* A whole model. The last operator gives the f32 logits of the rows that need them. */
typedef struct mr_program {
    const mr_op *ops;
    int32_t n_ops, n_buffers;
    int32_t vocabulary, block_size;
    mr_cache_group groups[MR_MAX_CACHE_GROUPS];
    int32_t n_groups;
    size_t state_bytes; /* a sequence's recurrent state, over all layers; 0 if it has none */
} mr_program;
