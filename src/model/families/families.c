/* The families. Their defaults are those of transformers' configuration classes. */
#include "model/families/families.h"

// clang-format off
#define JSON(...) #__VA_ARGS__
#define SPELT(...) (const mr_spelling[]){__VA_ARGS__, {NULL, NULL}}

#define USUAL_PARTS {"gate_proj", "up_proj", "down_proj"}
#define OPTIONAL_BIASES .attention.qkv_bias = MR_IF_SET, .attention.out_bias = MR_IF_SET
#define HEAD_NORMS .attention.head_norms = MR_ALWAYS

static const mr_expert_names MIXTRAL_NAMES = {
    "block_sparse_moe.gate", "block_sparse_moe.experts", "block_sparse_moe.switch_mlp",
    .parts = {"w1", "w3", "w2"}};
static const mr_expert_names GEMMA4_NAMES = {
    "router.proj", "experts", "experts.switch_glu", .parts = USUAL_PARTS};
static const mr_expert_names GPT_OSS_NAMES = {
    "mlp.router", "mlp.experts", "mlp.experts", USUAL_PARTS, .interleaved = true};
static const mr_expert_names LLAMA4_NAMES = {
    "mlp.gate", "mlp.experts", "mlp.switch_mlp", USUAL_PARTS, .input_major = true};
static const mr_expert_names LFM2_NAMES = {
    "mlp.gate", "mlp.experts", "mlp.switch_mlp", .parts = {"w1", "w3", "w2"}};

/* ---- What several rows share ----------------------------------------------------------------- */

#define QWEN2_LAYERS .layers = {MR_LATE_LOCAL, .reads_types = true, .window_switch = true}
#define QWEN_HYBRID                                                                                \
    OPTIONAL_BIASES, HEAD_NORMS, .attention.gates = MR_GATES_IN_QUERIES, .rope.partial = true,     \
    .offset_norms = true, .layers.pattern = MR_MOSTLY_LOCAL, .layers.period = 4,                   \
    .layers.period_key = "full_attention_interval", .layers.recurrence = MR_MIXER_GATED_DELTA,     \
    .layers.reads_types = true
#define QWEN3_5 QWEN_HYBRID, .mtp = MR_MTP_APART
#define QWEN4                                                                                      \
    QWEN_HYBRID, .hyper_connections = true, .attention.indexer = true, .layers.output_gate = true
#define QWEN4_MOE                                                                                  \
    QWEN4, .layers.ngrams = true,                                                                  \
    .experts = {MR_EXPERTS_EVERYWHERE, MR_SHARED_GATED, .renormalize = MR_IF_SET}

#define GEMMA_ACTIVATION {"hidden_act", "hidden_activation"}
#define GEMMA OPTIONAL_BIASES, .output_norms = true, .scaled_embedding = true
#define GEMMA4                                                                                     \
    GEMMA, HEAD_NORMS, .attention.value_norm = true, .attention.scores = MR_SCORES_UNSCALED,       \
    .attention.global_heads = true, .rope.by_layer_type = true, .logit_cap = true,                 \
    .layer_scalars = true,                                                                         \
    .layers = {MR_MOSTLY_LOCAL, 6, .reads_types = true, .last_is_full = true, .shared_kv = true}

#define DEEPSEEK_NAMES                                                                             \
    .keys = SPELT({"num_experts", "n_routed_experts"}),                                            \
    .tensors = SPELT({"shared_expert", "shared_experts"})
#define SIGMOID_ROUTING                                                                            \
    .sigmoid = true, .sum_epsilon = 1e-20f, .renormalize = MR_IF_SET, .choice_bias = MR_ALWAYS,    \
    .groups = true, .routed_scale = true
#define DEEPSEEK_V3                                                                                \
    DEEPSEEK_NAMES, .mtp = MR_MTP_AS_NEXT_LAYER,                                                   \
    .only = JSON({"scoring_func": ["sigmoid"], "topk_method": ["noaux_tc"], "moe_layer_freq": [1]})
#define LATENT_ATTENTION OPTIONAL_BIASES, .attention.latent = true

#define GRANITE                                                                                    \
    OPTIONAL_BIASES, .attention.scores = MR_SCORES_BY_MULTIPLIER, .multipliers = true

#define LFM2_KEYS {"rms_norm_eps", "norm_eps"}, {"tie_word_embeddings", "tie_embedding"}
#define LFM2                                                                                       \
    HEAD_NORMS,                                                                                    \
    .layers = {MR_FULL_IF_LISTED, .recurrence = MR_MIXER_SHORT_CONVOLUTION, .reads_types = true},  \
    .only = JSON({"hidden_act": ["silu"]}),                                                        \
    .tensors = SPELT({"model.norm", "model.embedding_norm"}, {"input_layernorm", "operator_norm"}, \
                     {"post_attention_layernorm", "ffn_norm"}, {"o_proj", "out_proj"},             \
                     {"q_norm", "q_layernorm"}, {"k_norm", "k_layernorm"},                         \
                     {"mlp.gate_proj", "mlp.w1"}, {"mlp.up_proj", "mlp.w3"},                       \
                     {"mlp.down_proj", "mlp.w2"}, {"gate.e_score_correction_bias", "expert_bias"}, \
                     {"mlp", "feed_forward"})

const mr_family mr_families[] = {
    /* ---- Meta -------------------------------------------------------------------------------- */
    {"llama", OPTIONAL_BIASES, .ffn.bias = MR_IF_SET, .mtp = MR_MTP_APART,
     .defaults = JSON({"max_position_embeddings": 2048})},

    {"llama4_text", "llama4", OPTIONAL_BIASES, .attention.head_norms = MR_IF_SET,
     .attention.weightless_norms = true, .attention.norms_follow_rope = true,
     .layers = {MR_LOCAL_WITH_ROPE, .reads_types = true, .chunked = true},
     .rope = {MR_ROPE_BY_LIST, .neighbours = MR_ALWAYS},
     .experts = {MR_EXPERTS_INTERLEAVED, MR_SHARED_BY_WIDTH, .sigmoid = true, .scales_input = true,
                 .names = &LLAMA4_NAMES},
     .keys = SPELT({"intermediate_size", "intermediate_size_mlp"},
                   {"moe_intermediate_size", "intermediate_size"},
                   {"shared_expert_intermediate_size", "intermediate_size"}),
     .tensors = SPELT({"mlp.gate", "mlp.router"}, {"mlp", "feed_forward"}),
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8,
                       "head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 5e5,
                       "intermediate_size_mlp": 16384, "num_local_experts": 16,
                       "num_experts_per_tok": 1, "use_qk_norm": true,
                       "attention_chunk_size": 8192})},

    {"muse_glimmer_text", "muse_glimmer", HEAD_NORMS,
     .attention.weightless_norms = true, .attention.gates = MR_SIGMOID_GATES,
     .attention.scores = MR_SCORES_WITH_FACTOR, .rope.place = MR_ROPE_BY_THETA,
     .layers = {MR_LOCAL_FROM_END, 4, .reads_types = true},
     .offset_norms = true, .plain_final_norm = true, .output_norms = true, .normed_embedding = true,
     .logit_cap = true, .post_norm_epsilon = true, .logit_multiplier = true,
     .keys = SPELT(GEMMA_ACTIVATION), .only = JSON({"attention_bias": [false]}),
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 2,
                       "head_dim": 128, "rms_norm_eps": 1e-5, "post_norm_eps": 1e-8,
                       "hidden_activation": "silu", "sliding_window": 2048,
                       "final_logit_softcapping": 20, "qk_scale_factor": 3.87,
                       "output_multiplier": 0.19611613513818404})},

    /* ---- Mistral ----------------------------------------------------------------------------- */
    {"mistral", "mistral3", MR_NESTED_BY_TYPE, .layers = {MR_ALL_LOCAL, .reads_types = true},
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8,
                       "sliding_window": 4096})},

    {"ministral", "mistral3", MR_NESTED_BY_TYPE, .layers = {MR_ALL_LOCAL, .reads_types = true},
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8,
                       "sliding_window": 4096})},

    {"ministral3", "mistral3", MR_NESTED_BY_TYPE, .layers = {MR_ALL_LOCAL},
     .rope.scales_queries = true,
     .defaults = JSON({"max_position_embeddings": 262144, "num_key_value_heads": 8,
                       "head_dim": 128, "rms_norm_eps": 1e-5,
                       "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16,
                           "original_max_position_embeddings": 16384, "mscale": 1,
                           "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}})},

    {"mistral4", "mistral3", MR_NESTED_BY_TYPE, LATENT_ATTENTION, DEEPSEEK_NAMES,
     .rope = {.neighbours = MR_IF_SET, .scales_queries = true},
     .experts = {MR_EXPERTS_AFTER_DENSE, MR_SHARED_BY_COUNT, .renormalize = MR_IF_SET,
                 .routed_scale = true},
     .only = JSON({"n_group": [1], "sliding_window": []}),
     .defaults = JSON({"max_position_embeddings": 1048576, "q_lora_rank": 1024,
                       "kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64,
                       "v_head_dim": 128, "rope_interleave": true, "n_routed_experts": 128,
                       "n_shared_experts": 1, "num_experts_per_tok": 4, "norm_topk_prob": true,
                       "moe_intermediate_size": 2048,
                       "rope_parameters": {"rope_type": "yarn", "factor": 128,
                           "original_max_position_embeddings": 8192, "mscale": 1,
                           "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}})},

    {"mixtral", .layers = {MR_ALL_LOCAL},
     .experts = {MR_EXPERTS_EVERYWHERE, .renormalize = MR_ALWAYS, .names = &MIXTRAL_NAMES},
     .keys = SPELT({"moe_intermediate_size", "intermediate_size"}),
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8,
                       "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8,
                       "num_experts_per_tok": 2})},

    /* ---- Qwen -------------------------------------------------------------------------------- */
    {"qwen2", .attention.qkv_bias = MR_ALWAYS, QWEN2_LAYERS,
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 32,
                       "sliding_window": 4096, "max_window_layers": 28})},

    {"qwen2_5_vl_text", "qwen2_5_vl", MR_NESTED_OR_FLAT, .attention.qkv_bias = MR_ALWAYS,
     QWEN2_LAYERS,
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 8,
                       "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": 4096,
                       "max_window_layers": 80})},

    {"qwen3", OPTIONAL_BIASES, HEAD_NORMS, QWEN2_LAYERS,
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 32,
                       "head_dim": 128, "sliding_window": 4096, "max_window_layers": 28})},

    {"qwen3_moe", OPTIONAL_BIASES, HEAD_NORMS, .layers = {MR_ALL_LOCAL, .window_switch = true},
     .experts = {MR_EXPERTS_SPARSELY, .renormalize = MR_IF_SET},
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 4,
                       "intermediate_size": 6144, "sliding_window": 4096,
                       "num_local_experts": 128, "num_experts_per_tok": 8,
                       "moe_intermediate_size": 768})},

    {"qwen3_vl_text", "qwen3_vl", OPTIONAL_BIASES, HEAD_NORMS,
     .defaults = JSON({"max_position_embeddings": 128000, "num_key_value_heads": 32,
                       "head_dim": 128, "rope_theta": 5e5})},

    {"qwen3_vl_moe_text", "qwen3_vl_moe", OPTIONAL_BIASES, HEAD_NORMS,
     .experts = {MR_EXPERTS_SPARSELY, .renormalize = MR_ALWAYS},
     .only = JSON({"norm_topk_prob": [true]}),
     .defaults = JSON({"max_position_embeddings": 128000, "num_key_value_heads": 16,
                       "rope_theta": 5e5, "intermediate_size": 5632, "num_local_experts": 60,
                       "num_experts_per_tok": 4, "moe_intermediate_size": 1408})},

    {"qwen3_next", QWEN3_5,
     .experts = {MR_EXPERTS_SPARSELY, MR_SHARED_GATED, .renormalize = MR_IF_SET},
     .tensors = SPELT({"in_proj_qkv", "in_proj_qkvz"}, {"in_proj_z", "in_proj_qkvz"},
                      {"in_proj_b", "in_proj_ba"}, {"in_proj_a", "in_proj_ba"}),
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 2,
                       "head_dim": 256, "partial_rotary_factor": 0.25, "intermediate_size": 5632,
                       "num_local_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true,
                       "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})},

    {"qwen3_5_text", "qwen3_5", QWEN3_5,
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 4,
                       "head_dim": 256, "partial_rotary_factor": 0.25})},

    {"qwen3_5_moe_text", "qwen3_5_moe", QWEN3_5,
     .experts = {MR_EXPERTS_EVERYWHERE, MR_SHARED_GATED, .renormalize = MR_ALWAYS},
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 2,
                       "head_dim": 256, "partial_rotary_factor": 0.25, "num_local_experts": 256,
                       "num_experts_per_tok": 8, "moe_intermediate_size": 512,
                       "shared_expert_intermediate_size": 512})},

    {"qwen4_text", "qwen4", QWEN4,
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 2,
                       "head_dim": 256, "intermediate_size": 12288, "indexer_n_heads": 16,
                       "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048,
                       "indexer_compress_ratio": 4})},

    {"qwen4_moe_text", "qwen4_moe", QWEN4_MOE,
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 2,
                       "head_dim": 256, "num_local_experts": 512, "num_experts_per_tok": 10,
                       "norm_topk_prob": true, "moe_intermediate_size": 512,
                       "shared_expert_intermediate_size": 512, "indexer_n_heads": 4,
                       "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048,
                       "indexer_compress_ratio": 4})},

    {"qwen4_exp_text", "qwen4_exp", QWEN4_MOE,
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 2,
                       "head_dim": 256, "num_local_experts": 512, "num_experts_per_tok": 10,
                       "norm_topk_prob": true, "moe_intermediate_size": 512,
                       "shared_expert_intermediate_size": 512})},

    /* ---- Gemma ------------------------------------------------------------------------------- */
    {"gemma2", GEMMA, .attention.scores = MR_SCORES_BY_SCALAR, .attention.score_cap = true,
     .offset_norms = true, .logit_cap = true, .layers = {MR_MOSTLY_LOCAL, 2, .reads_types = true},
     .keys = SPELT(GEMMA_ACTIVATION),
     .defaults = JSON({"max_position_embeddings": 8192, "num_key_value_heads": 4, "head_dim": 256,
                       "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
                       "sliding_window": 4096, "query_pre_attn_scalar": 256,
                       "attn_logit_softcapping": 50, "final_logit_softcapping": 30})},

    {"gemma3_text", "gemma3", GEMMA, HEAD_NORMS, .attention.scores = MR_SCORES_BY_SCALAR,
     .rope.by_layer_type = true, .offset_norms = true, .logit_cap_if_bare = true,
     .layers = {MR_MOSTLY_LOCAL, 6, "sliding_window_pattern", .reads_types = true},
     .keys = SPELT(GEMMA_ACTIVATION),
     .defaults = JSON({"max_position_embeddings": 131072, "vocab_size": 262208,
                       "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                       "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                       "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
                       "sliding_window": 4096, "query_pre_attn_scalar": 256, "rope_theta": 1e6})},

    {"gemma4_text", "gemma4", GEMMA4, .layer_inputs = true,
     .experts = {MR_EXPERTS_BESIDE_DENSE, .renormalize = MR_ALWAYS, .names = &GEMMA4_NAMES},
     .keys = SPELT(GEMMA_ACTIVATION, {"num_experts_per_tok", "top_k_experts"}),
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 4,
                       "head_dim": 256, "global_head_dim": 512, "tie_word_embeddings": true,
                       "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 512,
                       "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144,
                       "rope_parameters": {"full_attention": {"rope_type": "proportional",
                           "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})},

    {"gemma4_unified_text", "gemma4_unified", GEMMA4, .keys = SPELT(GEMMA_ACTIVATION),
     .only = JSON({"hidden_size_per_layer_input": [0], "enable_moe_block": [false]}),
     .defaults = JSON({"max_position_embeddings": 262144, "num_key_value_heads": 4,
                       "head_dim": 256, "global_head_dim": 512, "tie_word_embeddings": true,
                       "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 1024,
                       "rope_parameters": {"full_attention": {"rope_type": "proportional",
                           "partial_rotary_factor": 0.25, "rope_theta": 1e6}}})},

    /* ---- DeepSeek and GLM -------------------------------------------------------------------- */
    {"deepseek_v2", LATENT_ATTENTION, DEEPSEEK_NAMES, .rope.neighbours = MR_ALWAYS,
     .experts = {MR_EXPERTS_AFTER_DENSE, MR_SHARED_BY_COUNT, .groups = true, .routed_scale = true},
     .only = JSON({"scoring_func": ["softmax"], "topk_method": ["greedy", "group_limited_greedy"],
                   "norm_topk_prob": [false], "moe_layer_freq": [1], "mlp_bias": [false]}),
     .defaults = JSON({"max_position_embeddings": 2048, "q_lora_rank": 1536, "kv_lora_rank": 512,
                       "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
                       "n_routed_experts": 64, "n_shared_experts": 2, "topk_method": "greedy"})},

    {"deepseek_v3", LATENT_ATTENTION, DEEPSEEK_V3, .rope.neighbours = MR_IF_SET,
     .experts = {MR_EXPERTS_AFTER_DENSE, MR_SHARED_BY_COUNT, SIGMOID_ROUTING},
     .defaults = JSON({"max_position_embeddings": 4096, "q_lora_rank": 1536, "kv_lora_rank": 512,
                       "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
                       "rope_interleave": true, "first_k_dense_replace": 3,
                       "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
                       "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
                       "routed_scaling_factor": 2.5, "moe_intermediate_size": 2048})},

    {"glm4_moe", DEEPSEEK_V3, .attention = {.qkv_bias = MR_IF_SET, .head_norms = MR_IF_SET},
     .rope.partial = true, .experts = {MR_EXPERTS_AFTER_DENSE, MR_SHARED_BY_COUNT, SIGMOID_ROUTING},
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8,
                       "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
                       "first_k_dense_replace": 1, "n_routed_experts": 128, "n_shared_experts": 1,
                       "num_experts_per_tok": 8, "norm_topk_prob": true,
                       "moe_intermediate_size": 1408})},

    {"glm4_moe_lite", LATENT_ATTENTION, DEEPSEEK_V3, .rope.neighbours = MR_IF_SET,
     .experts = {MR_EXPERTS_BY_TYPE, MR_SHARED_BY_COUNT, SIGMOID_ROUTING},
     .defaults = JSON({"max_position_embeddings": 202752, "rms_norm_eps": 1e-5,
                       "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
                       "qk_rope_head_dim": 64, "v_head_dim": 256, "rope_interleave": true,
                       "first_k_dense_replace": 1, "n_routed_experts": 64, "n_shared_experts": 1,
                       "num_experts_per_tok": 4, "norm_topk_prob": true,
                       "routed_scaling_factor": 1.8, "moe_intermediate_size": 1536})},

    /* ---- Granite, Nemotron and LFM2 ---------------------------------------------------------- */
    {"granite", GRANITE, .ffn.bias = MR_IF_SET,
     .defaults = JSON({"max_position_embeddings": 2048})},

    {"granitemoehybrid", GRANITE, .rope.place = MR_ROPE_IF_NAMED,
     .layers = {MR_ALL_LOCAL, .recurrence = MR_MIXER_MAMBA, .reads_types = true},
     .experts = {MR_EXPERTS_IF_COUNTED, MR_SHARED_BY_WIDTH, .renormalize = MR_ALWAYS},
     .keys = SPELT({"layer_types", "layers_block_type"},
                   {"intermediate_size", "shared_intermediate_size"},
                   {"moe_intermediate_size", "intermediate_size"},
                   {"shared_expert_intermediate_size", "shared_intermediate_size"}),
     .tensors = SPELT({"mlp.gate", "block_sparse_moe.router.layer"},
                      {"mlp.experts", "block_sparse_moe"}, {"mlp.shared_expert", "mlp"},
                      {"mlp", "shared_mlp"}, {"gate_up_proj", "input_linear"},
                      {"down_proj", "output_linear"}),
     .defaults = JSON({"max_position_embeddings": 2048, "num_local_experts": 8,
                       "num_experts_per_tok": 2, "shared_intermediate_size": 1024,
                       "mamba_n_groups": 1, "mamba_d_state": 256})},

    {"nemotron_h", .rope.place = MR_ROPE_NOWHERE, .ffn = {MR_SQUARED_RELU, .bias = MR_IF_SET},
     .layers = {MR_ONE_BLOCK_A_LAYER, .recurrence = MR_MIXER_MAMBA, .norm_by_group = true,
                .reads_types = true},
     .experts = {MR_EXPERTS_EVERYWHERE, MR_SHARED_BY_WIDTH, SIGMOID_ROUTING, .latent = true},
     .keys = SPELT({"layer_types", "layers_block_type"}, {"rms_norm_eps", "layer_norm_epsilon"},
                   {"num_experts", "n_routed_experts"},
                   {"shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"},
                   {"mamba_n_heads", "mamba_num_heads"}, {"mamba_d_head", "mamba_head_dim"},
                   {"mamba_d_state", "ssm_state_size"}, {"mamba_n_groups", "n_groups"},
                   {"mamba_d_conv", "conv_kernel"}, {"mamba_conv_bias", "use_conv_bias"},
                   {"mamba_proj_bias", "use_bias"}, {"time_step_limit", "mamba_dt_limit"}),
     .tensors = SPELT({"model.embed_tokens", "model.embeddings"}, {"model.norm", "model.norm_f"},
                      {"input_layernorm", "norm"}, {"post_attention_layernorm", "norm"},
                      {"self_attn", "mixer"}, {"mamba", "mixer"}, {"mlp", "mixer"},
                      {"shared_expert", "shared_experts"}),
     .only = JSON({"mlp_hidden_act": ["relu2"], "mamba_hidden_act": ["silu", "swish"],
                   "attention_bias": [false], "sliding_window": [], "n_shared_experts": [1]}),
     .defaults = JSON({"max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": 128,
                       "layer_norm_epsilon": 1e-5, "mamba_head_dim": 64, "ssm_state_size": 128,
                       "n_routed_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": true})},

    {"lfm2", LFM2, .ffn.adjusted_width = true,
     .keys = SPELT(LFM2_KEYS, {"intermediate_size", "block_ff_dim"}),
     .defaults = JSON({"max_position_embeddings": 128000, "num_key_value_heads": 8,
                       "norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": true})},

    {"lfm2_moe", LFM2,
     .experts = {MR_EXPERTS_AFTER_DENSE, .sigmoid = true, .sum_epsilon = 1e-6f,
                 .renormalize = MR_IF_SET, .choice_bias = MR_IF_SET, .routed_scale = true,
                 .names = &LFM2_NAMES},
     .keys = SPELT(LFM2_KEYS, {"first_k_dense_replace", "num_dense_layers"}),
     .defaults = JSON({"max_position_embeddings": 128000, "num_key_value_heads": 8,
                       "norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": true,
                       "num_dense_layers": 2, "num_experts": 32, "num_experts_per_tok": 4,
                       "use_expert_bias": true, "norm_topk_prob": true,
                       "moe_intermediate_size": 1792})},

    /* ---- Others ------------------------------------------------------------------------------ */
    {"phi3", .fused_projections = true, .layers = {MR_ALL_LOCAL},
     .rope = {.partial = true, .yarn_means_longrope = true},
     .defaults = JSON({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
                       "rms_norm_eps": 1e-5})},

    /* A softmax over the chosen logits is the whole softmax, renormalised. */
    {"gpt_oss", OPTIONAL_BIASES, .attention.sinks = true, .ffn.activation = MR_CLAMPED_GATE,
     .layers = {MR_MOSTLY_LOCAL, 2, .reads_types = true},
     .experts = {MR_EXPERTS_EVERYWHERE, .renormalize = MR_ALWAYS, .biased = true,
                 .names = &GPT_OSS_NAMES},
     .keys = SPELT({"moe_intermediate_size", "intermediate_size"}),
     .only = JSON({"swiglu_limit": [7]}),
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8,
                       "head_dim": 64, "rms_norm_eps": 1e-5, "attention_bias": true,
                       "sliding_window": 128, "num_local_experts": 128, "num_experts_per_tok": 4,
                       "rope_theta": 150000,
                       "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                                           "original_max_position_embeddings": 4096}})},

    {"laguna", HEAD_NORMS, .attention.gates = MR_SOFTPLUS_GATES,
     .attention.heads_by_layer = true, .layers.reads_types = true,
     .rope = {.by_layer_type = true, .partial = true},
     .experts = {MR_EXPERTS_BY_TYPE, MR_SHARED_BY_WIDTH, .sigmoid = true, .renormalize = MR_ALWAYS,
                 .choice_bias = MR_ALWAYS, .routed_scale = true},
     .keys = SPELT({"routed_scaling_factor", "moe_routed_scaling_factor"}),
     .tensors = SPELT({"self_attn.gate_proj", "self_attn.g_proj"},
                      {"gate.e_score_correction_bias", "experts.e_score_correction_bias"}),
     .only = JSON({"moe_apply_router_weight_on_input": [false], "norm_topk_prob": [true],
                   "moe_router_logit_softcapping": [0], "swa_attention_sink_enabled": [false],
                   "attention_bias": [false],
                   "gating": [true, "per-head", "per-element"]}),
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8,
                       "head_dim": 128, "sliding_window": 512, "first_k_dense_replace": 1,
                       "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
                       "shared_expert_intermediate_size": 512, "moe_routed_scaling_factor": 1,
                       "rope_parameters": {
                           "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
                           "sliding_attention": {"partial_rotary_factor": 1}}})},

    {NULL},
};
// clang-format on
