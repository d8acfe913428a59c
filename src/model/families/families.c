/* The families. Their defaults are those of transformers' configuration classes. */
#include "model/families/families.h"

#include "base/buffer.h"

#define JSON(...) #__VA_ARGS__

#define USUAL_PARTS                                                                                \
    {                                                                                              \
        "gate_proj", "up_proj", "down_proj"                                                        \
    }
#define QWEN_NAMES "mlp.gate", "mlp.experts", "mlp.switch_mlp", USUAL_PARTS

static const mr_expert_rules MIXTRAL_EXPERTS = {
    .top_k_key = "num_experts_per_tok",
    .width_key = "intermediate_size",
    .names = {"block_sparse_moe.gate",
              "block_sparse_moe.experts",
              "block_sparse_moe.switch_mlp",
              {"w1", "w3", "w2"},
              false},
};

static const mr_expert_rules QWEN3_EXPERTS = {
    .place = MR_EXPERTS_SPARSELY,
    .top_k_key = "num_experts_per_tok",
    .width_key = "moe_intermediate_size",
    .renormalize_key = "norm_topk_prob",
    .names = {QWEN_NAMES, false},
};

static const mr_expert_rules QWEN3_5_EXPERTS = {
    .top_k_key = "num_experts_per_tok",
    .width_key = "moe_intermediate_size",
    .shared_width_key = "shared_expert_intermediate_size",
    .names = {QWEN_NAMES, false},
};

static const mr_expert_rules GEMMA4_EXPERTS = {
    .place = MR_EXPERTS_BESIDE_DENSE,
    .top_k_key = "top_k_experts",
    .width_key = "moe_intermediate_size",
    .names = {"router.proj", "experts", "experts.switch_glu", USUAL_PARTS, false},
};

/* A softmax over the chosen logits is the whole softmax, renormalised. */
static const mr_expert_rules GPT_OSS_EXPERTS = {
    .top_k_key = "num_experts_per_tok",
    .width_key = "intermediate_size",
    .biased = true,
    .names = {"mlp.router", "mlp.experts", "mlp.experts", USUAL_PARTS, .interleaved = true},
};

#define OPTIONAL_BIASES .qkv_bias = MR_BIAS_IF_SET, .out_bias = MR_BIAS_IF_SET
#define GEMMA (MR_OUTPUT_NORMS | MR_SCALED_EMBEDDING | MR_HIDDEN_ACTIVATION | MR_LAYER_TYPES)
#define QWEN3_5                                                                                    \
    (MR_OFFSET_NORMS | MR_HEAD_NORMS | MR_GATED_ATTENTION | MR_PARTIAL_ROPE | MR_LAYER_TYPES |     \
     MR_MAY_HAVE_MTP)

// clang-format off
static const mr_family FAMILIES[] = {
    {"llama", OPTIONAL_BIASES, .ffn_bias = MR_BIAS_IF_SET, .traits = MR_MAY_HAVE_MTP,
     .defaults = JSON({"max_position_embeddings": 2048})},

    {"mistral", .traits = MR_LAYER_TYPES, .pattern = MR_ALL_WINDOWED,
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8,
                       "sliding_window": 4096})},

    {"ministral", .traits = MR_LAYER_TYPES, .pattern = MR_ALL_WINDOWED,
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8,
                       "sliding_window": 4096})},

    {"mixtral", .pattern = MR_ALL_WINDOWED, .experts = &MIXTRAL_EXPERTS,
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8,
                       "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8,
                       "num_experts_per_tok": 2})},

    {"phi3", .traits = MR_FUSED_PROJECTIONS | MR_PARTIAL_ROPE | MR_YARN_MEANS_LONGROPE,
     .pattern = MR_ALL_WINDOWED,
     .defaults = JSON({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
                       "rms_norm_eps": 1e-5})},

    {"qwen2", .traits = MR_LAYER_TYPES | MR_WINDOW_SWITCH, .qkv_bias = MR_BIAS_ALWAYS,
     .pattern = MR_LATE_WINDOWED,
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 32,
                       "sliding_window": 4096, "max_window_layers": 28})},

    {"qwen3", .traits = MR_HEAD_NORMS | MR_LAYER_TYPES | MR_WINDOW_SWITCH, OPTIONAL_BIASES,
     .pattern = MR_LATE_WINDOWED,
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 32,
                       "head_dim": 128, "sliding_window": 4096, "max_window_layers": 28})},

    {"qwen3_moe", .traits = MR_HEAD_NORMS | MR_WINDOW_SWITCH, OPTIONAL_BIASES,
     .pattern = MR_ALL_WINDOWED, .experts = &QWEN3_EXPERTS,
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 4,
                       "intermediate_size": 6144, "sliding_window": 4096,
                       "num_local_experts": 128, "num_experts_per_tok": 8,
                       "moe_intermediate_size": 768})},

    {"qwen3_5_text", "qwen3_5", .traits = QWEN3_5, OPTIONAL_BIASES,
     .pattern = MR_MOSTLY_RECURRENT, .period = 4, .period_key = "full_attention_interval",
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 4,
                       "head_dim": 256, "partial_rotary_factor": 0.25})},

    {"qwen3_5_moe_text", "qwen3_5_moe", .traits = QWEN3_5, OPTIONAL_BIASES,
     .pattern = MR_MOSTLY_RECURRENT, .period = 4, .period_key = "full_attention_interval",
     .experts = &QWEN3_5_EXPERTS,
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 2,
                       "head_dim": 256, "partial_rotary_factor": 0.25, "num_local_experts": 256,
                       "num_experts_per_tok": 8, "moe_intermediate_size": 512,
                       "shared_expert_intermediate_size": 512})},

    {"gemma2", .traits = GEMMA | MR_OFFSET_NORMS | MR_SCORE_SCALAR | MR_SCORE_CAP | MR_LOGIT_CAP,
     OPTIONAL_BIASES, .pattern = MR_MOSTLY_WINDOWED, .period = 2,
     .defaults = JSON({"max_position_embeddings": 8192, "num_key_value_heads": 4, "head_dim": 256,
                       "tie_word_embeddings": true, "sliding_window": 4096,
                       "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50,
                       "final_logit_softcapping": 30})},

    {"gemma3_text", "gemma3",
     .traits = GEMMA | MR_OFFSET_NORMS | MR_HEAD_NORMS | MR_SCORE_SCALAR | MR_LOGIT_CAP_IF_BARE |
               MR_ROPE_BY_LAYER_TYPE,
     OPTIONAL_BIASES,
     .pattern = MR_MOSTLY_WINDOWED, .period = 6, .period_key = "sliding_window_pattern",
     .defaults = JSON({"max_position_embeddings": 131072, "vocab_size": 262208,
                       "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                       "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                       "tie_word_embeddings": true, "sliding_window": 4096,
                       "query_pre_attn_scalar": 256, "rope_theta": 1e6})},

    {"gemma4_text", "gemma4",
     .traits = GEMMA | MR_HEAD_NORMS | MR_VALUE_NORM | MR_UNSCALED_SCORES | MR_LOGIT_CAP |
               MR_ROPE_BY_LAYER_TYPE | MR_LAST_LAYER_FULL | MR_GLOBAL_HEADS | MR_SHARED_KV |
               MR_LAYER_INPUTS | MR_LAYER_SCALARS,
     OPTIONAL_BIASES, .pattern = MR_MOSTLY_WINDOWED, .period = 6, .experts = &GEMMA4_EXPERTS,
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 4,
                       "head_dim": 256, "global_head_dim": 512, "tie_word_embeddings": true,
                       "sliding_window": 512, "hidden_size_per_layer_input": 256,
                       "vocab_size_per_layer_input": 262144,
                       "rope_parameters": {"full_attention": {"rope_type": "proportional",
                           "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})},

    {"gpt_oss", .traits = MR_SINKS | MR_CLAMPED_GATE | MR_LAYER_TYPES, OPTIONAL_BIASES,
     .pattern = MR_MOSTLY_WINDOWED, .period = 2, .experts = &GPT_OSS_EXPERTS,
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8,
                       "head_dim": 64, "rms_norm_eps": 1e-5, "attention_bias": true,
                       "sliding_window": 128, "num_local_experts": 128, "num_experts_per_tok": 4,
                       "rope_theta": 150000,
                       "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                                           "original_max_position_embeddings": 4096}})},
};
// clang-format on

/* Families that people will try, by the start of their names, and what each of them needs. */
static const struct {
    const char *opening, *need;
} STRANGERS[] = {
    {"deepseek_v", "latent attention (MLA)"},
    {"llama4", "chunked attention, layers without RoPE and routing that scales an expert's input"},
    {"granite", "multipliers on its embedding, scores, residual branches and logits"},
};

static void refuse_family(mr_config config, const char *name)
{
    mr_buffer text = {0};
    for (size_t i = 0; name && i < MR_COUNT(STRANGERS); i++)
        if (strncmp(name, STRANGERS[i].opening, strlen(STRANGERS[i].opening)) == 0)
            mr_buffer_printf(&text, "it needs %s; ", STRANGERS[i].need);
    mr_buffer_printf(&text, "%sone of the families that Millrace runs:", name ? "use " : "");
    for (const mr_family *family = FAMILIES; family < FAMILIES + MR_COUNT(FAMILIES); family++)
        mr_buffer_printf(&text, "%s %s", family == FAMILIES ? "" : ",",
                         family->wrapper ? family->wrapper : family->name);
    (name ? mr_config_refuse : mr_config_reject)(config, "model_type",
                                                 text.failed ? "" : text.data);
    mr_buffer_release(&text);
}

const mr_family *mr_family_find(mr_config config)
{
    const char *name = mr_config_string(config, "model_type", NULL);
    for (const mr_family *family = FAMILIES; name && family < FAMILIES + MR_COUNT(FAMILIES);
         family++)
        if (strcmp(name, family->name) == 0 ||
            (family->wrapper && strcmp(name, family->wrapper) == 0))
            return family;
    refuse_family(config, name);
    return NULL;
}
