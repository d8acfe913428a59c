/* Reads a layer's feed-forward network: an MLP, a mixture of experts, or both. */
#include "model/families/reader.h"

enum { MAX_EXPERTS = 4096 };

static const mr_expert_names USUAL_NAMES = {"mlp.gate", "mlp.experts", "mlp.switch_mlp",
                                            .parts = {"gate_proj", "up_proj", "down_proj"}};

static mr_glu read_glu(const mr_layer_reader *read)
{
    mr_activation_rule rule = read->family->ffn.activation;
    if (rule != MR_AS_NAMED) return rule == MR_CLAMPED_GATE ? MR_GLU_CLAMPED : MR_GLU_RELU2;
    const char *key = "hidden_act", *name = mr_config_string(read->config, key, "silu");
    bool gelu = strcmp(name, "gelu_pytorch_tanh") == 0 || strcmp(name, "gelu_new") == 0;
    if (!gelu && strcmp(name, "silu") != 0 && strcmp(name, "swish") != 0)
        mr_config_refuse(read->config, key, "it may be silu or gelu_pytorch_tanh");
    if (gelu && read->family->layers.recurrence)
        mr_config_refuse(read->config, key, "the recurrent layers' convolution ends in silu");
    return gelu ? MR_GLU_GELU_TANH : MR_GLU_SILU;
}

/* ---- Experts --------------------------------------------------------------------------------- */

static int32_t count_experts(mr_config config, int32_t least)
{
    bool local =
        !mr_config_get(config, "num_experts") && mr_config_get(config, "num_local_experts");
    return mr_config_integer(config, local ? "num_local_experts" : "num_experts", MR_REQUIRED,
                             least, MAX_EXPERTS);
}

static bool ends_period(const mr_layer_reader *read, const char *key)
{
    return (read->index + 1) % mr_config_integer(read->config, key, 1, 1, INT32_MAX) == 0;
}

static bool is_listed_as_sparse(const mr_layer_reader *read)
{
    const char *key = "mlp_layer_types", *name = mr_config_name_at(read->config, key, read->index);
    if (strcmp(name, "sparse") == 0) return true;
    if (strcmp(name, "dense") != 0)
        mr_config_refuse(read->config, key, "each may be dense or sparse");
    return false;
}

bool mr_has_experts(const mr_layer_reader *read)
{
    mr_config config = read->config;
    mr_expert_place place = read->family->experts.place;
    if (place == MR_EXPERTS_BY_TYPE && mr_config_get(config, "mlp_layer_types"))
        return is_listed_as_sparse(read);
    switch (place) {
    case MR_EXPERTS_NOWHERE: return false;
    case MR_EXPERTS_EVERYWHERE: return true;
    case MR_EXPERTS_IF_COUNTED: return count_experts(config, 0) > 0;
    case MR_EXPERTS_BESIDE_DENSE: return mr_config_flag(config, "enable_moe_block", false);
    case MR_EXPERTS_SPARSELY:
        return !mr_config_lists(config, "mlp_only_layers", read->index, false) &&
               ends_period(read, "decoder_sparse_step");
    case MR_EXPERTS_INTERLEAVED:
        return mr_config_lists(config, "moe_layers", read->index,
                               ends_period(read, "interleave_moe_layer_step"));
    default:
        return read->index >= mr_config_integer(config, "first_k_dense_replace", 0, 0, INT32_MAX);
    }
}

/* Groups of which all compete are none. */
static void read_groups(mr_moe_shape *shape, mr_config config)
{
    if (strcmp(mr_config_string(config, "topk_method", ""), "greedy") == 0) return;
    int32_t n_groups = mr_config_integer(config, "n_group", 1, 1, shape->n_routed);
    int32_t top_groups = mr_config_integer(config, "topk_group", 1, 1, n_groups);
    int32_t each = shape->n_routed / n_groups;
    if (top_groups >= n_groups) return;
    if (each * n_groups != shape->n_routed || each < 1 + shape->routing.sigmoid)
        mr_config_reject(config, "n_group",
                         "a divisor of the experts, with two or more in a group");
    else if (top_groups * each < shape->top_k)
        mr_config_reject(config, "topk_group", "enough groups for the experts of a token");
    shape->routing.n_groups = n_groups, shape->routing.top_groups = top_groups;
}

static int32_t read_shared_width(mr_config config, mr_shared_expert rule, int32_t routed_width)
{
    if (rule == MR_NO_SHARED_EXPERT) return 0;
    if (rule == MR_SHARED_BY_COUNT)
        return routed_width * mr_config_integer(config, "n_shared_experts", MR_REQUIRED, 0,
                                                MR_MAX_WIDTH / routed_width);
    return mr_config_integer(config, "shared_expert_intermediate_size", MR_REQUIRED, 1,
                             MR_MAX_WIDTH);
}

static mr_moe_shape read_experts(mr_config config, const mr_expert_rules *rules)
{
    mr_moe_shape shape = {
        .n_routed = count_experts(config, 1),
        .width = mr_config_integer(config, "moe_intermediate_size", MR_REQUIRED, 1, MR_MAX_WIDTH),
        .routing = {.sigmoid = rules->sigmoid,
                    .renormalize = mr_is_present(rules->renormalize, config, "norm_topk_prob"),
                    .sum_epsilon = rules->sum_epsilon,
                    .scales_input = rules->scales_input},
        .choice_bias = mr_is_present(rules->choice_bias, config, "use_expert_bias"),
        .routed_scale = 1,
        .shared_gate = rules->shared == MR_SHARED_GATED,
        .biased = rules->biased,
        .names = rules->names ? rules->names : &USUAL_NAMES,
    };
    shape.top_k = mr_config_integer(config, "num_experts_per_tok", MR_REQUIRED, 1, shape.n_routed);
    shape.shared_width = read_shared_width(config, rules->shared, shape.width);
    if (rules->groups) read_groups(&shape, config);
    if (rules->routed_scale)
        shape.routed_scale = (float)mr_config_positive(config, "routed_scaling_factor", 1);
    if (rules->latent)
        shape.latent_width = mr_config_integer(config, "moe_latent_size", 0, 1, MR_MAX_WIDTH);
    return shape;
}

/* ---- The whole ------------------------------------------------------------------------------- */

/* Llama's original rule, by which a gated MLP has as many weights as an ungated one of `width`. */
static int32_t adjust_width(mr_config config, int32_t width)
{
    const char *key = "block_ffn_dim_multiplier";
    if (!mr_config_flag(config, "block_auto_adjust_ff_dim", true)) return width;
    double adjusted = floor(2.0 * width / 3);
    if (!json_is_null(json_object_get(config.values, key))) {
        int32_t unit = mr_config_integer(config, "block_multiple_of", 256, 1, MR_MAX_WIDTH);
        adjusted = ceil(floor(adjusted * mr_config_positive(config, key, 1)) / unit) * unit;
    }
    if (adjusted >= 1 && adjusted <= MR_MAX_WIDTH) return (int32_t)adjusted;
    mr_config_reject(config, key, "a factor that leaves the MLP a usable width");
    return 1;
}

void mr_read_ffn(mr_layer *layer, const mr_layer_reader *read, bool with_experts)
{
    const mr_family *family = read->family;
    mr_config config = read->config;
    bool biased = mr_is_present(family->ffn.bias, config, "mlp_bias");
    layer->glu = read_glu(read);
    if (with_experts) {
        layer->experts = read_experts(config, &family->experts);
        if (biased) mr_config_refuse(config, "mlp_bias", "a shared expert has no biases");
        if (family->experts.place != MR_EXPERTS_BESIDE_DENSE) return;
    }
    layer->ffn_width = mr_config_integer(config, "intermediate_size", MR_REQUIRED, 1, MR_MAX_WIDTH);
    if (family->ffn.adjusted_width) layer->ffn_width = adjust_width(config, layer->ffn_width);
    layer->ffn_bias = biased;
}
