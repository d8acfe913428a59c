/* A family is a row of a table: how its config and its checkpoints differ from a plain Llama's. */
#pragma once

#include "model/families/architecture.h"
#include "model/families/config.h"

/* Whether a model has a part, such as a bias. */
typedef enum mr_presence {
    MR_NEVER,
    MR_IF_SET, /* by a flag of the config */
    MR_ALWAYS,
} mr_presence;

/* How a multimodal config holds the text model's. */
typedef enum mr_wrapping {
    MR_NESTED,         /* as text_config */
    MR_NESTED_OR_FLAT, /* or else among its own keys */
    MR_NESTED_BY_TYPE, /* text_config's model_type chooses among the rows with this wrapper */
} mr_wrapping;

/* The kind of each layer, unless layer_types lists them. */
typedef enum mr_layer_pattern {
    MR_ALL_FULL,
    MR_ALL_LOCAL,        /* the family's other kind: windowed, chunked or recurrent */
    MR_LATE_LOCAL,       /* from max_window_layers on */
    MR_MOSTLY_LOCAL,     /* all but the last of each period */
    MR_LOCAL_FROM_END,   /* likewise, where the last layer ends a period */
    MR_LOCAL_WITH_ROPE,  /* those that have RoPE */
    MR_FULL_IF_LISTED,   /* in full_attn_idxs */
    MR_ONE_BLOCK_A_LAYER /* a mixer or an FFN, by its letter in hybrid_override_pattern */
} mr_layer_pattern;

typedef struct mr_layer_rules {
    mr_layer_pattern pattern;
    int32_t period;
    const char *period_key; /* or NULL */
    mr_mixer recurrence;    /* of the layers that do not attend, if there can be any */
    bool norm_by_group;     /* Mamba's gated norm is over each group of heads, and not over all */
    bool reads_types;       /* layer_types */
    bool last_is_full;      /* whatever layer_types says */
    bool window_switch;     /* use_sliding_window */
    bool chunked;           /* attention_chunk_size, in place of a sliding window */
    bool output_gate;       /* output_gate_type, of the gated delta rule */
    bool ngrams;            /* ple_layer_ids; only with hyper-connections */
    bool shared_kv;         /* num_kv_shared_layers, use_double_wide_mlp */
} mr_layer_rules;

typedef enum mr_score_rule {
    MR_SCORES_BY_HEAD_SIZE,
    MR_SCORES_UNSCALED,
    MR_SCORES_BY_SCALAR,     /* query_pre_attn_scalar, in place of the head's size */
    MR_SCORES_BY_MULTIPLIER, /* attention_multiplier */
    MR_SCORES_WITH_FACTOR,   /* by the head's size, and qk_scale_factor */
} mr_score_rule;

typedef enum mr_gate_rule {
    MR_UNGATED,
    MR_GATES_IN_QUERIES, /* q_proj gives each head's gates after its query */
    MR_SIGMOID_GATES,    /* from gate_proj */
    MR_SOFTPLUS_GATES,   /* from gate_proj too; `gating` says whether a head has only one */
} mr_gate_rule;

typedef struct mr_attention_rules {
    bool latent;                              /* MLA */
    mr_presence qkv_bias, out_bias;           /* attention_bias */
    mr_presence head_norms;                   /* use_qk_norm */
    bool weightless_norms, value_norm, sinks; /* as in mr_attention_shape */
    bool norms_follow_rope;                   /* and so are only in the layers that have it */
    mr_gate_rule gates;
    mr_score_rule scores;
    bool score_cap;      /* attn_logit_softcapping */
    bool heads_by_layer; /* num_attention_heads_per_layer */
    bool global_heads;   /* global_head_dim, attention_k_eq_v, per_layer_config */
    bool indexer;        /* indexer_n_heads, indexer_budget and so on */
} mr_attention_rules;

typedef enum mr_rope_place {
    MR_ROPE_EVERYWHERE,
    MR_ROPE_NOWHERE,
    MR_ROPE_IF_NAMED, /* by position_embedding_type */
    MR_ROPE_BY_THETA, /* where layer_rope_theta is not 0 */
    MR_ROPE_BY_LIST,  /* where no_rope_layers is 1; the others scale their queries by position */
} mr_rope_place;

typedef struct mr_rope_rules {
    mr_rope_place place;
    mr_presence neighbours; /* rope_interleave */
    bool by_layer_type;
    bool partial; /* partial_rotary_factor */
    bool yarn_means_longrope;
    bool scales_queries; /* llama_4_scaling_beta */
} mr_rope_rules;

typedef enum mr_activation_rule {
    MR_AS_NAMED,     /* by hidden_act */
    MR_CLAMPED_GATE, /* whatever hidden_act says */
    MR_SQUARED_RELU,
} mr_activation_rule;

typedef struct mr_ffn_rules {
    mr_activation_rule activation;
    mr_presence bias;    /* mlp_bias */
    bool adjusted_width; /* block_auto_adjust_ff_dim */
} mr_ffn_rules;

typedef enum mr_expert_place {
    MR_EXPERTS_NOWHERE,
    MR_EXPERTS_EVERYWHERE,
    MR_EXPERTS_IF_COUNTED,   /* everywhere, unless there are 0 of them */
    MR_EXPERTS_SPARSELY,     /* by decoder_sparse_step and mlp_only_layers */
    MR_EXPERTS_INTERLEAVED,  /* by moe_layers, or else interleave_moe_layer_step */
    MR_EXPERTS_AFTER_DENSE,  /* from first_k_dense_replace on */
    MR_EXPERTS_BY_TYPE,      /* by mlp_layer_types, or else likewise */
    MR_EXPERTS_BESIDE_DENSE, /* under enable_moe_block */
} mr_expert_place;

typedef enum mr_shared_expert {
    MR_NO_SHARED_EXPERT,
    MR_SHARED_BY_WIDTH, /* shared_expert_intermediate_size */
    MR_SHARED_GATED,    /* likewise, with a gate */
    MR_SHARED_BY_COUNT, /* as wide as n_shared_experts routed ones */
} mr_shared_expert;

typedef struct mr_expert_rules {
    mr_expert_place place;
    mr_shared_expert shared;
    bool sigmoid, scales_input; /* as in mr_routing */
    float sum_epsilon;
    mr_presence renormalize; /* norm_topk_prob */
    mr_presence choice_bias; /* use_expert_bias */
    bool groups;             /* n_group and topk_group, unless topk_method is greedy */
    bool routed_scale;       /* routed_scaling_factor */
    bool latent;             /* moe_latent_size */
    bool biased;
    const mr_expert_names *names; /* NULL for the usual ones */
} mr_expert_rules;

typedef struct mr_family {
    const char *name;
    const char
        *wrapper; /* the multimodal model_type that has this one as its text model; or NULL */
    mr_wrapping wrapping;
    mr_mtp_form mtp;
    const char *defaults; /* for absent keys, as JSON */
    const char *only;     /* as JSON, or NULL: for some keys, the values that are implemented */
    const mr_spelling *keys, *tensors; /* where they are not the usual ones; or NULL */

    /* What mr_architecture has under the same names. */
    bool offset_norms, plain_final_norm, output_norms, scaled_embedding, normed_embedding;
    bool layer_scalars, fused_projections;

    /* Keys that other families leave unread. */
    bool logit_cap;         /* final_logit_softcapping */
    bool logit_cap_if_bare; /* the same, which the multimodal class drops */
    bool post_norm_epsilon; /* post_norm_eps */
    bool logit_multiplier;  /* output_multiplier */
    bool multipliers;       /* embedding_multiplier, residual_multiplier, logits_scaling */
    bool layer_inputs;      /* hidden_size_per_layer_input */
    bool hyper_connections; /* hc_count, hc_lowrank */

    mr_layer_rules layers;
    mr_attention_rules attention;
    mr_rope_rules rope;
    mr_ffn_rules ffn;
    mr_expert_rules experts;
} mr_family;

/* Ends with a row that has no name. Rows that share a wrapper are neighbours. */
extern const mr_family mr_families[];

static inline bool mr_is_present(mr_presence rule, mr_config config, const char *key)
{
    return rule == MR_ALWAYS || (rule == MR_IF_SET && mr_config_flag(config, key, false));
}
