/* What a model computes, as data. Every family's config is read into this one description, and
 * nothing after that knows a family's name. */
#pragma once

#include "base/json.h"
#include "base/memory.h"
#include "checkpoint/experts.h"
#include "program/op.h"

#define MR_MAX_CONTEXT (1 << 30) /* so that two counts of tokens can be added */

/* Latent attention's sizes. A head of Q or K is head_size - rope.width plain elements, and then the
 * rotated ones. */
typedef struct mr_latent_shape {
    int32_t query_rank; /* 0 if one matrix gives the queries */
    int32_t kv_rank, value_size;
    float norm_epsilon; /* of the two latents */
} mr_latent_shape;

typedef struct mr_attention_shape {
    int32_t n_heads, n_kv_heads, head_size; /* 0 in a layer that does not attend */
    int32_t window;                         /* sliding; 0 sees everything */
    int32_t declared_window; /* the config's, even where it covers the whole context */
    bool chunked;            /* as in mr_attention_op */
    mr_latent_shape latent;  /* with MR_MIXER_LATENT_ATTENTION */
    mr_rope rope;
    mr_query_scaling query_scaling;
    const float *long_frequencies; /* LongRoPE's, for contexts over `short_context`; or NULL */
    float score_scale, score_cap;
    int32_t kv_layer;      /* whose KV cache it reads: its own, or an earlier layer's */
    bool keys_are_values;  /* one projection gives both */
    bool head_norms;       /* QK-norm, before RoPE */
    bool weightless_norms; /* QK-norm has no weights */
    bool value_norm;       /* RMSNorm of V, with no weight */
    bool sinks;            /* as in mr_attention_op */
    mr_output_gates gates; /* without their column */
    bool gates_apart;      /* they have a matrix of their own, and are not part of the queries' */
    bool qkv_bias, out_bias;
    mr_indexer_op indexer; /* only its sizes; zeros if attention is dense */
    /* For drafters. */
    bool skips_first, bidirectional; /* as in mr_attention_op */
    bool reads_target; /* kv_layer is a layer of the target, which has yet to see the token */
} mr_attention_shape;

typedef struct mr_moe_shape {
    int32_t n_routed, top_k, width; /* width is an expert's intermediate size; 0 if dense */
    mr_routing routing;
    bool choice_bias;     /* a stored bias is added to the scores, only to choose the experts */
    float routed_scale;   /* multiplies the routed experts' weights */
    int32_t latent_width; /* if not 0, the routed experts work between projections to this width */
    int32_t shared_width; /* 0 if no expert is shared */
    bool shared_gate;     /* the shared expert has a logit, whose sigmoid is its weight */
    bool biased;
    const mr_expert_names *names;
} mr_moe_shape;

typedef struct mr_mamba_shape {
    int32_t n_heads, head_size, state_size, taps;
    int32_t n_groups;      /* of consecutive heads, which share B and C */
    int32_t n_norm_groups; /* the gated norm is over each of so many shares of the heads */
    float norm_epsilon;
    float least_step, most_step;   /* the limits of softplus(dt + dt_bias) */
    bool biased, convolution_bias; /* the first is of both projections */
} mr_mamba_shape;

typedef struct mr_short_convolution_shape {
    int32_t taps;
    bool biased; /* both projections, and the convolution */
} mr_short_convolution_shape;

/* N-gram embeddings. Each length from 2 to ngram_size has heads_per_ngram hash heads. */
typedef struct mr_ngram_shape {
    int32_t ngram_size, heads_per_ngram;
    int32_t width; /* of all heads' rows together */
    int32_t taps, end_token;
    /* These decide the table's size, and the hash unless the checkpoint stores that. */
    int32_t number; /* of the table, among the model's */
    int32_t base_rows, row_unit, seed;
} mr_ngram_shape;

static inline int32_t mr_ngram_heads(const mr_ngram_shape *shape)
{
    return (shape->ngram_size - 1) * shape->heads_per_ngram;
}

typedef enum mr_mixer {
    MR_MIXER_NONE,
    MR_MIXER_ATTENTION,
    MR_MIXER_LATENT_ATTENTION,
    MR_MIXER_GATED_DELTA,
    MR_MIXER_MAMBA,
    MR_MIXER_SHORT_CONVOLUTION,
} mr_mixer;

/* x += mixer(norm(x)); then x += ffn(norm(x)), by a dense MLP, by a mixture of experts, or by both
 * side by side. A layer may have only one of the two. The shapes of what it lacks are zeros. */
typedef struct mr_layer {
    mr_ngram_shape ngrams; /* which are added first */
    mr_mixer mixer;
    mr_attention_shape attention;
    mr_delta_op delta; /* only its sizes and its kind of gate */
    mr_mamba_shape mamba;
    mr_short_convolution_shape short_convolution;
    int32_t ffn_width; /* the MLP's intermediate size, or 0 */
    bool ffn_bias;
    mr_moe_shape experts;
    mr_glu glu;
} mr_layer;

/* Where the family's checkpoints keep an MTP head of the form that we run. */
typedef enum mr_mtp_form {
    MR_NO_MTP,
    MR_MTP_APART,         /* under "mtp." */
    MR_MTP_AS_NEXT_LAYER, /* as the layer after the last */
} mr_mtp_form;

typedef struct mr_architecture {
    const char *family;                     /* the config's model_type */
    const mr_spelling *spellings;           /* of its tensors' names, or NULL */
    const char *rope_kind;                  /* NULL if no layer attends */
    int32_t width, vocabulary, max_context; /* width is hidden_size */
    int32_t short_context; /* the longest for which RoPE keeps its first frequencies */
    float norm_epsilon, post_norm_epsilon;
    /* Of the embedding, of what each branch adds to the residual stream, and of the logits. */
    float embedding_multiplier, residual_multiplier, logit_multiplier;
    bool offset_norms;      /* stored weights lack the 1 that is added to them */
    bool plain_final_norm;  /* but for the final norm's */
    bool normed_embedding;  /* by an RMSNorm with no weight */
    bool output_norms;      /* post-norms: each branch is normed before the residual add */
    bool scaled_embedding;  /* by sqrt(width) */
    bool layer_scalars;     /* each layer ends by scaling the residual stream */
    bool fused_projections; /* qkv_proj and gate_up_proj */
    bool tied_head;
    bool ties_absent_head; /* whatever `tied_head` says, if the checkpoint stores no head */
    mr_mtp_form mtp;
    float logit_cap; /* soft-capping, or 0 */
    /* Per-layer embeddings (PLE): each layer's width of them, or 0; and their table's rows. */
    int32_t layer_input_width, layer_input_vocabulary;
    /* Hyper-connections: the residual streams, or 0; and the rank of their gates. They stand for
     * every norm of the residual, the final one too. */
    int32_t n_streams, stream_rank;
    mr_float_type declared_type; /* of the weights, by the config: f32, bf16 or f16 */
    const mr_layer *layers;
    int32_t n_layers;
} mr_architecture;

/* Reads config.json. A value that would change the model's answer, and that we do not implement,
 * is refused by name. The result points into `arena`. */
mr_status mr_architecture_read(mr_architecture *architecture, const json_t *config, mr_arena *arena,
                               mr_error *err);

/* The experts that a token chooses in a MoE layer; 0 if the model is dense. */
int32_t mr_top_k_experts(const mr_architecture *architecture);
