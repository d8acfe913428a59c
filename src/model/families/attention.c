/* Reads an attention layer: its heads, its window, and how it scales and gates. */
#include <stdlib.h>

#include "model/families/reader.h"
#include "model/families/rope.h"

int32_t mr_read_window(const mr_layer_reader *read)
{
    const mr_layer_rules *rules = &read->family->layers;
    if (rules->window_switch && !mr_config_flag(read->config, "use_sliding_window", false))
        return 0;
    return mr_config_integer(
        read->config, rules->chunked ? "attention_chunk_size" : "sliding_window", 0, 1, INT32_MAX);
}

/* ---- Heads ----------------------------------------------------------------------------------- */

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
    mr_config all = mr_config_section(config, "per_layer_config"), own = {.fault = config.fault};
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

static void read_global_heads(mr_attention_shape *shape, mr_config config, bool local,
                              int32_t index)
{
    shape->keys_are_values = !local && mr_config_flag(config, "attention_k_eq_v", false);
    const char *count_key =
        shape->keys_are_values ? "num_global_key_value_heads" : "num_key_value_heads";
    if (json_object_get(config.values, "per_layer_config"))
        read_heads(shape, overrides_of(config, index), "num_key_value_heads", "head_dim");
    else if (!local)
        read_heads(shape, config, count_key, "global_head_dim");
}

static int32_t count_heads(const mr_layer_reader *read)
{
    const char *key = "num_attention_heads_per_layer";
    if (!read->family->attention.heads_by_layer || !mr_config_get(read->config, key))
        return mr_config_integer(read->config, "num_attention_heads", MR_REQUIRED, 1, MR_MAX_HEADS);
    double count = mr_config_number_at(read->config, key, read->index);
    if (count >= 1 && count <= MR_MAX_HEADS && count == floor(count)) return (int32_t)count;
    mr_config_reject(read->config, key, "a list with a number of heads for each layer");
    return 1;
}

/* Returns how many elements of a head RoPE rotates. */
static int32_t read_latent_heads(mr_attention_shape *shape, mr_config config)
{
    int32_t rotated =
        mr_config_integer(config, "qk_rope_head_dim", MR_REQUIRED, 2, MR_MAX_HEAD_SIZE / 2);
    if (rotated % 2 != 0) mr_config_reject(config, "qk_rope_head_dim", "an even size");
    shape->n_kv_heads = 1;
    shape->head_size = rotated + mr_config_integer(config, "qk_nope_head_dim", MR_REQUIRED, 1,
                                                   MR_MAX_HEAD_SIZE - rotated);
    shape->latent = (mr_latent_shape){
        .query_rank = mr_config_integer(config, "q_lora_rank", 0, 1, MR_MAX_WIDTH),
        .kv_rank = mr_config_integer(config, "kv_lora_rank", MR_REQUIRED, 1, MR_MAX_HEAD_SIZE),
        .value_size = mr_config_integer(config, "v_head_dim", MR_REQUIRED, 1, MR_MAX_HEAD_SIZE),
        .norm_epsilon = 1e-6f, /* whatever rms_norm_eps says */
    };
    return rotated;
}

/* ---- Positions ------------------------------------------------------------------------------- */

bool mr_has_rope(const mr_layer_reader *read)
{
    mr_config config = read->config;
    int32_t index = read->index;
    switch (read->family->rope.place) {
    case MR_ROPE_EVERYWHERE: return true;
    case MR_ROPE_IF_NAMED:
        return strcmp(mr_config_string(config, "position_embedding_type", ""), "rope") == 0;
    case MR_ROPE_BY_THETA:
        if (mr_config_get(config, "layer_rope_theta"))
            return mr_config_number_at(config, "layer_rope_theta", index) != 0;
        return (read->architecture->n_layers - 1 - index) % read->family->layers.period != 0;
    case MR_ROPE_BY_LIST: {
        const json_t *list = mr_config_get(config, "no_rope_layers");
        if (list && !(json_is_array(list) && json_array_size(list) == 0))
            return mr_config_number_at(config, "no_rope_layers", index) != 0;
        return (index + 1) % mr_config_integer(config, "no_rope_layer_interval", 4, 1, INT32_MAX) !=
               0;
    }
    default: return false;
    }
}

/* Gives the factor that RoPE's scaling asks of the scores. */
static float read_rope(mr_attention_shape *shape, const mr_layer_reader *read, bool local,
                       int32_t rotated, const mr_attention_shape *last)
{
    const mr_family *family = read->family;
    if (last && last->rope.width && last->head_size == shape->head_size) {
        shape->rope = last->rope;
        shape->long_frequencies = last->long_frequencies;
    } else {
        const mr_rope_request request = {family, local, rotated, read->context};
        mr_rope_read(shape, read->architecture, read->config, &request, read->arena);
    }
    if (family->rope.scales_queries) shape->query_scaling = mr_rope_query_scaling(read->config);
    /* A norm without a weight gives the same before the rotation, but for undoing its gain. */
    if (shape->head_norms && family->attention.norms_follow_rope) shape->rope.gain = 1;
    return family->attention.latent ? mr_rope_score_factor(read->config) : 1;
}

static void do_without_rope(mr_attention_shape *shape, const mr_layer_reader *read)
{
    mr_config config = read->config;
    if (read->family->attention.norms_follow_rope) shape->head_norms = false;
    if (read->family->rope.place != MR_ROPE_BY_LIST) return;
    /* Early configs have a number here. */
    const json_t *tuning = mr_config_get(config, "attn_temperature_tuning");
    if (json_is_integer(tuning) ? json_integer_value(tuning) != 0
                                : mr_config_flag(config, "attn_temperature_tuning", true))
        shape->query_scaling = (mr_query_scaling){
            (float)mr_config_number(config, "attn_scale", 0.1),
            mr_config_integer(config, "floor_scale", 8192, 1, INT32_MAX), .offset = 1};
}

/* ---- The whole ------------------------------------------------------------------------------- */

static double read_score_scale(mr_config config, mr_score_rule rule, int32_t head_size)
{
    switch (rule) {
    case MR_SCORES_UNSCALED: return 1;
    case MR_SCORES_BY_SCALAR:
        return 1 / sqrt(mr_config_positive(config, "query_pre_attn_scalar", MR_REQUIRED));
    case MR_SCORES_BY_MULTIPLIER: return mr_config_positive(config, "attention_multiplier", 1);
    case MR_SCORES_WITH_FACTOR:
        return mr_config_positive(config, "qk_scale_factor", MR_REQUIRED) / sqrt(head_size);
    default: return 1 / sqrt(head_size);
    }
}

static void read_gates(mr_attention_shape *shape, mr_config config, mr_gate_rule rule)
{
    shape->gates.function = rule == MR_SOFTPLUS_GATES ? MR_GATE_SOFTPLUS
                            : rule                    ? MR_GATE_SIGMOID
                                                      : MR_GATE_NONE;
    shape->gates_apart = rule == MR_SIGMOID_GATES || rule == MR_SOFTPLUS_GATES;
    const char *extent = json_string_value(mr_config_get(config, "gating"));
    shape->gates.per_head =
        rule == MR_SOFTPLUS_GATES && (!extent || strcmp(extent, "per-head") == 0);
}

static void read_indexer(mr_attention_shape *shape, mr_config config)
{
    enum { MAX_BUDGET = 1 << 20 };
    mr_indexer_op *indexer = &shape->indexer;
    indexer->n_heads = mr_config_integer(config, "indexer_n_heads", MR_REQUIRED, 1, MR_MAX_HEADS);
    indexer->head_size = mr_config_integer(config, "indexer_head_dim", MR_REQUIRED,
                                           MR_MAX(shape->rope.width, 1), MR_MAX_HEAD_SIZE);
    mr_config_integer(config, "indexer_kv_heads", MR_REQUIRED, 1, 1);
    int32_t budget = mr_config_integer(config, "indexer_budget", MR_REQUIRED, 1, MAX_BUDGET);
    int32_t ratio = mr_config_integer(config, "indexer_compress_ratio", MR_REQUIRED, 1, MAX_BUDGET);
    if (budget % ratio != 0)
        mr_config_reject(config, "indexer_budget", "a multiple of indexer_compress_ratio");
    indexer->sparsity = (mr_sparsity){ratio, .top_k = budget / ratio};
}

mr_attention_shape mr_read_attention(const mr_layer_reader *read, bool local,
                                     const mr_attention_shape *last)
{
    const mr_attention_rules *rules = &read->family->attention;
    mr_config config = read->config;
    int32_t n_heads = count_heads(read), rotated;
    mr_attention_shape shape = {
        .n_heads = n_heads,
        .n_kv_heads = n_heads,
        .head_size = read->architecture->width / n_heads,
        .window = local ? mr_read_window(read) : 0,
        .chunked = local && read->family->layers.chunked,
        .kv_layer = read->index,
        .head_norms = mr_is_present(rules->head_norms, config, "use_qk_norm"),
        .weightless_norms = rules->weightless_norms,
        .value_norm = rules->value_norm,
        .sinks = rules->sinks,
        .qkv_bias = mr_is_present(rules->qkv_bias, config, "attention_bias"),
        .out_bias = mr_is_present(rules->out_bias, config, "attention_bias"),
    };
    shape.declared_window = shape.window;
    read_gates(&shape, config, rules->gates);
    if (rules->latent) {
        rotated = read_latent_heads(&shape, config);
    } else {
        read_heads(&shape, config, "num_key_value_heads", "head_dim");
        if (rules->global_heads) read_global_heads(&shape, config, local, read->index);
        rotated = shape.head_size;
    }
    if (rules->score_cap)
        shape.score_cap = (float)mr_config_positive(config, "attn_logit_softcapping", 0);
    if (config.fault->status != MR_OK) return shape;

    double scale = read_score_scale(config, rules->scores, shape.head_size);
    if (mr_has_rope(read))
        scale *= read_rope(&shape, read, local, rotated, last);
    else
        do_without_rope(&shape, read);
    shape.score_scale = (float)scale;
    if (rules->indexer) read_indexer(&shape, config);
    return shape;
}
