/* The keys of the layers that most architectures spell alike. */
#include <math.h>

#include "model/families/layers.h"
#include "model/gguf/config_rope.h"
#include "model/gguf/translation.h"

void mr_gguf_count_layers(translation *t)
{
    mr_gguf_keys *keys = &t->keys;
    mr_name name = mr_keys_name(keys, "block_count");
    keys->n_blocks =
        mr_config_integer(mr_keys_fetch(keys, name.text), name.text, MR_REQUIRED, 1, MR_MAX_LAYERS);
    int32_t n_mtp = has(t, MTP) ? mr_keys_size(keys, "nextn_predict_layers", 0, 0) : 0;
    if (n_mtp >= keys->n_blocks) mr_keys_reject(keys, "nextn_predict_layers", "below block_count");
    t->n_layers = MR_MAX(keys->n_blocks - n_mtp, 1);
    set(t, "num_hidden_layers", json_integer(t->n_layers));
    if (n_mtp)
        set(t, has(t, DELTA) ? "mtp_num_hidden_layers" : "num_nextn_predict_layers",
            json_integer(n_mtp));
}

/* The size that all layers have, or in a hybrid all that have the part; 0 if none does. Gemma 4's
 * layers differ, and give the first one's. */
static int32_t read_size(translation *t, const char *key, int32_t fallback)
{
    if (has(t, UNLIKE_LAYERS)) return mr_keys_of_layer(&t->keys, key, 0, fallback);
    if (!has(t, HYBRID)) return mr_keys_size(&t->keys, key, fallback, 0);
    int32_t size = 0;
    for (int32_t i = 0; i < t->n_layers; i++) {
        int32_t own = mr_keys_of_layer(&t->keys, key, i, fallback);
        if (own && size && own != size)
            mr_keys_refuse(&t->keys, key, "all layers must have the same, or 0");
        size = MR_MAX(size, own);
    }
    return size;
}

/* ---- Attention ------------------------------------------------------------------------------- */

static int32_t add_query_heads(translation *t)
{
    const char *key = "attention.head_count";
    if (!has(t, HEADS_BY_LAYER)) {
        copy_size(t, "num_attention_heads", key, MR_REQUIRED);
        return MR_MAX(size_of(t, "num_attention_heads"), 1);
    }
    json_t *counts = json_array();
    for (int32_t i = 0; i < t->n_layers; i++)
        mr_keys_append(&t->keys, counts,
                       json_integer(mr_keys_of_layer(&t->keys, key, i, MR_REQUIRED)));
    set(t, "num_attention_heads_per_layer", counts);
    int32_t first = mr_keys_of_layer(&t->keys, key, 0, MR_REQUIRED);
    set(t, "num_attention_heads", json_integer(first));
    return MR_MAX(first, 1);
}

/* Newer files describe the absorbed form, as one KV head, and have the real sizes in other keys. */
static void add_latent_heads(translation *t)
{
    mr_gguf_keys *keys = &t->keys;
    int32_t rotated = mr_keys_size(keys, "rope.dimension_count", MR_REQUIRED, 2);
    int32_t rank = mr_keys_size(keys, "attention.kv_lora_rank", MR_REQUIRED, 1);
    int32_t query_rank = mr_keys_size(keys, "attention.q_lora_rank", 0, 0);
    bool absorbed = mr_keys_get(keys, "attention.key_length_mla");
    const char *key = absorbed ? "attention.key_length_mla" : "attention.key_length";
    int32_t size = mr_keys_size(keys, key, MR_REQUIRED, rotated);
    copy_size(t, "v_head_dim", absorbed ? "attention.value_length_mla" : "attention.value_length",
              MR_REQUIRED);
    mr_keys_expect(keys, KV_HEADS_KEY, absorbed ? 1 : size_of(t, "num_attention_heads"));
    if (absorbed) {
        mr_keys_expect(keys, "attention.key_length", (double)rank + rotated);
        mr_keys_expect(keys, "attention.value_length", rank);
    }
    set(t, "q_lora_rank", query_rank ? json_integer(query_rank) : json_null());
    set(t, "kv_lora_rank", json_integer(rank));
    set(t, "qk_rope_head_dim", json_integer(rotated));
    set(t, "qk_nope_head_dim", json_integer(size - rotated));
    t->head_size = rotated;
}

static void add_heads(translation *t, int32_t n_heads)
{
    t->head_size =
        mr_keys_size(&t->keys, "attention.key_length", size_of(t, "hidden_size") / n_heads, 1);
    mr_keys_expect(&t->keys, "attention.value_length", t->head_size);
    set(t, "head_dim", json_integer(t->head_size));
    int32_t n_kv_heads = read_size(t, KV_HEADS_KEY, n_heads);
    set(t, "num_key_value_heads", json_integer(n_kv_heads));

    int32_t large = t->architecture->layers_of_27b;
    if (large)
        set(t, "query_pre_attn_scalar",
            json_integer(t->n_layers == large ? size_of(t, "hidden_size") / n_heads
                                              : t->head_size));
}

double mr_gguf_rotated_share(translation *t, const char *key)
{
    int32_t width = mr_keys_size(&t->keys, key, t->head_size, 2);
    if (width == t->head_size) return 1;
    double share = (double)width / t->head_size;
    if (share > 1 || width % 2)
        mr_keys_reject(&t->keys, key, "even, and at most the size of a head");
    /* The reader multiplies, and rounds down. */
    return share * t->head_size < width ? nextafter(share, 1) : share;
}

static void add_rope(translation *t)
{
    mr_gguf_keys *keys = &t->keys;
    const char *key = "rope.dimension_count";
    int32_t width = mr_keys_size(keys, key, t->head_size, 0);
    if (has(t, NO_ROPE)) return; /* its files have the keys all the same */
    if (has(t, PARTIAL_ROPE))
        set(t, "partial_rotary_factor", json_real(mr_gguf_rotated_share(t, key)));
    else
        mr_keys_expect(keys, key, t->head_size);
    if (!has(t, LOCAL_ROPE))
        mr_keys_expect(keys, "rope.freq_base_swa", mr_keys_number(keys, "rope.freq_base", 10000));
    set(t, "rope_parameters", json_object()); /* in place of the family's default scaling */
    mr_gguf_rope_scaling(t->config, keys, width, !has(t, EXACT_YARN));
}

/* ---- Windows --------------------------------------------------------------------------------- */

bool mr_gguf_is_full(translation *t, int32_t layer, const char *list_key, const char *period_key)
{
    if (json_is_array(mr_keys_get(&t->keys, list_key)))
        return !mr_keys_of_layer(&t->keys, list_key, layer, 0);
    if (strcmp(list_key, period_key) != 0 && mr_keys_get(&t->keys, list_key))
        mr_keys_reject(&t->keys, list_key, "a list with a boolean for each layer");
    int32_t period = mr_keys_of_layer(&t->keys, period_key, layer, t->architecture->period);
    return period && (layer + !t->architecture->full_first) % period == 0;
}

bool mr_gguf_has_window(translation *t, int32_t layer)
{
    return !mr_gguf_is_full(t, layer, PATTERN_KEY, PATTERN_KEY) && size_of(t, "sliding_window");
}

static void add_window(translation *t)
{
    int32_t window = mr_keys_size(&t->keys, "attention.sliding_window", t->architecture->window, 0);
    set(t, "sliding_window", window ? json_integer(window) : json_null());
    if (!t->architecture->period) return;
    json_t *types = json_array();
    for (int32_t i = 0; i < t->n_layers; i++)
        mr_keys_append(
            &t->keys, types,
            json_string(mr_gguf_has_window(t, i) ? "sliding_attention" : "full_attention"));
    set(t, "layer_types", types);
}

/* ---- The FFN --------------------------------------------------------------------------------- */

/* Without a key, llama.cpp neither scales nor renormalises. */
static void add_routing(translation *t)
{
    mr_gguf_keys *keys = &t->keys;
    double scale = mr_keys_number(keys, "expert_weights_scale", 0);
    bool renormalize = mr_keys_size(keys, "expert_weights_norm", 0, 0);
    set(t, "routed_scaling_factor", json_real(scale != 0 ? scale : 1));
    set(t, "norm_topk_prob", json_boolean(renormalize));
    copy_size(t, "first_k_dense_replace", "leading_dense_block_count", 0);
    if (has(t, SIGMOID)) mr_keys_expect(keys, "expert_gating_func", MR_GGUF_SIGMOID);
    if (!has(t, GROUPS)) return;
    int32_t n_groups = MR_MAX(mr_keys_size(keys, "expert_group_count", 1, 0), 1);
    int32_t n_used =
        mr_keys_size(keys, "expert_group_used_count", n_groups > 1 ? MR_REQUIRED : 1, 0);
    set(t, "n_group", json_integer(n_groups));
    set(t, "topk_group", json_integer(n_groups > 1 ? n_used : 1));
    copy_size(t, "n_shared_experts", "expert_shared_count", 1);
}

static void add_ffn(translation *t)
{
    int32_t n_experts = has(t, EXPERTS) ? mr_keys_size(&t->keys, "expert_count", 0, 0) : 0;
    set(t, "intermediate_size",
        json_integer(read_size(t, "feed_forward_length", n_experts ? 0 : MR_REQUIRED)));
    if (!has(t, EXPERTS)) return;
    set(t, "num_experts", json_integer(n_experts));
    set(t, "norm_topk_prob", json_true());
    if (has(t, ROUTING)) add_routing(t);
    if (n_experts) copy_size(t, "num_experts_per_tok", "expert_used_count", MR_REQUIRED);
}

void mr_gguf_add_layers(translation *t)
{
    int32_t n_heads = add_query_heads(t);
    if (has(t, LATENT))
        add_latent_heads(t);
    else
        add_heads(t, n_heads);
    add_rope(t);
    add_ffn(t);
    if (has(t, WINDOW)) add_window(t);
}
