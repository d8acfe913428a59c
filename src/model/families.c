/* The families, as a table of how each one's config differs, and the one reader that follows it.
 * The defaults are those of transformers' configuration classes. */
#include <math.h>
#include <stdio.h>

#include "base/buffer.h"
#include "base/error.h"
#include "checkpoint/shards.h"
#include "model/architecture.h"
#include "model/rope.h"

/* Far beyond any model, yet small enough that no row's width overflows 32 bits. */
enum { MAX_LAYERS = 4096, MAX_HEADS = 4096, MAX_HEAD_SIZE = 4096, MAX_WIDTH = 1 << 24 };

typedef enum bias_rule {
    BIAS_NEVER,
    BIAS_IF_SET, /* attention_bias or mlp_bias */
    BIAS_ALWAYS,
} bias_rule;

/* Which layers have the sliding window, unless layer_types lists them. */
typedef enum window_rule {
    WINDOW_NEVER,
    WINDOW_ALL,
    WINDOW_LATE_IF_SET, /* under use_sliding_window, those from max_window_layers on */
} window_rule;

typedef struct family {
    const char *name;
    bias_rule qkv_bias, out_bias, ffn_bias;
    window_rule windows;
    bool head_norms;
    /* For absent keys; 0 derives the value from the other sizes. */
    int32_t max_context, n_kv_heads, head_size;
} family;

static const family families[] = {
    {"llama", .qkv_bias = BIAS_IF_SET, .out_bias = BIAS_IF_SET, .ffn_bias = BIAS_IF_SET,
     .max_context = 2048},
    {"mistral", .windows = WINDOW_ALL, .max_context = 131072, .n_kv_heads = 8},
    {"ministral", .windows = WINDOW_ALL, .max_context = 131072, .n_kv_heads = 8},
    {"qwen2", .qkv_bias = BIAS_ALWAYS, .windows = WINDOW_LATE_IF_SET, .max_context = 32768,
     .n_kv_heads = 32},
    {"qwen3", .qkv_bias = BIAS_IF_SET, .out_bias = BIAS_IF_SET, .windows = WINDOW_LATE_IF_SET,
     .head_norms = true, .max_context = 32768, .n_kv_heads = 32, .head_size = 128},
};

static const family *find_family(mr_config config)
{
    const char *name = mr_config_string(config, "model_type", NULL);
    for (size_t i = 0; name && i < MR_COUNT(families); i++)
        if (strcmp(name, families[i].name) == 0) return &families[i];

    mr_buffer choices = {0};
    mr_buffer_append_string(&choices, "one of the families that Millrace runs:");
    for (size_t i = 0; i < MR_COUNT(families); i++)
        mr_buffer_printf(&choices, "%s %s", i ? "," : "", families[i].name);
    char remedy[512];
    snprintf(remedy, sizeof remedy, "%s%s", name ? "use " : "", choices.failed ? "" : choices.data);
    mr_buffer_release(&choices);
    (name ? mr_config_refuse : mr_config_reject)(config, "model_type", remedy);
    return NULL;
}

/* Switches that turn a family's decoder into something else. */
static void refuse_variants(mr_config config)
{
    const json_t *classes = mr_config_get(config, "architectures");
    const char *class = json_string_value(json_array_get(classes, 0));
    if (class && strstr(class, "For") && !strstr(class, "ForCausalLM"))
        mr_config_refuse(config, "architectures", "Millrace runs causal language models");
    if (!mr_config_flag(config, "is_causal", true))
        mr_config_refuse(config, "is_causal", "attention must be causal");
    if (mr_config_flag(config, "use_bidirectional_attention", false))
        mr_config_refuse(config, "use_bidirectional_attention", "attention must be causal");
    if (mr_config_flag(config, "rope_interleaved", false))
        mr_config_refuse(config, "rope_interleaved", "RoPE must pair the halves of a head");
    if (json_object_size(mr_config_get(config, "per_layer_config")) > 0)
        mr_config_refuse(config, "per_layer_config", "this family's layers must be alike");
}

static mr_float_type read_declared_type(mr_config config)
{
    const char *name = mr_config_string(config, "torch_dtype", "");
    name = mr_config_string(config, "dtype", name);
    if (mr_ends_with(name, "float32")) return MR_F32;
    return mr_ends_with(name, "float16") && !mr_ends_with(name, "bfloat16") ? MR_F16 : MR_BF16;
}

static mr_gate read_gate(mr_config config)
{
    const char *name = mr_config_string(config, "hidden_act", "silu");
    if (strcmp(name, "gelu_pytorch_tanh") == 0 || strcmp(name, "gelu_new") == 0)
        return MR_GATE_GELU_TANH;
    if (strcmp(name, "silu") != 0 && strcmp(name, "swish") != 0)
        mr_config_refuse(config, "hidden_act", "it may be silu or gelu_pytorch_tanh");
    return MR_GATE_SILU;
}

static bool read_bias(mr_config config, const char *key, bias_rule rule)
{
    return rule == BIAS_ALWAYS || (rule == BIAS_IF_SET && mr_config_flag(config, key, false));
}

static void read_heads(mr_layer *layer, mr_config config, const family *rules, int32_t width)
{
    int32_t n_heads = mr_config_integer(config, "num_attention_heads", MR_REQUIRED, 1, MAX_HEADS);
    layer->n_heads = n_heads;

    /* A null asks for one KV head to each head, whatever the family's default. */
    const char *key = "num_key_value_heads";
    bool has_default = rules->n_kv_heads && !json_object_get(config.values, key);
    layer->n_kv_heads =
        mr_config_integer(config, key, has_default ? rules->n_kv_heads : n_heads, 1, MAX_HEADS);
    if (n_heads % layer->n_kv_heads != 0)
        mr_config_reject(config, key, "a divisor of num_attention_heads");

    int32_t usual_size = rules->head_size ? rules->head_size : width / n_heads;
    layer->head_size = mr_config_integer(config, "head_dim", usual_size, 2, MAX_HEAD_SIZE);
    if (layer->head_size < 2 || layer->head_size > MAX_HEAD_SIZE || layer->head_size % 2 != 0)
        mr_config_reject(config, "head_dim",
                         "an even size (without it, hidden_size / num_attention_heads)");
    layer->score_scale = (float)(1 / sqrt(layer->head_size));
}

/* What all layers have in common. */
static mr_layer read_layer(mr_config config, const family *rules, int32_t width)
{
    mr_layer layer = {
        .head_norms = rules->head_norms,
        .qkv_bias = read_bias(config, "attention_bias", rules->qkv_bias),
        .out_bias = read_bias(config, "attention_bias", rules->out_bias),
        .ffn_width = mr_config_integer(config, "intermediate_size", MR_REQUIRED, 1, MAX_WIDTH),
        .gate = read_gate(config),
        .ffn_bias = read_bias(config, "mlp_bias", rules->ffn_bias),
    };
    read_heads(&layer, config, rules, width);
    return layer;
}

/* The size of the window, or 0. A null turns it off, while an absent key does not. */
static int32_t read_window(mr_config config, window_rule rule)
{
    if (rule == WINDOW_LATE_IF_SET && !mr_config_flag(config, "use_sliding_window", false))
        return 0;
    if (json_is_null(json_object_get(config.values, "sliding_window"))) return 0;
    return mr_config_integer(config, "sliding_window", 4096, 1, INT32_MAX);
}

static bool is_windowed(mr_config config, window_rule rule, int32_t window, int32_t index)
{
    const json_t *types = mr_config_get(config, "layer_types");
    if (!types)
        return rule == WINDOW_ALL ||
               index >= mr_config_integer(config, "max_window_layers", 28, 0, INT32_MAX);

    const char *type = json_string_value(json_array_get(types, index));
    bool sliding = type && strcmp(type, "sliding_attention") == 0;
    if (!type)
        mr_config_reject(config, "layer_types", "a list with a name for each layer");
    else if (!sliding && strcmp(type, "full_attention") != 0)
        mr_config_refuse(config, "layer_types", "each may be full_attention or sliding_attention");
    else if (sliding && window == 0)
        mr_config_reject(config, "layer_types",
                         "all full_attention, as no sliding_window is in use");
    return sliding;
}

static void read_windows(mr_layer *layers, const mr_architecture *architecture, mr_config config,
                         window_rule rule)
{
    if (rule == WINDOW_NEVER) return;
    int32_t window = read_window(config, rule);
    for (int32_t i = 0; i < architecture->n_layers; i++)
        if (is_windowed(config, rule, window, i) && window < architecture->max_context)
            layers[i].window = window;
}

static void read_architecture(mr_architecture *architecture, mr_config config, const family *rules,
                              mr_arena *arena)
{
    refuse_variants(config);
    *architecture = (mr_architecture){
        .family = rules->name,
        .width = mr_config_integer(config, "hidden_size", MR_REQUIRED, 1, MAX_WIDTH),
        .vocabulary = mr_config_integer(config, "vocab_size", MR_REQUIRED, 1, MAX_WIDTH),
        .max_context =
            mr_config_integer(config, "max_position_embeddings", rules->max_context, 1, 1 << 30),
        .norm_epsilon = (float)mr_config_number(config, "rms_norm_eps", 1e-6),
        .tied_head = mr_config_flag(config, "tie_word_embeddings", false),
        .declared_type = read_declared_type(config),
        .n_layers = mr_config_integer(config, "num_hidden_layers", MR_REQUIRED, 1, MAX_LAYERS),
    };
    mr_layer common = read_layer(config, rules, architecture->width);
    if (config.fault->status != MR_OK) return;
    mr_rope_read(&common.rope, architecture, config, common.head_size, arena);

    mr_layer *layers = mr_arena_alloc(arena, architecture->n_layers, sizeof *layers);
    if (!layers) {
        (void)mr_fail_memory(config.fault);
        return;
    }
    for (int32_t i = 0; i < architecture->n_layers; i++) layers[i] = common;
    read_windows(layers, architecture, config, rules->windows);
    architecture->layers = layers;
}

mr_status mr_architecture_read(mr_architecture *architecture, const json_t *config, mr_arena *arena,
                               mr_error *err)
{
    mr_error fault = {0};
    mr_config reader = {config, &fault};
    const family *rules = find_family(reader);
    if (rules) read_architecture(architecture, reader, rules, arena);
    if (fault.status == MR_OK) return MR_OK;
    *architecture = (mr_architecture){0};
    return mr_fail(err, fault.status, "config.json: %s", fault.message);
}
