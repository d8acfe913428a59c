/* Reads the sizes of a mixer that carries a state from token to token. */
#include <float.h>

#include "model/families/reader.h"

static bool has_sigmoid_gate(mr_config config)
{
    const char *key = "output_gate_type", *name = mr_config_string(config, key, "silu");
    if (strcmp(name, "sigmoid") == 0) return true;
    if (strcmp(name, "silu") != 0 && strcmp(name, "swish") != 0)
        mr_config_refuse(config, key, "it may be sigmoid or silu");
    return false;
}

static void read_delta(mr_delta_op *shape, const mr_layer_reader *read)
{
    mr_config config = read->config;
    *shape = (mr_delta_op){
        .n_key_heads = mr_config_integer(config, "linear_num_key_heads", 16, 1, MR_MAX_HEADS),
        .n_value_heads = mr_config_integer(config, "linear_num_value_heads", 32, 1, MR_MAX_HEADS),
        .key_size = mr_config_integer(config, "linear_key_head_dim", 128, 1, MR_MAX_HEAD_SIZE),
        .value_size = mr_config_integer(config, "linear_value_head_dim", 128, 1, MR_MAX_HEAD_SIZE),
        .taps = mr_config_integer(config, "linear_conv_kernel_dim", 4, 2, MR_MAX_TAPS),
        .sigmoid_gate = read->family->layers.output_gate && has_sigmoid_gate(config),
    };
    if (shape->n_value_heads % shape->n_key_heads != 0)
        mr_config_reject(config, "linear_num_key_heads", "a divisor of linear_num_value_heads");
}

static int32_t read_mamba_head_size(mr_config config, int32_t width, int32_t n_heads)
{
    const char *key = "mamba_d_head";
    const json_t *value = mr_config_get(config, key);
    if (value && !(json_is_string(value) && strcmp(json_string_value(value), "auto") == 0))
        return mr_config_integer(config, key, MR_REQUIRED, 1, MR_MAX_HEAD_SIZE);
    int32_t size = mr_config_integer(config, "mamba_expand", 2, 1, 64) * width / n_heads;
    if (size >= 1 && size <= MR_MAX_HEAD_SIZE) return size;
    mr_config_reject(config, key, "a head's size");
    return 1;
}

/* transformers writes an infinite limit as Infinity, or as {"__float__": "Infinity"}. */
static float limit_at(const json_t *limits, size_t index)
{
    const json_t *value = json_array_get(limits, index);
    const char *name = json_string_value(json_object_get(value, "__float__"));
    if (name && strcmp(name, "Infinity") == 0) return FLT_MAX;
    return json_is_number(value) ? (float)fmin(json_number_value(value), FLT_MAX) : NAN;
}

static void read_step_limits(mr_mamba_shape *shape, mr_config config)
{
    const char *key = "time_step_limit";
    const json_t *limits = mr_config_get(config, key);
    shape->least_step = limits ? limit_at(limits, 0) : 0;
    shape->most_step = limits ? limit_at(limits, 1) : FLT_MAX;
    if (json_array_size(limits) > 2 ||
        !(shape->least_step >= 0 && shape->least_step <= shape->most_step))
        mr_config_reject(config, key, "a lower and an upper limit, from 0 on");
}

static void read_mamba(mr_mamba_shape *shape, const mr_layer_reader *read)
{
    mr_config config = read->config;
    int32_t n_heads = mr_config_integer(config, "mamba_n_heads", 128, 1, MR_MAX_HEADS);
    *shape = (mr_mamba_shape){
        .n_heads = n_heads,
        .head_size = read_mamba_head_size(config, read->architecture->width, n_heads),
        .state_size = mr_config_integer(config, "mamba_d_state", MR_REQUIRED, 1, MR_MAX_HEAD_SIZE),
        .taps = mr_config_integer(config, "mamba_d_conv", 4, 2, MR_MAX_TAPS),
        .n_groups = mr_config_integer(config, "mamba_n_groups", 8, 1, MR_MAX_HEADS),
        .norm_epsilon = read->architecture->norm_epsilon,
        .biased = mr_config_flag(config, "mamba_proj_bias", false),
        .convolution_bias = mr_config_flag(config, "mamba_conv_bias", true),
    };
    shape->n_norm_groups = read->family->layers.norm_by_group ? shape->n_groups : 1;
    if (n_heads % shape->n_groups != 0)
        mr_config_reject(config, "mamba_n_groups", "a divisor of the number of Mamba heads");
    read_step_limits(shape, config);
}

void mr_read_recurrence(mr_layer *layer, const mr_layer_reader *read)
{
    mr_config config = read->config;
    layer->mixer = read->family->layers.recurrence;
    if (layer->mixer == MR_MIXER_GATED_DELTA)
        read_delta(&layer->delta, read);
    else if (layer->mixer == MR_MIXER_MAMBA)
        read_mamba(&layer->mamba, read);
    else
        layer->short_convolution = (mr_short_convolution_shape){
            mr_config_integer(config, "conv_L_cache", 3, 2, MR_MAX_TAPS),
            mr_config_flag(config, "conv_bias", false)};
}
