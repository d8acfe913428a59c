/* A family is a row of a table: how its config differs from a plain Llama's. */
#pragma once

#include "model/families/architecture.h"
#include "model/families/config.h"

typedef enum mr_bias_rule {
    MR_BIAS_NEVER,
    MR_BIAS_IF_SET, /* attention_bias or mlp_bias */
    MR_BIAS_ALWAYS,
} mr_bias_rule;

/* The kind of each layer, unless layer_types lists them. */
typedef enum mr_layer_pattern {
    MR_ALL_FULL,
    MR_ALL_WINDOWED,
    MR_LATE_WINDOWED,    /* from max_window_layers on */
    MR_MOSTLY_WINDOWED,  /* all but the last of each period */
    MR_MOSTLY_RECURRENT, /* likewise */
} mr_layer_pattern;

typedef enum mr_trait {
    /* What mr_architecture and mr_attention_shape have under the same names. */
    MR_OFFSET_NORMS = 1 << 0,
    MR_OUTPUT_NORMS = 1 << 1,
    MR_SCALED_EMBEDDING = 1 << 2,
    MR_LAYER_SCALARS = 1 << 3,
    MR_FUSED_PROJECTIONS = 1 << 4,
    MR_HEAD_NORMS = 1 << 5,
    MR_VALUE_NORM = 1 << 6,
    MR_GATED_ATTENTION = 1 << 7,
    MR_SINKS = 1 << 8,

    MR_UNSCALED_SCORES = 1 << 9,
    MR_CLAMPED_GATE = 1 << 10,    /* whatever hidden_act says */
    MR_LAST_LAYER_FULL = 1 << 11, /* whatever layer_types says */
    MR_ROPE_BY_LAYER_TYPE = 1 << 12,
    MR_YARN_MEANS_LONGROPE = 1 << 13,

    /* Keys that other families leave unread. */
    MR_LAYER_TYPES = 1 << 14,
    MR_WINDOW_SWITCH = 1 << 15,     /* use_sliding_window */
    MR_PARTIAL_ROPE = 1 << 16,      /* partial_rotary_factor */
    MR_SCORE_SCALAR = 1 << 17,      /* query_pre_attn_scalar */
    MR_SCORE_CAP = 1 << 18,         /* attn_logit_softcapping */
    MR_LOGIT_CAP = 1 << 19,         /* final_logit_softcapping */
    MR_LOGIT_CAP_IF_BARE = 1 << 20, /* the same, which the multimodal class drops */
    MR_GLOBAL_HEADS = 1 << 21,      /* global_head_dim, attention_k_eq_v, per_layer_config */
    MR_SHARED_KV = 1 << 22,         /* num_kv_shared_layers, use_double_wide_mlp */
    MR_LAYER_INPUTS = 1 << 23,      /* hidden_size_per_layer_input */
    MR_HIDDEN_ACTIVATION = 1 << 24, /* in place of hidden_act */
    MR_MAY_HAVE_MTP = 1 << 25,      /* mtp_num_hidden_layers */
} mr_trait;

typedef enum mr_expert_place {
    MR_EXPERTS_EVERYWHERE,
    MR_EXPERTS_SPARSELY,     /* by decoder_sparse_step and mlp_only_layers */
    MR_EXPERTS_BESIDE_DENSE, /* under enable_moe_block */
} mr_expert_place;

typedef struct mr_expert_rules {
    mr_expert_place place;
    const char *top_k_key, *width_key;
    const char *shared_width_key; /* or NULL */
    const char *renormalize_key;  /* NULL: always */
    bool biased;
    mr_expert_names names;
} mr_expert_rules;

typedef struct mr_family {
    const char *name;
    const char *wrapper;  /* the multimodal model_type that has this one as text_config; or NULL */
    const char *defaults; /* for absent keys, as JSON */
    uint32_t traits;
    mr_bias_rule qkv_bias, out_bias, ffn_bias;
    mr_layer_pattern pattern;
    int32_t period;
    const char *period_key;         /* or NULL */
    const mr_expert_rules *experts; /* or NULL */
} mr_family;

/* By the config's model_type. NULL is a fault, which goes to the config. */
const mr_family *mr_family_find(mr_config config);
