/* What the operators compute, whatever the device. A description points into host memory, which
 * outlives everything prepared from it. All sums are f32. */
#pragma once

#include "checkpoint/weight.h"

#define MR_MAX_PARTS 3

/* y = x / sqrt(mean(x * x) + epsilon) * weight, over a row or a head. */
typedef struct mr_norm {
    const float *weight; /* NULL: there is no norm */
    float epsilon;
} mr_norm;

/* output[token] = table[id] * scale, in f32. */
typedef struct mr_embed_op {
    const mr_weight *table;
    float scale;
} mr_embed_op;

typedef enum mr_output_step {
    MR_OUTPUT_STORE, /* output = y */
    MR_OUTPUT_ADD,   /* output += y; the output is the f32 residual stream */
    MR_OUTPUT_GATED, /* output = gate(y of the first part) * y of the second */
} mr_output_step;

typedef enum mr_gate { MR_GATE_SILU, MR_GATE_GELU_TANH } mr_gate;

/* y = W norm(x) + bias, where W is the rows of the parts, one part after another. */
typedef struct mr_linear_op {
    const mr_weight *parts[MR_MAX_PARTS]; /* the same weight in two operators is stored once */
    int32_t n_parts;
    const float *bias; /* for all rows, or NULL */
    mr_norm norm;
    bool logit_rows;     /* row i of the output comes from input row batch->logit_rows[i] */
    bool quantize_input; /* as each part's `input` says, after rounding x to the activation type */
    /* The input is the codes and scales that an mr_rows_op wrote with parts[0]->input, which all
     * parts share, and the result is that of quantize_input. Excludes the three options above. */
    bool prequantized;
    mr_output_step step;
    mr_gate gate;
} mr_linear_op;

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
    mr_norm norm;
    bool gated; /* excludes the norm */
    mr_gate gate;
    mr_input_format quantizer;
} mr_rows_op;

#define MR_NVFP4_BLOCK 16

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
    mr_norm query_norm, key_norm;
    mr_rope rope;
    float scale;    /* on the scores */
    int32_t window; /* position p sees p - window + 1 to p; 0 sees everything */
    int32_t group;  /* whose pages and page tables it uses */
    mr_cache_layout cache;
} mr_attention_op;

/* The first position that a token sees. */
static inline int32_t mr_window_start(int32_t position, int32_t window)
{
    return window ? MR_MAX(position - window + 1, 0) : 0;
}

typedef enum mr_op_kind { MR_OP_EMBED, MR_OP_LINEAR, MR_OP_ATTENTION, MR_OP_ROWS } mr_op_kind;

/* A row-major [tokens][width] array. */
typedef struct mr_value {
    int32_t width;
    mr_float_type type; /* f32, or the activation type */
    int32_t buffer;     /* in a program: values with one number share memory */
} mr_value;

typedef struct mr_op {
    mr_op_kind kind;
    const char *name; /* the same in every layer: "qkv", "attention", ... */
    /* What products take their inputs in: bf16 or f16 on a GPU; on the CPU also f32. */
    mr_float_type activation_type;
    mr_value input, output;
    union {
        mr_embed_op embed;
        mr_linear_op linear;
        mr_attention_op attention;
        mr_rows_op rows;
    };
} mr_op;

#define MR_MAX_CACHE_GROUPS 4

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
} mr_program;
