/* A GGUF architecture is a row of a table, and a function for the keys that are its own. What its
 * files do not say is as llama.cpp assumes. */
#include <math.h>

#include "model/families/layers.h"
#include "model/gguf/translation.h"

static void set_family(translation *t, const char *model_type)
{
    set(t, "model_type", json_string(model_type));
}

/* For a factor of which 0 means the fallback too. */
static void copy_factor(translation *t, const char *name, const char *key, double fallback)
{
    double factor = mr_keys_number(&t->keys, key, 0);
    set(t, name, json_real(factor != 0 ? factor : fallback));
}

static bool layer_has(translation *t, int32_t layer, const char *key)
{
    return mr_keys_of_layer(&t->keys, key, layer, 1) != 0;
}

/* ---- YaRN's variants ------------------------------------------------------------------------- */

/* Gives a setting of YaRN, which is where `key` belongs. */
static void set_yarn(translation *t, const char *name, const char *key, double value)
{
    json_t *scaling = json_object_get(t->config, "rope_scaling");
    const char *type = json_string_value(json_object_get(scaling, "rope_type"));
    if (type && strcmp(type, "yarn") == 0)
        mr_keys_set(&t->keys, scaling, name, json_real(value));
    else if (mr_keys_get(&t->keys, key))
        mr_keys_refuse(&t->keys, key, "RoPE must then be scaled by yarn");
}

/* A file has mscale_all_dim times `unit`, and no mscale: that is 1, or else `alike`. */
static void add_mscale(translation *t, double unit, bool alike)
{
    const char *key = "rope.scaling.yarn_log_multiplier";
    double weight = mr_keys_number(&t->keys, key, 0) / unit;
    if (weight == 0) return;
    set_yarn(t, "mscale_all_dim", key, weight);
    set_yarn(t, "mscale", key, alike ? weight : 1);
}

/* Mistral's scaling of the queries by their position. Returns whether there is any. */
static bool add_query_scaling(translation *t, double fallback)
{
    const char *key = "attention.temperature_scale";
    double strength = mr_keys_number(&t->keys, key, fallback);
    int32_t period = mr_keys_size(&t->keys, "rope.scaling.original_context_length", 0, 0);
    mr_keys_expect(&t->keys, "attention.temperature_length", period);
    if (strength != 0) set_yarn(t, "llama_4_scaling_beta", key, strength);
    return strength != 0;
}

/* ---- Llama, Mistral, Phi and gpt-oss --------------------------------------------------------- */

static void choose_llama_family(translation *t)
{
    if (size_of(t, "num_experts"))
        set_family(t, "mixtral");
    else if (size_of(t, "sliding_window"))
        set_family(t, "mistral");
}

/* No key has the chunk's size or the scaling of the queries, for which the family's defaults hold.
 * Maverick, with 128 experts, lacks the norms of Scout's queries and keys. */
static void add_llama4_layers(translation *t)
{
    mr_gguf_keys *keys = &t->keys;
    if (mr_keys_get(keys, "attention.sliding_window"))
        mr_keys_refuse(keys, "attention.sliding_window", "its attention must be in chunks");
    copy_size(t, "interleave_moe_layer_step", "interleave_moe_layer_step", MR_REQUIRED);
    set(t, "use_qk_norm", json_boolean(size_of(t, "num_experts") != 128));
    json_t *flags = json_array();
    for (int32_t i = 0; i < t->n_layers; i++)
        mr_keys_append(
            keys, flags,
            json_integer(mr_keys_of_layer(keys, "attention.rope_pattern", i, (i + 1) % 4 != 0)));
    set(t, "no_rope_layers", flags);
}

static void add_mistral3_scaling(translation *t)
{
    add_mscale(t, 1, false);
    add_query_scaling(t, 0);
}

/* Phi-3's family reads this at the outer level, where it has a default. */
static void add_original_context(translation *t)
{
    set(t, "original_max_position_embeddings",
        json_integer(mr_keys_size(&t->keys, "rope.scaling.original_context_length",
                                  size_of(t, "max_position_embeddings"), 1)));
}

static void require_expert_width(translation *t)
{
    copy_size(t, "moe_intermediate_size", "expert_feed_forward_length", MR_REQUIRED);
}

/* ---- Muse Glimmer ---------------------------------------------------------------------------- */

/* The one value that a norm's weights all have in every layer; NaN if they differ. */
static double read_constant_norm(translation *t, const char *module)
{
    double value = NAN;
    for (int32_t i = 0; i < t->n_layers && t->keys.fault.status == MR_OK; i++) {
        float stored[MR_MAX_HEAD_SIZE];
        const mr_tensor *tensor = find(t, mr_make_name("blk.%d.%s.weight", i, module).text);
        if (!mr_tensor_is_plain(tensor) || mr_tensor_count(tensor) != t->head_size ||
            t->head_size > MR_MAX_HEAD_SIZE ||
            mr_span_read(stored, tensor->bytes, NULL, &t->keys.fault) != MR_OK)
            return NAN;
        if (i == 0) value = mr_float_at(stored, mr_tensor_type(tensor), 0);
        for (int32_t j = 0; j < t->head_size; j++)
            if (mr_float_at(stored, mr_tensor_type(tensor), j) != value) return NAN;
    }
    return value;
}

/* The norms of queries and keys have no weights. The converter makes some up, to hold the factor of
 * the scores. Only windowed layers have RoPE. */
static void add_muse_layers(translation *t)
{
    double factor = read_constant_norm(t, "attn_q_norm") * read_constant_norm(t, "attn_k_norm");
    if (factor > 0 && isfinite(factor))
        set(t, "qk_scale_factor", json_real(factor));
    else if (t->keys.fault.status == MR_OK)
        mr_error_set(&t->keys.fault, MR_ERR_UNSUPPORTED,
                     "its tensors attn_q_norm and attn_k_norm must each hold one positive number "
                     "throughout");
    set(t, "output_multiplier", json_real(mr_keys_number(&t->keys, "logit_scale", MR_REQUIRED)));
    if (!mr_keys_get(&t->keys, "final_logit_softcapping"))
        set(t, "final_logit_softcapping", json_null());
    json_t *thetas = json_array();
    for (int32_t i = 0; i < t->n_layers; i++)
        mr_keys_append(&t->keys, thetas,
                       mr_gguf_has_window(t, i)
                           ? json_incref(json_object_get(t->config, "rope_theta"))
                           : json_integer(0));
    set(t, "layer_rope_theta", thetas);
}

/* ---- Gemma 4 --------------------------------------------------------------------------------- */

/* The layers that share another's KV cache may have MLPs of twice the width. */
static void add_gemma4_widths(translation *t)
{
    const char *key = "feed_forward_length";
    int64_t width = size_of(t, "intermediate_size");
    int32_t first_shared = t->n_layers - size_of(t, "num_kv_shared_layers");
    bool doubles = mr_keys_of_layer(&t->keys, key, t->n_layers - 1, 0) != width;
    for (int32_t i = 0; i < t->n_layers; i++)
        if (mr_keys_of_layer(&t->keys, key, i, 0) != (doubles && i >= first_shared ? 2 : 1) * width)
            mr_keys_refuse(&t->keys, key,
                           "only layers that share keys may differ, by being double");
    set(t, "use_double_wide_mlp", json_boolean(doubles));
}

static void add_gemma4_layers(translation *t)
{
    mr_gguf_keys *keys = &t->keys;
    int32_t local_size = mr_keys_size(keys, "attention.key_length_swa", MR_REQUIRED, 1);
    mr_keys_expect(keys, "attention.value_length_swa", local_size);
    mr_keys_expect(keys, "rope.dimension_count_swa", local_size);
    if (mr_gguf_has_window(t, t->n_layers - 1))
        mr_keys_refuse(keys, PATTERN_KEY, "the last layer must have no window");

    json_t *layers = json_object();
    int32_t first_full = 0;
    for (int32_t i = 0; i < t->n_layers; i++) {
        bool windowed = mr_gguf_has_window(t, i);
        first_full += windowed && first_full == i;
        int32_t n_kv_heads =
            mr_keys_of_layer(keys, KV_HEADS_KEY, i, size_of(t, "num_key_value_heads"));
        mr_keys_set(keys, layers, mr_make_name("%d", i).text,
                    json_pack("{sisi}", "head_dim", windowed ? local_size : t->head_size,
                              "num_key_value_heads", n_kv_heads));
    }
    set(t, "per_layer_config", layers);
    set(t, "attention_k_eq_v",
        json_boolean(find(t, mr_make_name("blk.%d.attn_k.weight", first_full).text) &&
                     !find(t, mr_make_name("blk.%d.attn_v.weight", first_full).text)));
    set(t, "enable_moe_block", json_boolean(size_of(t, "num_experts")));
    if (size_of(t, "hidden_size_per_layer_input"))
        set_vocabulary(t, "vocab_size_per_layer_input", "per_layer_token_embd.weight");
    add_gemma4_widths(t);
}

/* ---- DeepSeek, GLM and Laguna ---------------------------------------------------------------- */

/* One architecture serves three families. GLM's files name no gating function, but only sigmoid
 * routers have a bias. */
static void choose_deepseek_family(translation *t)
{
    const char *key = "expert_gating_func";
    int32_t function = mr_keys_size(&t->keys, key, 0, 0);
    if (function > MR_GGUF_SIGMOID) mr_keys_refuse(&t->keys, key, "it may be 1 or 2");
    add_mscale(t, 0.1, true);
    if (function ? function == MR_GGUF_SIGMOID : any_tensor_ends_with(t, ".exp_probs_b.bias"))
        return;
    if (add_query_scaling(t, 0) || json_is_true(json_object_get(t->config, "norm_topk_prob"))) {
        set_family(t, "mistral4");
        return;
    }
    set_family(t, "deepseek_v2");
    set(t, "topk_method", json_string("group_limited_greedy"));
}

/* The converter leaves out the scaling of the queries, so the published model's is taken. */
static void add_mistral4_scaling(translation *t)
{
    add_mscale(t, 0.1, false);
    add_query_scaling(t, 0.1);
}

static void add_glm_norms(translation *t)
{
    set(t, "use_qk_norm", json_boolean(any_tensor_ends_with(t, ".attn_q_norm.weight")));
}

static void add_laguna_attention(translation *t)
{
    const char *gain_key = "rope.scaling.yarn_attn_factor";
    if (mr_keys_get(&t->keys, gain_key))
        set_yarn(t, "attention_factor", gain_key, mr_keys_number(&t->keys, gain_key, 1));
    set(t, "rope_parameters",
        json_pack("{s:{s:f}}", "sliding_attention", "partial_rotary_factor",
                  mr_gguf_rotated_share(t, "rope.dimension_count_swa")));
    const mr_tensor *gates = find(t, "blk.0.attn_gate.weight");
    bool per_head = !gates || gates->shape[0] == size_of(t, "num_attention_heads");
    set(t, "gating", json_string(per_head ? "per-head" : "per-element"));
}

/* ---- Recurrent layers ------------------------------------------------------------------------ */

static int32_t read_recurrent_head_size(translation *t)
{
    int32_t n_heads = mr_keys_size(&t->keys, "ssm.time_step_rank", MR_REQUIRED, 1);
    int32_t inner = mr_keys_size(&t->keys, "ssm.inner_size", MR_REQUIRED, 1);
    if (inner % n_heads)
        mr_keys_reject(&t->keys, "ssm.inner_size", "a multiple of ssm.time_step_rank");
    return inner / n_heads;
}

static void add_delta_layers(translation *t)
{
    mr_gguf_keys *keys = &t->keys;
    set(t, "linear_value_head_dim", json_integer(read_recurrent_head_size(t)));

    const char *period_key = "full_attention_interval";
    mr_keys_get(keys, period_key); /* a list of the layers outranks it */
    json_t *types = json_array();
    for (int32_t i = 0; i < t->n_layers; i++) {
        bool full = mr_gguf_is_full(t, i, "attention.recurrent_layers", period_key);
        mr_keys_append(keys, types, json_string(full ? "full_attention" : "linear_attention"));
    }
    set(t, "layer_types", types);
}

/* Layers without KV heads are of the `other` type. Returns whether there are any. */
static bool add_hybrid_layers(translation *t, const char *other)
{
    bool is_hybrid = false;
    json_t *types = json_array();
    for (int32_t i = 0; i < t->n_layers; i++) {
        bool attends = layer_has(t, i, KV_HEADS_KEY);
        mr_keys_append(&t->keys, types, json_string(attends ? "full_attention" : other));
        is_hybrid |= !attends;
    }
    set(t, "layer_types", types);
    return is_hybrid;
}

static void add_mamba(translation *t)
{
    copy_size(t, "mamba_n_heads", "ssm.time_step_rank", MR_REQUIRED);
    copy_size(t, "mamba_n_groups", "ssm.group_count", MR_REQUIRED);
    copy_size(t, "mamba_d_state", "ssm.state_size", MR_REQUIRED);
    copy_size(t, "mamba_d_conv", "ssm.conv_kernel", MR_REQUIRED);
    set(t, "mamba_d_head", json_integer(read_recurrent_head_size(t)));
    set(t, "mamba_conv_bias", json_boolean(any_tensor_ends_with(t, ".ssm_conv1d.bias")));
    set(t, "mamba_proj_bias", json_boolean(any_tensor_ends_with(t, ".ssm_in.bias")));
}

/* Granite 4 without Mamba layers is a "granite" file, with the keys of a hybrid. Both use
 * rope.scaling.finetuned to say whether there is RoPE at all. */
static void add_granite_layers(translation *t)
{
    copy_factor(t, "attention_multiplier", "attention.scale", 1 / sqrt(MR_MAX(t->head_size, 1)));
    copy_factor(t, "embedding_multiplier", "embedding_scale", 1);
    copy_factor(t, "residual_multiplier", "residual_scale", 1);
    copy_factor(t, "logits_scaling", "logit_scale", 1);
    bool has_rope = mr_keys_size(&t->keys, "rope.scaling.finetuned", 1, 0);
    bool is_hybrid = add_hybrid_layers(t, "mamba");
    if (is_hybrid || mr_keys_get(&t->keys, "ssm.state_size")) add_mamba(t);
    int32_t width = size_of(t, "intermediate_size");
    bool has_experts = size_of(t, "num_experts");
    if (!is_hybrid && !has_experts && has_rope &&
        !mr_keys_get(&t->keys, "expert_shared_feed_forward_length"))
        return;
    set_family(t, "granitemoehybrid");
    if (!has_experts) set(t, "num_experts", json_integer(0));
    set(t, "position_embedding_type", json_string(has_rope ? "rope" : "nope"));
    set(t, "moe_intermediate_size", json_integer(width));
    copy_size(t, "shared_expert_intermediate_size", "expert_shared_feed_forward_length",
              has_experts ? MR_REQUIRED : width);
}

/* Each layer is one block: attention, an FFN, or with neither Mamba. */
static void add_nemotron_layers(translation *t)
{
    add_mamba(t);
    const char *ffn = size_of(t, "num_experts") ? "moe" : "mlp";
    json_t *types = json_array();
    for (int32_t i = 0; i < t->n_layers; i++) {
        bool attends = layer_has(t, i, KV_HEADS_KEY),
             has_ffn = layer_has(t, i, "feed_forward_length");
        if (attends && has_ffn)
            mr_keys_refuse(&t->keys, "feed_forward_length", "it must be 0 in a layer that attends");
        mr_keys_append(&t->keys, types,
                       json_string(attends   ? "attention"
                                   : has_ffn ? ffn
                                             : "mamba"));
    }
    set(t, "layer_types", types);
    int32_t latent = mr_keys_size(&t->keys, "moe_latent_size", 0, 0);
    if (latent) set(t, "moe_latent_size", json_integer(latent));
}

static void add_lfm2_layers(translation *t)
{
    add_hybrid_layers(t, "conv");
    copy_size(t, "conv_L_cache", "shortconv.l_cache", MR_REQUIRED);
    set(t, "conv_bias", json_boolean(any_tensor_ends_with(t, ".shortconv.conv.bias")));
    set(t, "block_auto_adjust_ff_dim", json_false()); /* the converter has done so */
    set(t, "use_expert_bias", json_boolean(any_tensor_ends_with(t, ".exp_probs_b.bias")));
    set(t, "norm_topk_prob", json_boolean(mr_keys_size(&t->keys, "expert_weights_norm", 1, 0)));
}

/* ---- The table ------------------------------------------------------------------------------- */

#define MOE (EXPERTS | EXPERT_WIDTH)
#define QWEN35 (DELTA | MTP | PARTIAL_ROPE)
#define DEEPSEEK (MOE | ROUTING | GROUPS | MTP)

// clang-format off
const gguf_architecture mr_gguf_architectures[] = {
    {"llama", "llama", EXPERTS | WINDOW, .finish = choose_llama_family},
    {"llama4", "llama4_text", MOE, .finish = add_llama4_layers},
    {"muse-glimmer", "muse_glimmer_text", WINDOW | LOGIT_CAP, .finish = add_muse_layers,
     .period = 4, .window = MR_REQUIRED},
    {"mistral3", "ministral3", .finish = add_mistral3_scaling},
    {"mistral4", "mistral4", DEEPSEEK | LATENT, .finish = add_mistral4_scaling},
    {"phi3", "phi3", WINDOW | PARTIAL_ROPE, .finish = add_original_context},
    {"qwen2", "qwen2", .traits = 0},
    {"qwen2vl", "qwen2_5_vl_text", .traits = 0},
    {"qwen3", "qwen3", .traits = 0},
    {"qwen3moe", "qwen3_moe", .traits = MOE},
    {"qwen3vl", "qwen3_vl_text", .traits = 0},
    {"qwen3vlmoe", "qwen3_vl_moe_text", .traits = MOE},
    {"qwen3next", "qwen3_next", QWEN35 | MOE | SHARED_EXPERT, .finish = add_delta_layers,
     .period = 4},
    {"qwen35", "qwen3_5_text", QWEN35, .finish = add_delta_layers, .period = 4},
    {"qwen35moe", "qwen3_5_moe_text", QWEN35 | MOE | SHARED_EXPERT, .finish = add_delta_layers,
     .period = 4},
    {"gemma2", "gemma2", WINDOW | SCORE_CAP | LOGIT_CAP,
     .period = 2, .window = 4096, .layers_of_27b = 46},
    {"gemma3", "gemma3_text", WINDOW | LOCAL_ROPE | LOGIT_CAP, .period = 6, .layers_of_27b = 62},
    {"gemma4", "gemma4_text", WINDOW | LOCAL_ROPE | LOGIT_CAP | MOE | UNLIKE_LAYERS,
     .finish = add_gemma4_layers, .period = 6, .window = MR_REQUIRED},
    {"gpt-oss", "gpt_oss", WINDOW | EXPERTS | EXACT_YARN, .finish = require_expert_width,
     .period = 2, .window = MR_REQUIRED},
    {"deepseek2", "deepseek_v3", DEEPSEEK | LATENT, .finish = choose_deepseek_family},
    {"glm4moe", "glm4_moe", DEEPSEEK | SIGMOID | PARTIAL_ROPE, .finish = add_glm_norms},
    {"laguna", "laguna",
     MOE | SHARED_EXPERT | ROUTING | SIGMOID | WINDOW | LOCAL_ROPE | PARTIAL_ROPE | HEADS_BY_LAYER,
     .finish = add_laguna_attention, .period = 4, .full_first = true},
    {"granite", "granite", HYBRID, .finish = add_granite_layers},
    {"granitehybrid", "granite", HYBRID | EXPERTS, .finish = add_granite_layers},
    {"nemotron_h", "nemotron_h", HYBRID | NO_ROPE, .finish = add_nemotron_layers},
    {"nemotron_h_moe", "nemotron_h", HYBRID | NO_ROPE | DEEPSEEK | SIGMOID | SHARED_EXPERT,
     .finish = add_nemotron_layers},
    {"lfm2", "lfm2", HYBRID, .finish = add_lfm2_layers},
    {"lfm2moe", "lfm2_moe", HYBRID | MOE | ROUTING | SIGMOID, .finish = add_lfm2_layers},
    {NULL},
};
// clang-format on
