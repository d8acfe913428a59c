/* Operators as data: what each one computes, whatever the device. They are coarse and fused, since
 * every kernel launch costs a decode step a few microseconds. All accumulation is in f32.
 *
 * A description points into host memory, which must outlive everything prepared from it. */
#pragma once

#include "checkpoint/weight.h"

#define MR_MAX_PARTS 6
#define MR_MAX_SRC 3

/* The most drafts that a round of speculation verifies for one sequence. */
#define MR_MAX_DRAFTS 15

/* The most ranks of an engine, over all its pipeline stages. */
#define MR_MAX_RANKS 64

/* ---- What several operators use -------------------------------------------------------------- */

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
} mr_glu;

/* What a GEMM does with its result y. */
typedef enum mr_epilogue {
    MR_EPILOGUE_STORE, /* dst = y */
    MR_EPILOGUE_ADD,   /* dst += y, the residual add; dst is f32 */
    MR_EPILOGUE_GLU,   /* dst = glu(y of the first part, y of the second) */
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

/* ---- Embedding ------------------------------------------------------------------------------- */

/* dst[token] = table[id] * scale, in f32. It has no source: the ids come from the batch. An id past
 * the table reads its last row, since a draft model's table may have less padding than the
 * target's.
 *
 * A rank may hold only the rows from `first_id` on of a table of `n_ids`. Other ids give zeros. */
typedef struct mr_embed_op {
    const mr_weight *table;
    float scale;
    int32_t first_id, n_ids; /* both 0 if the table is whole */
} mr_embed_op;

/* ---- Linear ---------------------------------------------------------------------------------- */

/* A GEMM with a prologue and an epilogue: y = W norm(src[0]) + bias. W is the parts stacked by
 * rows, as in a fused QKV projection. */
typedef struct mr_linear_op {
    const mr_weight *parts[MR_MAX_PARTS]; /* a weight that two operators share is stored once */
    int32_t n_parts;
    const float *bias; /* for the rows of all parts, or NULL */
    mr_rmsnorm norm;
    bool logit_rows; /* gathers: row i of dst comes from row batch->logit_rows[i] of src[0] */
    /* Quantises x as each part's `input` says, after rounding x to the activation type. */
    bool quantize_input;
    /* src[0] is the codes and scales that an mr_rows_op wrote in the format parts[0]->input, which
     * all parts share. The result equals that of quantize_input. Excludes the three fields above.
     */
    bool prequantized;
    /* Takes no part in L2 prefetch. The GEMM before an MoE router should prefetch a large matrix,
     * and not the router's few rows. */
    bool skips_prefetch;
    /* Its result does not depend on tuning, so that alike ranks that each run it get the same bits.
     */
    bool repeatable;
    mr_epilogue epilogue;
    mr_glu glu;
    float cap; /* soft-capping, if not 0: y = cap * tanh(y / cap); only with MR_EPILOGUE_STORE */
} mr_linear_op;

/* ---- Mixture of experts ---------------------------------------------------------------------- */

/* Top-k routing and the chosen experts' MLPs. src[0] is x, in f32. src[1] is the router's f32
 * logits: one for each routed expert, and then one for the shared expert, if any.
 *
 *   p = softmax(logits of the routed experts)
 *   h = glu(gates[e] norm(x) + bias, ups[e] norm(x) + bias)
 *   y = sum of w[e] (downs[e] h + bias)
 *
 * The sum is over the top_k experts by p, in that order; ties go to the lowest index. w[e] is p[e],
 * divided by the sum of the chosen p if `renormalize`, times factors[e]. The shared expert is added
 * last, with w = sigmoid(its logit). norm(x) and h are rounded to the activation type. Gates
 * and ups have one shape. All gates have one storage format, as have all ups and all downs.
 *
 * With expert parallelism, other ranks hold the first n_before and the last n_after routed experts.
 * Those are chosen and weighted as usual, but add nothing, and only `factors` has entries for them.
 */
typedef struct mr_moe_op {
    int32_t n_routed, top_k; /* both 0 if there is only the shared expert */
    bool shared, renormalize;
    mr_rmsnorm norm;
    const float *factors;                 /* [n_routed], or NULL */
    const mr_weight *gates, *ups, *downs; /* arrays: the routed experts, then any shared one */
    const float *gate_up_bias;            /* [expert][gate, up][rows], or NULL */
    const float *down_bias;               /* [expert][dst.width], or NULL */
    mr_input_format input, hidden_input;  /* quantisers of norm(x) and of h, for all experts */
    mr_glu glu;
    mr_epilogue epilogue; /* stores or adds, in f32; dst may be src[0] */
    int32_t n_before, n_after;
} mr_moe_op;

/* These two count the shared expert. The first counts only those that the operator holds. */
static inline int32_t mr_count_experts(const mr_moe_op *op)
{
    return op->n_routed - op->n_before - op->n_after + op->shared;
}

static inline int32_t mr_experts_per_token(const mr_moe_op *op)
{
    return op->top_k + op->shared;
}

/* ---- Merge ----------------------------------------------------------------------------------- */

/* A residual add with norms, for those that no GEMM's epilogue can do. It is all in f32, over
 * dst.width columns, and src[1] is optional:
 *
 *   dst = (dst + sum_norm(input_norm(src[0]) + second_norm(src[1]))) * scale */
typedef struct mr_merge_op {
    mr_rmsnorm input_norm, second_norm, sum_norm;
    float scale;
    bool replaces; /* the old dst counts as zero */
} mr_merge_op;

/* ---- Rows ------------------------------------------------------------------------------------ */

/* A GEMM's prologue on its own: RMSNorm or a GLU, and then activation quantisation. With
 * w = dst.width, x is the first w values of a row of src[0], or their norm, or glu(those, the same
 * of src[1]), which is laid out like src[0]. x is rounded once to the activation type, so a fused
 * quantiser writes the same bytes as a separate one. MR_INPUT_16BIT stores x as dst.type. The other
 * schemes ignore dst.type and write:
 *
 *   scheme        dst                          dst_scales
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
    bool gated; /* applies the GLU; excludes the norm */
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

/* The size of dst_scales. */
static inline size_t mr_row_scale_bytes(mr_input_scheme scheme, size_t tokens, size_t width)
{
    if (scheme == MR_INPUT_NVFP4) return mr_tiled_scale_bytes(tokens, width / MR_NVFP4_BLOCK);
    if (scheme == MR_INPUT_E4M3_GROUP) return tokens * MR_DIVIDE_UP(width, 128) * sizeof(float);
    return scheme == MR_INPUT_E4M3_TOKEN ? tokens * sizeof(float) : 0;
}

/* ---- Attention ------------------------------------------------------------------------------- */

/* RoPE, in the rotate-half layout: rotates the pair (j, j + width / 2) of a head by the angle
 * (float)position * frequencies[j]. */
typedef struct mr_rope {
    int32_t width; /* 0 for none; the rest of the head passes through */
    const float *frequencies;
    float gain; /* multiplies the cosine and the sine, as YaRN's attention factor does */
} mr_rope;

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

/* ---- Gated delta rule ------------------------------------------------------------------------ */

/* The linear attention of Gated DeltaNet. A row of src[0] starts with q | k | v, which pass a
 * causal depthwise convolution and then SiLU. Each head of q and k is divided by
 * sqrt(sum of squares + 1e-6), and q by sqrt(key_size) too. Consecutive value heads share a key
 * head. For each value head, with its f32 state S[key_size][value_size], beta = sigmoid(b) and
 * g = decay * softplus(a + a_bias):
 *
 *   S *= exp(g);  S += beta k (v - S^T k)^T;  dst = norm(S^T q) * silu(z)
 *
 * A sequence's recurrent state is S and the last taps - 1 inputs of the convolution. A run of a
 * round (mr_round) leaves a state that serves every position from the round's start to the run's
 * end. The next run, of any kind, picks one by where it starts, so rejected drafts need no undoing.
 */
typedef struct mr_delta_op {
    int32_t n_key_heads, n_value_heads, key_size, value_size, taps;
    int32_t z_column, a_column, b_column; /* where they start in a row of src[0] */
    int32_t round_tokens;                 /* the most that a sequence has in a round, or 0 */
    const float *convolution;             /* [channels][taps]; the last tap is the token's own */
    const float *decay, *a_bias;          /* [n_value_heads]; the decay is negative */
    mr_rmsnorm norm;                      /* over a value head */
    mr_cache_layout cache;                /* a slice of mr_delta_state_bytes() in each state */
} mr_delta_op;

static inline int32_t mr_delta_channels(const mr_delta_op *op)
{
    return 2 * op->n_key_heads * op->key_size + op->n_value_heads * op->value_size;
}

/* A layer's state has three parts, whose offsets below are in floats:
 *
 *   each value head's S, as it was before the position that its log calls the base
 *   a ring buffer of the convolution's inputs, [rows][channels]
 *   each value head's log of the tokens from the base on [ReplaySSM]
 *
 * The ring holds a whole round beside what the convolution looks back on, so a round or a single
 * token overwrites nothing that another head has yet to read. */
static inline int32_t mr_delta_ring_rows(const mr_delta_op *op)
{
    return op->taps - 1 + MR_MAX(op->round_tokens, 1);
}

/* The convolution's input at a position, which may be as low as minus the ring's rows. */
static inline size_t mr_delta_history(const mr_delta_op *op, int32_t position)
{
    size_t matrices = (size_t)op->n_value_heads * op->key_size * op->value_size;
    int32_t rows = mr_delta_ring_rows(op);
    return matrices + (size_t)((position + rows) % rows) * mr_delta_channels(op);
}

/* A log is MR_DELTA_LOG_BASES copies of the base, as int32_t; then each entry's decay; and then
 * each entry's k[key_size] and u[value_size]. An entry stands for S = decay S + k u^T, and a run
 * replays the first start - base of them. A state of random bytes, as in a profile, has no valid
 * base, so that count is always checked. */
#define MR_DELTA_LOG_BASES 8 /* on a GPU, each 16 columns of S have their own copy */
#define MR_DELTA_LOG_PERIOD                                                                        \
    8 /* a GPU's decode writes S once in so many tokens, and logs the rest */

static inline int32_t mr_delta_log_capacity(const mr_delta_op *op)
{
    return MR_MAX(op->round_tokens, MR_DELTA_LOG_PERIOD - 1);
}

/* An entry's k, from the start of its log. */
static inline size_t mr_delta_log_entry(const mr_delta_op *op, int32_t entry)
{
    return MR_DELTA_LOG_BASES + MR_ROUND_UP(mr_delta_log_capacity(op), 8) +
           (size_t)entry * (op->key_size + op->value_size);
}

static inline size_t mr_delta_log(const mr_delta_op *op, int32_t head)
{
    return mr_delta_history(op, 0) + (size_t)mr_delta_ring_rows(op) * mr_delta_channels(op) +
           head * mr_delta_log_entry(op, mr_delta_log_capacity(op));
}

static inline size_t mr_delta_state_bytes(const mr_delta_op *op)
{
    return MR_ROUND_UP(mr_delta_log(op, op->n_value_heads) * sizeof(float), 256);
}

/* ---- Drafters -------------------------------------------------------------------------------- */

/* Joins rows, each after a norm of its own, if it has one. The sources are f32, and dst.column says
 * where in a row of dst they start:  dst[token] = [norm(src[0]); norm(src[1]); norm(src[2])] */
typedef struct mr_concat_op {
    int32_t widths[MR_MAX_SRC]; /* the columns that it takes of each source; 0 if there is none */
    mr_rmsnorm norms[MR_MAX_SRC];
} mr_concat_op;

/* Gives each position the hidden state of the position before, even if another step computed that
 * or the prefix cache supplied it. For that, a slice of each KV page holds two rows of `width`, of
 * the activation type: position p goes to row p % 2. The second row lets a run of one token be
 * undone. The rows of src[0] and dst are f32.
 *
 *   load    dst[token] = src[0][token - 1]; for the first of a run, the cache's row for the
 * position before, or zeros at position 0. Without a source, every run has one token. store stores
 * a run's last row in each page that the run reaches. In a round, a run ends after its accepted
 * drafts. There is no dst. */
typedef struct mr_shift_op {
    int32_t width;
    bool stores;
    mr_cache_layout cache; /* its type is the activation type */
} mr_shift_op;

static inline size_t mr_shift_slice_bytes(int32_t width, mr_float_type type)
{
    return MR_ROUND_UP(2 * width * mr_float_size(type), 16);
}

/* Samples a draft from each row of f32 logits in src[0], as mr_round describes. There is no dst. A
 * row that has nothing to choose from, or is not finite, gives token 0. */
typedef struct mr_sample_op {
    int32_t vocabulary; /* only the first so many of a row may be chosen */
} mr_sample_op;

/* Spreads the logits of a reduced vocabulary over a row of the whole one, all in f32:
 * dst[token][tokens[i]] = src[0][token][i], and -infinity elsewhere. */
typedef struct mr_scatter_op {
    const int32_t *tokens; /* [src[0].width] distinct, and below dst.width */
} mr_scatter_op;

/* An LM head for a vocabulary that is divided into clusters of equal size, which reads only the
 * rows of the best clusters. src[0] is x, and src[1] has a score for each cluster's centroid, both
 * in f32. The top_k scores choose: ties go to the lowest index, and a NaN counts as the largest.
 *
 *   dst[token][id] = head[id] norm(x) if id is in a chosen cluster, and -infinity elsewhere */
typedef struct mr_centroid_head_op {
    const mr_weight *head; /* [dst.width][src[0].width] */
    mr_rmsnorm norm;       /* not optional */
    const int32_t *tokens; /* [cluster][dst.width / src[1].width] every id, once */
    int32_t top_k;
} mr_centroid_head_op;

/* DFlash 2's dynamic convolution: causal and depthwise, within a run and with zeros before it. A
 * tap is the sum of a weight for each column, and one that the token computes for each group of
 * columns. Those are d[taps][dst.width / group_size], in a row of src[1], which is f32.
 *
 *   y[t][c] = sum over j < taps of (base[j][c] + d[t][j][c / group_size]) * src[0][t - j][c]
 *
 * src[0] is as wide as dst, and is not dst. */
typedef struct mr_convolution_op {
    int32_t taps, group_size;
    int32_t dynamic_column; /* where d starts in a row of src[1] */
    const float *base;      /* [taps][dst.width]; the first tap is the token's own */
    mr_epilogue epilogue;   /* stores or adds */
} mr_convolution_op;

#define MR_MAX_CANDIDATES 32

/* DFlash 2's candidate selector, which drafts a whole block as mr_round describes. src[0] is f32
 * logits, and src[1] has an f32 row h for each of their rows. There is no dst. A row's candidates
 * are its top_k logits. After the token a, which is the run's first token or the draft before, it
 * chooses the candidate b with the largest
 *
 *   logits[b] + dot(predecessors[a] * h, successors[b]) + temperature * mr_gumbel(b)
 *
 * A NaN counts as -infinity, and ties go to the lowest id. The sampler's filters do not apply. */
typedef struct mr_selector_op {
    const mr_weight *predecessors, *successors; /* codebooks [vocabulary][rank], not quantised */
    int32_t top_k; /* at most MR_MAX_CANDIDATES, and at most the vocabulary */
} mr_selector_op;

/* ---- Collectives ----------------------------------------------------------------------------- */

/* Exchanges among the ranks of a pipeline stage, or with the same rank of the next or the previous
 * stage. Every view starts at column 0, so its rows are contiguous. */
typedef enum mr_collective {
    /* dst = the sum of all ranks' dst, in f32, and with the same bits on every rank. */
    MR_ALL_REDUCE,
    /* A row of dst = all ranks' rows of src[0], side by side. Both have the same type. The memory
     * of src[0] has room for rows as wide as the widest rank's. */
    MR_ALL_GATHER,
    MR_SEND,    /* src[0], to the next stage */
    MR_RECEIVE, /* dst, from the previous stage */
} mr_collective;

typedef struct mr_collective_op {
    mr_collective kind;
    /* Only for MR_ALL_GATHER. */
    bool logit_rows; /* there is a row for each row of logits, and not for each token */
    int32_t n_ranks;
    const int32_t *starts; /* [n_ranks + 1] where each rank's columns start in dst */
} mr_collective_op;

/* ---- Any operator ---------------------------------------------------------------------------- */

typedef enum mr_op_kind {
    MR_OP_EMBED,
    MR_OP_LINEAR,
    MR_OP_ATTENTION,
    MR_OP_ROWS,
    MR_OP_MERGE,
    MR_OP_MOE,
    MR_OP_DELTA,
    MR_OP_CONCAT,
    MR_OP_SHIFT,
    MR_OP_SAMPLE,
    MR_OP_SCATTER,
    MR_OP_CENTROID_HEAD,
    MR_OP_CONVOLUTION,
    MR_OP_SELECTOR,
    MR_OP_COLLECTIVE,
} mr_op_kind;

/* An operand: a row-major [rows][width] array, of which the operator may use only some columns. */
typedef struct mr_view {
    int32_t width;      /* the row pitch, in elements; 0 if there is no such operand */
    mr_float_type type; /* f32, or the activation type */
    int32_t value;      /* in a program: the index of the mr_value that holds it */
    int32_t column;     /* in a program: where it starts in each row; a multiple of 4 */
} mr_view;

typedef struct mr_op {
    mr_op_kind kind;
    const char *name; /* for the profile, and the same in every layer: "qkv", "attention", ... */
    /* The type of GEMM inputs: bf16 or f16 on a GPU; on the CPU also f32. */
    mr_float_type activation_type;
    mr_view src[MR_MAX_SRC], dst;
    union {
        mr_embed_op embed;
        mr_linear_op linear;
        mr_attention_op attention;
        mr_rows_op rows;
        mr_merge_op merge;
        mr_moe_op moe;
        mr_delta_op delta;
        mr_concat_op concat;
        mr_shift_op shift;
        mr_sample_op sample;
        mr_scatter_op scatter;
        mr_centroid_head_op centroid_head;
        mr_convolution_op convolution;
        mr_selector_op selector;
        mr_collective_op collective;
    };
} mr_op;

/* A field of an operator that points to an array of `count` weights of one shape and format. */
typedef struct mr_weight_field {
    const mr_weight *const *weights;
    int32_t count;
} mr_weight_field;

/* Lists an operator's matrices, and returns the number of fields. */
int32_t mr_op_weights(mr_weight_field fields[MR_MAX_PARTS], const mr_op *op);

/* Where the operator keeps data between steps, or NULL if it keeps none. */
const mr_cache_layout *mr_op_cache(const mr_op *op);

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
} mr_cost;

mr_cost mr_op_cost(const mr_op *op, const mr_step_shape *shape);
