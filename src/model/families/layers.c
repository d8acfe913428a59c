#include "model/families/layers.h"

#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "model/families/rope.h"

enum { MAX_EXPERTS = 4096, MAX_EXPERTS_IN_ALL = 1 << 17, MAX_TAPS = 64 };

typedef enum layer_type { FULL, WINDOWED, RECURRENT, N_TYPES } layer_type;

typedef struct reader {
    mr_architecture *architecture;
    mr_config config;
    const mr_family *family;
    mr_arena *arena;
    int32_t context; /* the config's own, which RoPE may stretch */
} reader;

static bool has(const reader *read, mr_trait trait)
{
    return read->family->traits & trait;
}

static bool read_bias(mr_config config, const char *key, mr_bias_rule rule)
{
    return rule == MR_BIAS_ALWAYS || (rule == MR_BIAS_IF_SET && mr_config_flag(config, key, false));
}

/* ---- The kinds of layer ---------------------------------------------------------------------- */

/* The size of the window, or 0. */
static int32_t read_window(const reader *read)
{
    if (has(read, MR_WINDOW_SWITCH) && !mr_config_flag(read->config, "use_sliding_window", false))
        return 0;
    return mr_config_integer(read->config, "sliding_window", 0, 1, INT32_MAX);
}

static layer_type listed_type(const reader *read, const json_t *types, int32_t index)
{
    const char *key = "layer_types", *type = json_string_value(json_array_get(types, index));
    bool hybrid = read->family->pattern == MR_MOSTLY_RECURRENT;
    if (!type) mr_config_reject(read->config, key, "a list with a name for each layer");
    if (!type || strcmp(type, "full_attention") == 0) return FULL;

    if (strcmp(type, hybrid ? "linear_attention" : "sliding_attention") != 0)
        mr_config_refuse(read->config, key,
                         hybrid ? "each may be full_attention or linear_attention"
                                : "each may be full_attention or sliding_attention");
    else if (!hybrid && read_window(read) == 0)
        mr_config_reject(read->config, key, "all full_attention, as no sliding_window is in use");
    return hybrid ? RECURRENT : WINDOWED;
}

static layer_type type_of(const reader *read, int32_t index)
{
    const mr_family *family = read->family;
    if (has(read, MR_LAST_LAYER_FULL) && index == read->architecture->n_layers - 1) return FULL;
    const json_t *types = mr_config_get(read->config, "layer_types");
    if (types && has(read, MR_LAYER_TYPES)) return listed_type(read, types, index);

    if (family->pattern == MR_ALL_FULL) return FULL;
    if (family->pattern == MR_ALL_WINDOWED) return WINDOWED;
    if (family->pattern == MR_LATE_WINDOWED)
        return index < mr_config_integer(read->config, "max_window_layers", 0, 0, INT32_MAX)
                   ? FULL
                   : WINDOWED;
    int32_t period = family->period;
    if (family->period_key)
        period = mr_config_integer(read->config, family->period_key, period, 1, INT32_MAX);
    if ((index + 1) % period == 0) return FULL;
    return family->pattern == MR_MOSTLY_WINDOWED ? WINDOWED : RECURRENT;
}

/* ---- Mixers ---------------------------------------------------------------------------------- */

/* Takes the two sizes from these keys, where the config has them. */
static void read_heads(mr_attention_shape *shape, mr_config config, const char *count_key,
                       const char *size_key)
{
    shape->n_kv_heads = mr_config_integer(config, count_key, shape->n_kv_heads, 1, MR_MAX_HEADS);
    if (shape->n_heads % shape->n_kv_heads != 0)
        mr_config_reject(config, count_key, "a divisor of num_attention_heads");
    shape->head_size = mr_config_integer(config, size_key, shape->head_size, 2, MR_MAX_HEAD_SIZE);
    if (shape->head_size < 2 || shape->head_size > MR_MAX_HEAD_SIZE || shape->head_size % 2 != 0)
        mr_config_reject(config, size_key,
                         "an even size (without it, hidden_size / num_attention_heads)");
}

/* A layer's entry in per_layer_config, whose keys are indices that may have leading zeros. */
static mr_config overrides_of(mr_config config, int32_t index)
{
    mr_config all = mr_config_section(config, "per_layer_config"), own = {NULL, config.fault};
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)all.values, key, value)
    {
        char *end;
        if (strtol(key, &end, 10) == index) own = mr_config_section(all, key);
        if (end == key || *end) mr_config_reject(config, "per_layer_config", "keyed by layer");
    }
    json_object_foreach((json_t *)own.values, key, value)
    {
        if (strcmp(key, "head_dim") != 0 && strcmp(key, "num_key_value_heads") != 0)
            mr_config_refuse(config, "per_layer_config",
                             "layers may differ in head_dim and num_key_value_heads");
    }
    return own;
}

static void read_global_heads(mr_attention_shape *shape, mr_config config, layer_type type,
                              int32_t index)
{
    shape->keys_are_values = type == FULL && mr_config_flag(config, "attention_k_eq_v", false);
    const char *count_key =
        shape->keys_are_values ? "num_global_key_value_heads" : "num_key_value_heads";
    if (json_object_get(config.values, "per_layer_config"))
        read_heads(shape, overrides_of(config, index), "num_key_value_heads", "head_dim");
    else if (type == FULL)
        read_heads(shape, config, count_key, "global_head_dim");
}

static float read_score_scale(const reader *read, int32_t head_size)
{
    if (has(read, MR_UNSCALED_SCORES)) return 1;
    if (!has(read, MR_SCORE_SCALAR)) return (float)(1 / sqrt(head_size));
    return (float)(1 /
                   sqrt(mr_config_positive(read->config, "query_pre_attn_scalar", MR_REQUIRED)));
}

/* `last` is the previous layer of this type, or NULL. */
static mr_attention_shape read_attention(const reader *read, layer_type type, int32_t index,
                                         const mr_attention_shape *last)
{
    mr_config config = read->config;
    int32_t n_heads =
        mr_config_integer(config, "num_attention_heads", MR_REQUIRED, 1, MR_MAX_HEADS);
    mr_attention_shape shape = {
        .n_heads = n_heads,
        .n_kv_heads = n_heads,
        .head_size = read->architecture->width / n_heads,
        .window = type == WINDOWED ? read_window(read) : 0,
        .kv_layer = index,
        .head_norms = has(read, MR_HEAD_NORMS),
        .value_norm = has(read, MR_VALUE_NORM),
        .gated = has(read, MR_GATED_ATTENTION),
        .sinks = has(read, MR_SINKS),
        .qkv_bias = read_bias(config, "attention_bias", read->family->qkv_bias),
        .out_bias = read_bias(config, "attention_bias", read->family->out_bias),
    };
    shape.declared_window = shape.window;
    read_heads(&shape, config, "num_key_value_heads", "head_dim");
    if (has(read, MR_GLOBAL_HEADS)) read_global_heads(&shape, config, type, index);
    if (has(read, MR_SCORE_CAP))
        shape.score_cap = (float)mr_config_positive(config, "attn_logit_softcapping", 0);
    if (config.fault->status != MR_OK) return shape;
    shape.score_scale = read_score_scale(read, shape.head_size);

    if (last && last->head_size == shape.head_size) {
        shape.rope = last->rope;
        shape.long_frequencies = last->long_frequencies;
    } else {
        const mr_rope_request request = {read->family->traits, type == WINDOWED, read->context};
        mr_rope_read(&shape, read->architecture, config, &request, read->arena);
    }
    return shape;
}

static mr_delta_op read_delta(mr_config config)
{
    mr_delta_op shape = {
        .n_key_heads = mr_config_integer(config, "linear_num_key_heads", 16, 1, MR_MAX_HEADS),
        .n_value_heads = mr_config_integer(config, "linear_num_value_heads", 32, 1, MR_MAX_HEADS),
        .key_size = mr_config_integer(config, "linear_key_head_dim", 128, 1, MR_MAX_HEAD_SIZE),
        .value_size = mr_config_integer(config, "linear_value_head_dim", 128, 1, MR_MAX_HEAD_SIZE),
        .taps = mr_config_integer(config, "linear_conv_kernel_dim", 4, 2, MAX_TAPS),
    };
    if (shape.n_value_heads % shape.n_key_heads != 0)
        mr_config_reject(config, "linear_num_key_heads", "a divisor of linear_num_value_heads");
    return shape;
}

/* A late layer reads the cache of the last one of its type that has its own. */
static void share_kv(mr_layer *layer, mr_config config, const mr_attention_shape *last)
{
    mr_attention_shape *own = &layer->attention;
    if (last && last->head_size == own->head_size && last->n_kv_heads == own->n_kv_heads)
        own->kv_layer = last->kv_layer;
    else
        mr_config_reject(config, "num_kv_shared_layers",
                         "small enough to leave each kind of layer one with its own keys");
    if (mr_config_flag(config, "use_double_wide_mlp", false)) layer->ffn_width *= 2;
}

/* ---- Feed-forward networks ------------------------------------------------------------------- */

static mr_glu read_glu(const reader *read)
{
    mr_config config = read->config;
    if (has(read, MR_CLAMPED_GATE)) {
        if (mr_config_number(config, "swiglu_limit", 7) != 7)
            mr_config_refuse(config, "swiglu_limit", "the gate is clamped at 7");
        return MR_GLU_CLAMPED;
    }
    bool other_key = has(read, MR_HIDDEN_ACTIVATION);
    const char *key = other_key ? "hidden_activation" : "hidden_act";
    const char *name = mr_config_string(config, key, other_key ? "gelu_pytorch_tanh" : "silu");
    bool gelu = strcmp(name, "gelu_pytorch_tanh") == 0 || strcmp(name, "gelu_new") == 0;
    if (!gelu && strcmp(name, "silu") != 0 && strcmp(name, "swish") != 0)
        mr_config_refuse(config, key, "it may be silu or gelu_pytorch_tanh");
    if (gelu && read->family->pattern == MR_MOSTLY_RECURRENT)
        mr_config_refuse(config, key, "the gated delta rule's convolution ends in silu");
    return gelu ? MR_GLU_GELU_TANH : MR_GLU_SILU;
}

static bool has_experts(const reader *read, int32_t index)
{
    const mr_expert_rules *rules = read->family->experts;
    mr_config config = read->config;
    if (!rules || rules->place == MR_EXPERTS_EVERYWHERE) return rules != NULL;
    if (rules->place == MR_EXPERTS_BESIDE_DENSE)
        return mr_config_flag(config, "enable_moe_block", false);

    const json_t *dense = mr_config_get(config, "mlp_only_layers");
    if (dense && !json_is_array(dense)) mr_config_reject(config, "mlp_only_layers", "a list");
    for (size_t i = 0; i < json_array_size(dense); i++) {
        const json_t *item = json_array_get(dense, i);
        if (!json_is_integer(item)) mr_config_reject(config, "mlp_only_layers", "a list of layers");
        if (json_integer_value(item) == index) return false;
    }
    return (index + 1) % mr_config_integer(config, "decoder_sparse_step", 1, 1, INT32_MAX) == 0;
}

static mr_moe_shape read_experts(mr_config config, const mr_expert_rules *rules)
{
    bool local =
        !mr_config_get(config, "num_experts") && mr_config_get(config, "num_local_experts");
    mr_moe_shape shape = {
        .n_routed = mr_config_integer(config, local ? "num_local_experts" : "num_experts",
                                      MR_REQUIRED, 1, MAX_EXPERTS),
        .width = mr_config_integer(config, rules->width_key, MR_REQUIRED, 1, MR_MAX_WIDTH),
        .routed_scale = 1,
        .shared_gate = true,
        .routing.renormalize =
            !rules->renormalize_key || mr_config_flag(config, rules->renormalize_key, false),
        .biased = rules->biased,
        .names = &rules->names,
    };
    shape.top_k = mr_config_integer(config, rules->top_k_key, MR_REQUIRED, 1, shape.n_routed);
    if (rules->shared_width_key)
        shape.shared_width =
            mr_config_integer(config, rules->shared_width_key, MR_REQUIRED, 1, MR_MAX_WIDTH);
    return shape;
}

static void read_ffn(mr_layer *layer, const reader *read, int32_t index)
{
    const mr_expert_rules *rules = read->family->experts;
    layer->glu = read_glu(read);
    if (has_experts(read, index)) {
        layer->experts = read_experts(read->config, rules);
        if (rules->place != MR_EXPERTS_BESIDE_DENSE) return;
    }
    layer->ffn_width =
        mr_config_integer(read->config, "intermediate_size", MR_REQUIRED, 1, MR_MAX_WIDTH);
    layer->ffn_bias = read_bias(read->config, "mlp_bias", read->family->ffn_bias);
}

/* ---- The whole ------------------------------------------------------------------------------- */

void mr_layers_read(mr_architecture *architecture, mr_config config, const mr_family *family,
                    mr_arena *arena)
{
    const reader read = {architecture, config, family, arena, architecture->max_context};
    int32_t n_layers = architecture->n_layers, n_shared = 0;
    if (has(&read, MR_SHARED_KV))
        n_shared = mr_config_integer(config, "num_kv_shared_layers", 0, 0, n_layers - 1);
    mr_layer *layers = mr_arena_alloc(arena, n_layers, sizeof *layers);
    if (!layers) {
        (void)mr_fail_memory(config.fault);
        return;
    }
    const mr_attention_shape *last[N_TYPES] = {0};
    for (int32_t i = 0; i < n_layers && config.fault->status == MR_OK; i++) {
        layer_type type = type_of(&read, i);
        layers[i].mixer = type == RECURRENT ? MR_MIXER_GATED_DELTA : MR_MIXER_ATTENTION;
        if (type == RECURRENT)
            layers[i].delta = read_delta(config);
        else
            layers[i].attention = read_attention(&read, type, i, last[type]);
        read_ffn(&layers[i], &read, i);
        if (layers[i].experts.n_routed * n_layers > MAX_EXPERTS_IN_ALL)
            mr_config_refuse(config, "num_hidden_layers",
                             "layers times experts may be at most 131072");
        if (i >= n_layers - n_shared) share_kv(&layers[i], config, last[type]);
        last[type] = &layers[i].attention;
    }
    /* The context is known only now: any layer's RoPE may have stretched it. */
    for (int32_t i = 0; i < n_layers; i++)
        if (layers[i].attention.window >= architecture->max_context) layers[i].attention.window = 0;
    architecture->layers = layers;
}
