/* Reads what a config says of the whole model, as its family's row directs. */
#include "base/error.h"
#include "base/json.h"
#include "base/names.h"
#include "model/families/choice.h"
#include "model/families/layers.h"

/* For these a null means "none". For other keys it asks for the default. */
static bool is_nullable(const char *key)
{
    return strcmp(key, "sliding_window") == 0 || strcmp(key, "num_key_value_heads") == 0 ||
           strcmp(key, "q_lora_rank") == 0 || strcmp(key, "attention_chunk_size") == 0 ||
           mr_ends_with(key, "_softcapping");
}

/* The text model's settings over the family's defaults; NULL if memory runs out. */
static json_t *with_defaults(const json_t *own, const mr_family *family)
{
    json_t *merged, *value;
    if (mr_json_argument(&merged, family->defaults, "", NULL) != MR_OK) return NULL;
    const char *key;
    json_object_foreach((json_t *)own, key, value)
    {
        if (json_is_null(value) && json_object_get(merged, key) && !is_nullable(key)) continue;
        if (json_object_set_new(merged, key, json_deep_copy(value)) == 0) continue;
        json_decref(merged);
        return NULL;
    }
    return merged;
}

static void refuse_other_classes(mr_config outer, bool wrapped)
{
    const json_t *classes = mr_config_get(outer, "architectures"),
                 *first = json_array_get(classes, 0);
    const char *class = json_string_value(first);
    if (classes && (!json_is_array(classes) || (first && !class)))
        mr_config_reject(outer, "architectures", "a list of names");
    if (!class || !strstr(class, "For") || strstr(class, "ForCausalLM")) return;
    if (!wrapped || !strstr(class, "ForConditionalGeneration"))
        mr_config_refuse(outer, "architectures", "Millrace runs causal language models");
}

/* Switches that turn a family's decoder into something else. */
static void refuse_variants(mr_config config, const mr_family *family)
{
    if (!mr_config_flag(config, "is_causal", true))
        mr_config_refuse(config, "is_causal", "attention must be causal");
    const char *key = "use_bidirectional_attention";
    const char *scope = json_string_value(mr_config_get(config, key));
    if (scope ? strcmp(scope, "vision") != 0 : mr_config_flag(config, key, false))
        mr_config_refuse(config, key, "attention must be causal");
    if (mr_config_flag(config, "rope_interleaved", false))
        mr_config_refuse(config, "rope_interleaved", "RoPE must pair the halves of a head");
    if (!family->attention.global_heads &&
        json_object_size(mr_config_section(config, "per_layer_config").values) > 0)
        mr_config_refuse(config, "per_layer_config", "this family's layers must be alike");
}

static bool is_among(const json_t *value, const json_t *choices)
{
    for (size_t i = 0; i < json_array_size(choices); i++) {
        const json_t *choice = json_array_get(choices, i);
        if (json_is_number(value) && json_is_number(choice)
                ? json_number_value(value) == json_number_value(choice)
                : json_equal(value, choice))
            return true;
    }
    return false;
}

/* Checks the keys of which only some values are implemented. */
static void refuse_other_values(mr_config config, const char *only)
{
    json_t *all, *choices;
    if (!only || config.fault->status != MR_OK) return;
    if (mr_json_argument(&all, only, "", config.fault) != MR_OK) return;
    const char *key;
    json_object_foreach(all, key, choices)
    {
        const json_t *value = mr_config_get(config, key);
        if (!value || is_among(value, choices)) continue;
        char *text = mr_json_quote(choices);
        mr_name remedy = mr_make_name("it may be one of %s", text ? text : "");
        mr_config_refuse(config, key, json_array_size(choices) ? remedy.text : "it must be null");
        mr_free(text);
    }
    json_decref(all);
}

static const char *read_type_name(mr_config config, const char *fallback)
{
    return mr_config_string(config, "dtype", mr_config_string(config, "torch_dtype", fallback));
}

static mr_float_type read_declared_type(mr_config outer, mr_config config)
{
    const char *name = read_type_name(outer, read_type_name(config, ""));
    if (mr_ends_with(name, "float32")) return MR_F32;
    return mr_ends_with(name, "float16") && !mr_ends_with(name, "bfloat16") ? MR_F16 : MR_BF16;
}

static void read_layer_inputs(mr_architecture *architecture, mr_config config)
{
    const char *key = "hidden_size_per_layer_input";
    architecture->layer_input_width = mr_config_integer(config, key, 0, 0, MR_MAX_HEAD_SIZE);
    if (architecture->layer_input_width == 0) return;
    if (architecture->layer_input_width % 4 != 0)
        mr_config_refuse(config, key, "it must be a multiple of 4");
    architecture->layer_input_vocabulary = mr_config_integer(
        config, "vocab_size_per_layer_input", MR_REQUIRED, architecture->vocabulary, MR_MAX_WIDTH);
}

static void read_streams(mr_architecture *architecture, mr_config config)
{
    enum { MAX_STREAMS = 32 };
    architecture->n_streams = mr_config_integer(config, "hc_count", 4, 2, MAX_STREAMS);
    architecture->stream_rank = mr_config_integer(config, "hc_lowrank", 320, 1, MR_MAX_WIDTH);
    if (architecture->n_streams * architecture->width > MR_MAX_WIDTH)
        mr_config_refuse(config, "hidden_size", "all streams together may be 16777216 wide");
}

static void read_multipliers(mr_architecture *architecture, mr_config config,
                             const mr_family *family)
{
    architecture->embedding_multiplier = architecture->residual_multiplier = 1;
    architecture->logit_multiplier = 1;
    if (family->logit_multiplier)
        architecture->logit_multiplier = (float)mr_config_positive(config, "output_multiplier", 1);
    if (!family->multipliers) return;
    architecture->embedding_multiplier =
        (float)mr_config_positive(config, "embedding_multiplier", 1);
    architecture->residual_multiplier = (float)mr_config_positive(config, "residual_multiplier", 1);
    architecture->logit_multiplier = (float)(1 / mr_config_positive(config, "logits_scaling", 1));
}

/* `outer` is the whole file, and `config` the text model's part of it. */
static void read_architecture(mr_architecture *architecture, mr_config outer, mr_config config,
                              const mr_family *family, bool wrapped, mr_arena *arena)
{
    refuse_other_classes(outer, wrapped);
    refuse_variants(config, family);
    refuse_other_values(config, family->only);
    const char *tied = "tie_word_embeddings";
    *architecture = (mr_architecture){
        .family = wrapped ? family->wrapper : family->name,
        .spellings = family->tensors,
        .width = mr_config_integer(config, "hidden_size", MR_REQUIRED, 1, MR_MAX_WIDTH),
        .vocabulary = mr_config_integer(config, "vocab_size", MR_REQUIRED, 1, MR_MAX_WIDTH),
        .max_context =
            mr_config_integer(config, "max_position_embeddings", MR_REQUIRED, 1, MR_MAX_CONTEXT),
        .short_context = INT32_MAX,
        .norm_epsilon = (float)mr_config_number(config, "rms_norm_eps", 1e-6),
        .offset_norms = family->offset_norms,
        .output_norms = family->output_norms,
        .scaled_embedding = family->scaled_embedding,
        .layer_scalars = family->layer_scalars,
        .fused_projections = family->fused_projections,
        .plain_final_norm = family->plain_final_norm,
        .normed_embedding = family->normed_embedding,
        .mtp = family->mtp,
        .tied_head =
            mr_config_flag(wrapped ? outer : config, tied, mr_config_flag(config, tied, false)),
        .ties_absent_head =
            wrapped && family->wrapping == MR_NESTED_BY_TYPE && !mr_config_get(outer, tied),
        .declared_type = read_declared_type(outer, config),
    };
    architecture->post_norm_epsilon =
        family->post_norm_epsilon ? (float)mr_config_number(config, "post_norm_eps", MR_REQUIRED)
                                  : architecture->norm_epsilon;
    read_multipliers(architecture, config, family);
    if (family->logit_cap || (family->logit_cap_if_bare && !wrapped))
        architecture->logit_cap = (float)mr_config_positive(config, "final_logit_softcapping", 0);
    if (family->layer_inputs) read_layer_inputs(architecture, config);
    if (family->hyper_connections) read_streams(architecture, config);
    mr_layers_read(architecture, config, family, arena);
    architecture->short_context = MR_MIN(architecture->short_context, architecture->max_context);
}

mr_status mr_architecture_read(mr_architecture *architecture, const json_t *config, mr_arena *arena,
                               mr_error *err)
{
    mr_error fault = {0};
    mr_config outer = {config, .fault = &fault};
    const mr_family *family = mr_family_find(outer);
    if (family) {
        bool wrapped = strcmp(mr_config_string(outer, "model_type", ""), family->name) != 0;
        mr_config own = wrapped ? mr_config_section(outer, "text_config") : outer;
        if (!own.values && family->wrapping == MR_NESTED_OR_FLAT) own = outer;
        if (!own.values) mr_config_reject(outer, "text_config", "an object");
        json_t *text = with_defaults(own.values, family);
        if (!text) return mr_fail_memory(err);
        read_architecture(architecture, outer, (mr_config){text, &fault, family->keys}, family,
                          wrapped, arena);
        json_decref(text);
    }
    if (fault.status == MR_OK) return MR_OK;
    *architecture = (mr_architecture){0};
    return mr_fail(err, fault.status, "config.json: %s", fault.message);
}

int32_t mr_top_k_experts(const mr_architecture *architecture)
{
    for (int32_t i = 0; i < architecture->n_layers; i++)
        if (architecture->layers[i].experts.n_routed) return architecture->layers[i].experts.top_k;
    return 0;
}
