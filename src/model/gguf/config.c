/* A GGUF architecture is a row of a table. What its files do not say is as llama.cpp assumes. */
#include "model/gguf/config.h"

#include <math.h>

#include "base/error.h"
#include "base/names.h"
#include "model/families/layers.h"
#include "model/gguf/config_rope.h"

/* The groups of keys that only some architectures have. */
typedef enum trait {
    EXPERTS = 1 << 0,
    EXPERT_WIDTH = 1 << 1,
    SHARED_EXPERT = 1 << 2,
    WINDOW = 1 << 3,
    LOCAL_ROPE = 1 << 4, /* windowed layers have a base of their own */
    PARTIAL_ROPE = 1 << 5,
    SCORE_CAP = 1 << 6,
    LOGIT_CAP = 1 << 7,
    DELTA = 1 << 8,         /* gated DeltaNet layers, and MTP layers */
    UNLIKE_LAYERS = 1 << 9, /* Gemma 4's heads, shared KV and per-layer inputs */
    EXACT_YARN = 1 << 10,   /* its ramp is not truncated to whole pairs */
} trait;

typedef struct translation translation;

typedef struct gguf_architecture {
    const char *name, *model_type;
    uint32_t traits;
    int32_t period;        /* the last of so many layers has no window; 0 if none differ */
    int32_t window;        /* where the file gives none */
    int32_t layers_of_27b; /* that Gemma scales its scores by width / heads, not by a head's size */
    void (*finish)(translation *t); /* or NULL */
} gguf_architecture;

struct translation {
    mr_gguf_keys keys;
    const gguf_architecture *architecture;
    json_t *config;
    int32_t n_layers; /* without those for MTP */
    int32_t head_size;
};

/* ---- Keys that only change their names ------------------------------------------------------- */

typedef enum key_kind {
    SIZE,
    REAL,
    CAP, /* 0 means none */
} key_kind;

enum { UNSET = -2 }; /* as a fallback: the family's default holds */

static const struct plain_key {
    const char *key, *name;
    key_kind kind;
    int32_t fallback;
    uint32_t needs; /* a trait, or 0 */
} PLAIN_KEYS[] = {
    {"context_length", "max_position_embeddings", SIZE, MR_REQUIRED, 0},
    {"embedding_length", "hidden_size", SIZE, MR_REQUIRED, 0},
    {"attention.head_count", "num_attention_heads", SIZE, MR_REQUIRED, 0},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps", REAL, MR_REQUIRED, 0},
    {"rope.freq_base", "rope_theta", REAL, 10000, 0},
    {"rope.freq_base_swa", "rope_local_base_freq", REAL, 10000, LOCAL_ROPE},
    {"attn_logit_softcapping", "attn_logit_softcapping", CAP, UNSET, SCORE_CAP},
    {"final_logit_softcapping", "final_logit_softcapping", CAP, UNSET, LOGIT_CAP},
    {"expert_feed_forward_length", "moe_intermediate_size", SIZE, UNSET, EXPERT_WIDTH},
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size", SIZE, MR_REQUIRED,
     SHARED_EXPERT},
    {"ssm.conv_kernel", "linear_conv_kernel_dim", SIZE, MR_REQUIRED, DELTA},
    {"ssm.group_count", "linear_num_key_heads", SIZE, MR_REQUIRED, DELTA},
    {"ssm.time_step_rank", "linear_num_value_heads", SIZE, MR_REQUIRED, DELTA},
    {"ssm.state_size", "linear_key_head_dim", SIZE, MR_REQUIRED, DELTA},
    {"attention.shared_kv_layers", "num_kv_shared_layers", SIZE, 0, UNLIKE_LAYERS},
    {"embedding_length_per_layer_input", "hidden_size_per_layer_input", SIZE, 0, UNLIKE_LAYERS},
};

/* Keys that change nothing at these values, unless the architecture has already read them. */
static const struct {
    const char *key;
    double value;
} NEUTRAL_KEYS[] = {
    {"attention.causal", 1},
    {"attention.max_alibi_bias", 0},
    {"attention.sliding_window", 0},
    {"expert_count", 0},
    {"expert_feed_forward_length", 0},
    {"expert_gating_func", 1}, /* softmax */
    {"expert_shared_feed_forward_length", 0},
    {"expert_used_count", 0},
    {"nextn_predict_layers", 0},
    {"pooling_type", 0},
};

/* Keys that change nothing at any value. Text has the same position in all of M-RoPE's sections,
 * and the embedding's rows are the vocabulary. */
static const char *const IDLE_KEYS[] = {"attention.layer_norm_epsilon", "rope.dimension_sections",
                                        "rope.scaling.finetuned", "vocab_size"};

static bool has(const translation *t, uint32_t traits)
{
    return (t->architecture->traits & traits) == traits;
}

static void set(translation *t, const char *name, json_t *value)
{
    mr_keys_set(&t->keys, t->config, name, value);
}

static int32_t size_of(const translation *t, const char *name)
{
    return (int32_t)json_integer_value(json_object_get(t->config, name));
}

static void copy_plain_keys(translation *t)
{
    for (const struct plain_key *row = PLAIN_KEYS; row < PLAIN_KEYS + MR_COUNT(PLAIN_KEYS); row++) {
        if (!has(t, row->needs) || (row->fallback == UNSET && !mr_keys_get(&t->keys, row->key)))
            continue;
        if (row->kind == SIZE) {
            set(t, row->name, json_integer(mr_keys_size(&t->keys, row->key, row->fallback, 0)));
            continue;
        }
        double number = mr_keys_number(&t->keys, row->key, row->fallback);
        set(t, row->name, row->kind == CAP && number == 0 ? json_null() : json_real(number));
    }
}

static void refuse_other_keys(translation *t)
{
    mr_gguf_keys *keys = &t->keys;
    for (size_t i = 0; i < MR_COUNT(NEUTRAL_KEYS); i++)
        if (!json_object_get(keys->read, mr_keys_name(keys, NEUTRAL_KEYS[i].key).text))
            mr_keys_expect(keys, NEUTRAL_KEYS[i].key, NEUTRAL_KEYS[i].value);
    for (size_t i = 0; i < MR_COUNT(IDLE_KEYS); i++) mr_keys_get(keys, IDLE_KEYS[i]);
    mr_keys_refuse_unread(keys, mr_keys_name(keys, "").text);
    mr_keys_refuse_unread(keys, "prism."); /* weights that are stored after a Hadamard transform */
}

/* ---- What the tensors say -------------------------------------------------------------------- */

static const mr_tensor *find(const translation *t, const char *name)
{
    return mr_tensor_find(mr_gguf_tensors(t->keys.gguf), name);
}

static bool any_tensor_ends_with(const translation *t, const char *ending)
{
    const mr_tensor_table *table = mr_gguf_tensors(t->keys.gguf);
    for (size_t i = 0; i < table->count; i++)
        if (mr_ends_with(table->tensors[i].name, ending)) return true;
    return false;
}

static void set_vocabulary(translation *t, const char *name, const char *table)
{
    const mr_tensor *tensor = find(t, table);
    if (tensor && tensor->rank == 2)
        set(t, name, json_integer(tensor->shape[0]));
    else if (t->keys.fault.status == MR_OK)
        mr_error_set(&t->keys.fault, MR_ERR_FORMAT, "it lacks the matrix %s", table);
}

static void add_tensor_facts(translation *t)
{
    set_vocabulary(t, "vocab_size", "token_embd.weight");
    set(t, "tie_word_embeddings", json_boolean(!find(t, "output.weight")));
    set(t, "attention_bias",
        json_boolean(any_tensor_ends_with(t, ".attn_q.bias") ||
                     any_tensor_ends_with(t, ".attn_qkv.bias")));
    set(t, "mlp_bias", json_boolean(any_tensor_ends_with(t, ".ffn_up.bias")));
}

/* ---- Layers ---------------------------------------------------------------------------------- */

static void count_layers(translation *t)
{
    mr_gguf_keys *keys = &t->keys;
    mr_name name = mr_keys_name(keys, "block_count");
    keys->n_blocks =
        mr_config_integer(mr_keys_fetch(keys, name.text), name.text, MR_REQUIRED, 1, MR_MAX_LAYERS);
    int32_t n_mtp = has(t, DELTA) ? mr_keys_size(keys, "nextn_predict_layers", 0, 0) : 0;
    if (n_mtp >= keys->n_blocks) mr_keys_reject(keys, "nextn_predict_layers", "below block_count");
    t->n_layers = MR_MAX(keys->n_blocks - n_mtp, 1);
    set(t, "num_hidden_layers", json_integer(t->n_layers));
    if (n_mtp) set(t, "mtp_num_hidden_layers", json_integer(n_mtp));
}

/* Gemma 4's layers differ in both sizes; add_gemma4_layers() reads the others. */
static int32_t read_first_size(translation *t, const char *key, int32_t fallback)
{
    return has(t, UNLIKE_LAYERS) ? mr_keys_of_layer(&t->keys, key, 0, fallback)
                                 : mr_keys_size(&t->keys, key, fallback, 0);
}

static void add_heads(translation *t)
{
    int32_t n_heads = MR_MAX(size_of(t, "num_attention_heads"), 1);
    t->head_size =
        mr_keys_size(&t->keys, "attention.key_length", size_of(t, "hidden_size") / n_heads, 1);
    mr_keys_expect(&t->keys, "attention.value_length", t->head_size);
    set(t, "head_dim", json_integer(t->head_size));
    set(t, "num_key_value_heads",
        json_integer(read_first_size(t, "attention.head_count_kv", n_heads)));

    int32_t large = t->architecture->layers_of_27b;
    if (large)
        set(t, "query_pre_attn_scalar",
            json_integer(t->n_layers == large ? size_of(t, "hidden_size") / n_heads
                                              : t->head_size));
}

static void add_rope(translation *t)
{
    mr_gguf_keys *keys = &t->keys;
    int32_t width = t->head_size;
    if (has(t, PARTIAL_ROPE))
        width = mr_keys_size(keys, "rope.dimension_count", width, 2);
    else
        mr_keys_expect(keys, "rope.dimension_count", width);
    if (width != t->head_size) {
        double share = (double)width / t->head_size;
        if (share > 1 || width % 2)
            mr_keys_reject(keys, "rope.dimension_count", "even, and at most the size of a head");
        /* The reader multiplies, and rounds down. */
        if (share * t->head_size < width) share = nextafter(share, 1);
        set(t, "partial_rotary_factor", json_real(share));
    } else if (has(t, PARTIAL_ROPE)) {
        set(t, "partial_rotary_factor", json_real(1));
    }
    if (!has(t, LOCAL_ROPE))
        mr_keys_expect(keys, "rope.freq_base_swa", mr_keys_number(keys, "rope.freq_base", 10000));
    set(t, "rope_parameters", json_object()); /* in place of the family's default scaling */
    mr_gguf_rope_scaling(t->config, keys, width, !has(t, EXACT_YARN));
}

/* Whether a layer attends to all tokens. `list_key` flags the layers that do not, or else
 * `period_key` says how often one does. */
static bool is_full(translation *t, int32_t layer, const char *list_key, const char *period_key)
{
    if (json_is_array(mr_keys_get(&t->keys, list_key)))
        return !mr_keys_of_layer(&t->keys, list_key, layer, 0);
    if (strcmp(list_key, period_key) != 0 && mr_keys_get(&t->keys, list_key))
        mr_keys_reject(&t->keys, list_key, "a list with a boolean for each layer");
    int32_t period = mr_keys_of_layer(&t->keys, period_key, layer, t->architecture->period);
    return period && (layer + 1) % period == 0;
}

#define PATTERN_KEY "attention.sliding_window_pattern"

static bool has_window(translation *t, int32_t layer)
{
    return !is_full(t, layer, PATTERN_KEY, PATTERN_KEY) && size_of(t, "sliding_window");
}

static void add_window(translation *t)
{
    int32_t window = mr_keys_size(&t->keys, "attention.sliding_window", t->architecture->window, 0);
    set(t, "sliding_window", window ? json_integer(window) : json_null());
    if (!t->architecture->period) return;
    json_t *types = json_array();
    for (int32_t i = 0; i < t->n_layers; i++)
        mr_keys_append(&t->keys, types,
                       json_string(has_window(t, i) ? "sliding_attention" : "full_attention"));
    set(t, "layer_types", types);
}

static void add_delta_layers(translation *t)
{
    mr_gguf_keys *keys = &t->keys;
    int32_t n_heads = MR_MAX(size_of(t, "linear_num_value_heads"), 1);
    int32_t inner = mr_keys_size(keys, "ssm.inner_size", MR_REQUIRED, 1);
    if (inner % n_heads) mr_keys_reject(keys, "ssm.inner_size", "a multiple of ssm.time_step_rank");
    set(t, "linear_value_head_dim", json_integer(inner / n_heads));

    const char *period_key = "full_attention_interval";
    mr_keys_get(keys, period_key); /* a list of the layers outranks it */
    json_t *types = json_array();
    for (int32_t i = 0; i < t->n_layers; i++) {
        bool full = is_full(t, i, "attention.recurrent_layers", period_key);
        mr_keys_append(keys, types, json_string(full ? "full_attention" : "linear_attention"));
    }
    set(t, "layer_types", types);
}

static void add_ffn(translation *t)
{
    int32_t n_experts = has(t, EXPERTS) ? mr_keys_size(&t->keys, "expert_count", 0, 0) : 0;
    set(t, "intermediate_size",
        json_integer(read_first_size(t, "feed_forward_length", n_experts ? 0 : MR_REQUIRED)));
    if (has(t, EXPERTS)) set(t, "num_experts", json_integer(n_experts));
    if (!n_experts) return;
    set(t, has(t, UNLIKE_LAYERS) ? "top_k_experts" : "num_experts_per_tok",
        json_integer(mr_keys_size(&t->keys, "expert_used_count", MR_REQUIRED, 1)));
    set(t, "norm_topk_prob", json_true());
}

/* ---- The architectures ----------------------------------------------------------------------- */

static void choose_llama_family(translation *t)
{
    if (size_of(t, "num_experts"))
        set(t, "model_type", json_string("mixtral"));
    else if (size_of(t, "sliding_window"))
        set(t, "model_type", json_string("mistral"));
}

/* Phi-3's family reads this at the outer level, where it has a default. */
static void add_original_context(translation *t)
{
    set(t, "original_max_position_embeddings",
        json_integer(mr_keys_size(&t->keys, "rope.scaling.original_context_length",
                                  size_of(t, "max_position_embeddings"), 1)));
}

static void use_expert_width(translation *t)
{
    set(t, "intermediate_size",
        json_integer(mr_keys_size(&t->keys, "expert_feed_forward_length", MR_REQUIRED, 1)));
}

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
    if (has_window(t, t->n_layers - 1))
        mr_keys_refuse(keys, PATTERN_KEY, "the last layer must have no window");

    json_t *layers = json_object();
    int32_t first_full = 0;
    for (int32_t i = 0; i < t->n_layers; i++) {
        bool windowed = has_window(t, i);
        first_full += windowed && first_full == i;
        int32_t n_kv_heads =
            mr_keys_of_layer(keys, "attention.head_count_kv", i, size_of(t, "num_key_value_heads"));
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

#define QWEN35 (DELTA | PARTIAL_ROPE)

// clang-format off
static const gguf_architecture ARCHITECTURES[] = {
    {"llama", "llama", EXPERTS | WINDOW, .finish = choose_llama_family},
    {"phi3", "phi3", WINDOW | PARTIAL_ROPE, .finish = add_original_context},
    {"qwen2", "qwen2", .traits = 0},
    {"qwen3", "qwen3", .traits = 0},
    {"qwen3moe", "qwen3_moe", .traits = EXPERTS | EXPERT_WIDTH},
    {"qwen35", "qwen3_5_text", QWEN35, .finish = add_delta_layers, .period = 4},
    {"qwen35moe", "qwen3_5_moe_text", QWEN35 | EXPERTS | EXPERT_WIDTH | SHARED_EXPERT,
     .finish = add_delta_layers, .period = 4},
    {"gemma2", "gemma2", WINDOW | SCORE_CAP | LOGIT_CAP,
     .period = 2, .window = 4096, .layers_of_27b = 46},
    {"gemma3", "gemma3_text", WINDOW | LOCAL_ROPE | LOGIT_CAP, .period = 6, .layers_of_27b = 62},
    {"gemma4", "gemma4_text",
     WINDOW | LOCAL_ROPE | LOGIT_CAP | EXPERTS | EXPERT_WIDTH | UNLIKE_LAYERS,
     .finish = add_gemma4_layers, .period = 6, .window = MR_REQUIRED},
    {"gpt-oss", "gpt_oss", WINDOW | EXPERTS | EXACT_YARN, .finish = use_expert_width,
     .period = 2, .window = MR_REQUIRED},
};
// clang-format on

/* NULL is a fault. */
static const gguf_architecture *find_architecture(mr_gguf_keys *keys)
{
    const char *type_key = "general.type", *key = "general.architecture";
    mr_config general = mr_keys_fetch(keys, type_key);
    const char *type = mr_config_string(general, type_key, "model");
    const char *name = mr_config_string(mr_keys_fetch(keys, key), key, "");
    if (strcmp(type, "adapter") == 0)
        mr_config_refuse(general, type_key, "merge the adapter into its model first");
    else if (strcmp(type, "mmproj") == 0 || strcmp(name, "clip") == 0)
        mr_config_refuse(general, key, "this is an mmproj file, so give the language model's");
    else if (strcmp(type, "model") != 0)
        mr_config_refuse(general, type_key, "give the file of a model");

    for (size_t i = 0; i < MR_COUNT(ARCHITECTURES); i++)
        if (strcmp(name, ARCHITECTURES[i].name) == 0) return &ARCHITECTURES[i];
    mr_buffer text = {0};
    mr_buffer_printf(&text, "%sone of the architectures that Millrace runs:", *name ? "use " : "");
    for (size_t i = 0; i < MR_COUNT(ARCHITECTURES); i++)
        mr_buffer_printf(&text, "%s %s", i ? "," : "", ARCHITECTURES[i].name);
    (*name ? mr_config_refuse : mr_config_reject)(general, key, text.failed ? "" : text.data);
    mr_buffer_release(&text);
    return NULL;
}

/* ---- The whole ------------------------------------------------------------------------------- */

/* The keys behind the config's names, beside those of PLAIN_KEYS. */
static const char *const ORIGINS[][2] = {
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.key_length", "head_dim"},
    {"block_count", "num_hidden_layers"},
    {"expert_count", "num_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_used_count", "top_k_experts"},
    {"feed_forward_length", "intermediate_size"},
};

static const char *origin_of(const char *name)
{
    for (size_t i = 0; i < MR_COUNT(PLAIN_KEYS); i++)
        if (strcmp(name, PLAIN_KEYS[i].name) == 0) return PLAIN_KEYS[i].key;
    for (size_t i = 0; i < MR_COUNT(ORIGINS); i++)
        if (strcmp(name, ORIGINS[i][1]) == 0) return ORIGINS[i][0];
    return NULL;
}

/* The family's own checks are made here first, so that a message can name the file's keys. */
static void check_with_family(translation *t)
{
    mr_architecture architecture;
    mr_arena arena = {0};
    mr_error fault = {0};
    mr_status status = mr_architecture_read(&architecture, t->config, &arena, &fault);
    mr_arena_release(&arena);
    if (status == MR_OK) return;

    mr_buffer text = {0};
    char *rest;
    for (const char *word = strtok_r(fault.message, " ", &rest); word;
         word = strtok_r(NULL, " ", &rest)) {
        const char *key = origin_of(word);
        if (strcmp(word, "config.json:") != 0)
            mr_buffer_printf(&text, " %s", key ? mr_keys_name(&t->keys, key).text : word);
    }
    if (text.failed || !text.data)
        (void)mr_fail_memory(&t->keys.fault);
    else
        mr_error_set(&t->keys.fault, status, "%s", text.data + 1);
    mr_buffer_release(&text);
}

static void translate(translation *t)
{
    t->keys.architecture = t->architecture->name;
    set(t, "model_type", json_string(t->architecture->model_type));
    set(t, "dtype", json_string("bfloat16"));
    count_layers(t);
    copy_plain_keys(t);
    add_heads(t);
    add_rope(t);
    add_ffn(t);
    if (has(t, WINDOW)) add_window(t);
    if (t->architecture->finish) t->architecture->finish(t);
    refuse_other_keys(t);
    add_tensor_facts(t);
    if (t->keys.fault.status == MR_OK) check_with_family(t);
}

mr_status mr_gguf_config(json_t **out, const mr_gguf *gguf, mr_error *err)
{
    translation t = {{gguf, .read = json_object()}, .config = json_object()};
    const mr_error *fault = &t.keys.fault;
    t.architecture = find_architecture(&t.keys);
    if (t.architecture) translate(&t);
    *out = fault->status == MR_OK ? json_incref(t.config) : NULL;
    json_decref(t.keys.read);
    json_decref(t.config);
    if (fault->status == MR_OK) return MR_OK;
    return mr_fail(err, fault->status, "%s: %s", mr_gguf_path(gguf), fault->message);
}
