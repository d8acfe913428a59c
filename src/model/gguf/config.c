/* Makes the config, and refuses whatever key has had no part in it. */
#include "model/gguf/config.h"

#include "model/families/choice.h"
#include "model/gguf/translation.h"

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
    {"expert_gating_func", MR_GGUF_SOFTMAX},
    {"expert_group_count", 1},
    {"expert_group_used_count", 1},
    {"expert_shared_feed_forward_length", 0},
    {"expert_used_count", 0},
    {"nextn_predict_layers", 0},
    {"pooling_type", 0},
};

/* Keys that change nothing at any value. Text has the same position in all of M-RoPE's sections,
 * only images have deepstack layers, and the embedding's rows are the vocabulary. */
static const char *const IDLE_KEYS[] = {"attention.layer_norm_epsilon", "n_deepstack_layers",
                                        "rope.dimension_sections", "rope.scaling.finetuned",
                                        "vocab_size"};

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

/* Nemotron's files may have only the key of a LayerNorm, although its norms are RMSNorm. */
static void add_epsilon(translation *t)
{
    const char *key = "attention.layer_norm_rms_epsilon", *other = "attention.layer_norm_epsilon";
    if (has(t, NO_ROPE) && !mr_keys_get(&t->keys, key) && mr_keys_get(&t->keys, other)) key = other;
    set(t, "rms_norm_eps", json_real(mr_keys_number(&t->keys, key, MR_REQUIRED)));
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

static void add_tensor_facts(translation *t)
{
    set_vocabulary(t, "vocab_size", "token_embd.weight");
    set(t, "tie_word_embeddings", json_boolean(!find(t, "output.weight")));
    set(t, "attention_bias",
        json_boolean(any_tensor_ends_with(t, ".attn_q.bias") ||
                     any_tensor_ends_with(t, ".attn_qkv.bias")));
    set(t, "mlp_bias", json_boolean(any_tensor_ends_with(t, ".ffn_up.bias")));
}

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

    for (const gguf_architecture *row = mr_gguf_architectures; row->name; row++)
        if (strcmp(name, row->name) == 0) return row;
    mr_buffer text = {0};
    mr_buffer_printf(&text, "%sone of the architectures that Millrace runs:", *name ? "use " : "");
    for (const gguf_architecture *row = mr_gguf_architectures; row->name; row++)
        mr_buffer_printf(&text, "%s %s", row == mr_gguf_architectures ? "" : ",", row->name);
    (*name ? mr_config_refuse : mr_config_reject)(general, key, text.failed ? "" : text.data);
    mr_buffer_release(&text);
    return NULL;
}

/* ---- The whole ------------------------------------------------------------------------------- */

/* The keys behind the config's names, beside those of PLAIN_KEYS. */
static const char *const ORIGINS[][2] = {
    {"attention.head_count", "num_attention_heads"},
    {"attention.kv_lora_rank", "kv_lora_rank"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
    {"attention.q_lora_rank", "q_lora_rank"},
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.key_length", "head_dim"},
    {"block_count", "num_hidden_layers"},
    {"expert_count", "num_experts"},
    {"expert_group_count", "n_group"},
    {"expert_group_used_count", "topk_group"},
    {"expert_shared_count", "n_shared_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_weights_norm", "norm_topk_prob"},
    {"feed_forward_length", "intermediate_size"},
    {"rope.dimension_count", "qk_rope_head_dim"},
    {"shortconv.l_cache", "conv_L_cache"},
    {"ssm.conv_kernel", "mamba_d_conv"},
    {"ssm.group_count", "mamba_n_groups"},
    {"ssm.state_size", "mamba_d_state"},
    {"ssm.time_step_rank", "mamba_n_heads"},
};

static const char *origin_of(const char *name, const mr_spelling *spellings)
{
    for (const mr_spelling *next = spellings; next && next->usual; next++) {
        if (strcmp(name, next->stored) != 0) continue;
        name = next->usual;
        break;
    }
    for (size_t i = 0; i < MR_COUNT(PLAIN_KEYS); i++)
        if (strcmp(name, PLAIN_KEYS[i].name) == 0) return PLAIN_KEYS[i].key;
    for (size_t i = 0; i < MR_COUNT(ORIGINS); i++)
        if (strcmp(name, ORIGINS[i][1]) == 0) return ORIGINS[i][0];
    return NULL;
}

/* Repeats each key under the family's own name, which its defaults would otherwise fill. */
static void respell(translation *t, const mr_spelling *spellings)
{
    json_t *respelt = json_object();
    for (const mr_spelling *next = spellings; next && next->usual; next++) {
        json_t *value = json_object_get(t->config, next->usual);
        if (value) mr_keys_set(&t->keys, respelt, next->stored, json_incref(value));
    }
    if (json_object_update_new(t->config, respelt)) (void)mr_fail_memory(&t->keys.fault);
}

/* The family's own checks are made here first, so that a message can name the file's keys. */
static void check_with_family(translation *t, const mr_spelling *spellings)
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
        const char *key = origin_of(word, spellings);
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
    mr_gguf_count_layers(t);
    copy_plain_keys(t);
    add_epsilon(t);
    mr_gguf_add_layers(t);
    if (t->architecture->finish) t->architecture->finish(t);
    refuse_other_keys(t);
    add_tensor_facts(t);
    if (t->keys.fault.status != MR_OK) return;
    const mr_family *family = mr_family_find((mr_config){t->config, .fault = &t->keys.fault});
    if (family) respell(t, family->keys);
    if (family && t->keys.fault.status == MR_OK) check_with_family(t, family->keys);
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
