/* EAGLE-3's config, in both layouts: a Llama config with a few more keys, and the speculators
 * library's, which nests that of the layer. */
#include "model/drafters/eagle.h"
#include "model/families/layers.h"

#define NESTED_KEY "transformer_layer_config"
#define STATES_KEY "eagle_aux_hidden_state_layer_ids"

static bool is_text(const json_t *value, const char *text)
{
    return json_is_string(value) && strcmp(json_string_value(value), text) == 0;
}

/* The EAGLE authors' own checkpoints claim to be plain Llamas, but have a draft vocabulary. */
bool mr_eagle_recognizes(const json_t *config)
{
    const json_t *type = mr_json_field(config, "speculators_model_type");
    if (type) return is_text(type, "eagle3");
    const json_t *class = json_array_get(json_object_get(config, "architectures"), 0);
    return is_text(class, "LlamaForCausalLMEagle3") || is_text(class, "Eagle3LlamaForCausalLM") ||
           (is_text(class, "LlamaForCausalLM") && mr_json_field(config, "draft_vocab_size"));
}

/* ---- The switches ---------------------------------------------------------------------------- */

/* EAGLE's own keys stand in eagle_config or at the top. This gives the place that counts. */
static mr_config place_of(mr_config config, const char *key)
{
    mr_config section = mr_config_section(config, "eagle_config");
    return mr_config_get(section, key) ? section : config;
}

static bool read_switch(mr_config config, const char *key, bool fallback)
{
    return mr_config_flag(place_of(config, key), key, fallback);
}

/* Keys that other engines obey, for drafters that differ from EAGLE-3. */
static void refuse_variants(mr_config config)
{
    static const struct {
        const char *key;
        bool usual;
        const char *remedy;
    } SWITCHES[] = {
        {"use_aux_hidden_state", true, "the drafter must read the model's inner layers"},
        {"use_input_layernorm_in_first_layer", true, "the embedding must be normed"},
        {"use_last_layernorm", true, "a norm must precede the LM head"},
        {"use_mtp_layernorm", false, "the norms must be EAGLE-3's"},
        {"eh_proj_before_attn", false, "attention must take the embedding and the state"},
        {"parallel_drafting", false, "a pass must make one draft"},
        {"bias", false, "only attention_bias and mlp_bias may add biases"},
        {"qkv_bias", false, "only attention_bias and mlp_bias may add biases"},
    };
    for (size_t i = 0; i < MR_COUNT(SWITCHES); i++) {
        const char *key = SWITCHES[i].key;
        if (read_switch(config, key, SWITCHES[i].usual) != SWITCHES[i].usual)
            mr_config_refuse(place_of(config, key), key, SWITCHES[i].remedy);
    }
    static const char *const ONES[] = {"logit_scale", "parallel_draft_step"};
    for (size_t i = 0; i < MR_COUNT(ONES); i++)
        if (mr_config_number(place_of(config, ONES[i]), ONES[i], 1) != 1)
            mr_config_refuse(place_of(config, ONES[i]), ONES[i], "it must be 1");
}

static void read_norms(mr_eagle *self, mr_config config)
{
    self->norm_before_fc = read_switch(config, "norm_before_fc", false);
    self->fc_norm = read_switch(config, "fc_norm", false);
    if (self->norm_before_fc && self->fc_norm)
        mr_config_reject(place_of(config, "fc_norm"), "fc_norm", "false with norm_before_fc");
    self->norm_before_residual = read_switch(config, "norm_before_residual", false);
    self->norm_output = read_switch(config, "norm_output", false) ||
                        read_switch(config, "return_hidden_post_norm", false);
}

/* Engines join the states in the order of the layers, so a list in any other is ambiguous. */
static void read_states(mr_eagle *self, mr_config place)
{
    const json_t *list = mr_config_get(place, STATES_KEY);
    bool valid = !list || (json_is_array(list) && json_array_size(list) <= MR_MAX_FEATURES);
    json_int_t least = 0;
    for (size_t i = 0; valid && i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        json_int_t id = json_integer_value(item);
        valid = json_is_integer(item) && id >= least && id <= MR_MAX_LAYERS;
        if (valid) self->states[self->n_states++] = (int32_t)id, least = id + 1;
    }
    if (!valid) mr_config_reject(place, STATES_KEY, "a list of up to 16 increasing layer numbers");
}

/* ---- The layer ------------------------------------------------------------------------------- */

/* The flat layout's layer is a Llama's, whatever model_type it has copied from the target. */
static const char *read_family(mr_config layer, bool nested)
{
    const char *family = nested ? mr_config_string(layer, "model_type", "qwen3") : "llama";
    if (strcmp(family, "llama") != 0 && strcmp(family, "qwen3") != 0)
        mr_config_refuse(layer, "model_type", "an EAGLE-3 layer may be llama or qwen3");
    if (mr_config_integer(layer, "num_hidden_layers", MR_REQUIRED, 1, INT32_MAX) > 1)
        mr_config_refuse(layer, "num_hidden_layers", "an EAGLE-3 drafter must have one layer");
    return family;
}

/* Unlike a Llama model, a drafter with Llama's layer obeys layer_types. */
static int32_t read_window(mr_config layer, const mr_attention_shape *shape)
{
    const json_t *types = mr_config_get(layer, "layer_types"), *type = json_array_get(types, 0);
    if (is_text(type, "sliding_attention"))
        return mr_config_integer(layer, "sliding_window", MR_REQUIRED, 1, MR_MAX_CONTEXT);
    if (types && !is_text(type, "full_attention"))
        mr_config_refuse(layer, "layer_types", "each may be full_attention or sliding_attention");
    if (!types && !shape->declared_window && mr_config_flag(layer, "use_sliding_window", false))
        mr_config_refuse(layer, "use_sliding_window", "layer_types must say if the layer slides");
    return shape->declared_window;
}

mr_status mr_eagle_read(mr_drafter *drafter, const json_t *json, mr_arena *arena, mr_error *err)
{
    mr_eagle *self = mr_arena_alloc(arena, 1, sizeof *self);
    mr_layer *layer = mr_arena_alloc(arena, 1, sizeof *layer);
    if (!self || !layer) return mr_fail_memory(err);
    drafter->settings = self;
    drafter->traits.name = "EAGLE-3";

    mr_error fault = {0};
    mr_config config = {json, .fault = &fault};
    bool nested = mr_config_get(config, "speculators_model_type");
    mr_config inner = nested ? mr_config_section(config, NESTED_KEY) : config;
    if (!inner.values) mr_config_reject(config, NESTED_KEY, "an object");
    const char *family = read_family(inner, nested);
    refuse_variants(config);
    if (nested) refuse_variants(inner);
    read_norms(self, config);
    read_states(self, place_of(config, STATES_KEY));

    mr_architecture *own = &drafter->architecture;
    if (fault.status == MR_OK) {
        json_t *changes = json_pack("{ss}", "model_type", family);
        MR_TRY(mr_drafter_read_layers(own, inner.values, changes, arena, err));
        *layer = own->layers[0];
        layer->attention.window = read_window(inner, &layer->attention);
        layer->attention.skips_first = true;
        own->layers = layer;
    }
    self->target_width =
        mr_config_integer(config, "target_hidden_size", own->width, 1, MR_MAX_WIDTH);
    self->draft_vocabulary = mr_config_integer(
        config, "draft_vocab_size", nested ? MR_REQUIRED : own->vocabulary, 1, own->vocabulary);
    if (fault.status == MR_OK) return MR_OK;
    return mr_fail(err, fault.status, "config.json: %s", fault.message);
}

/* ---- The target ------------------------------------------------------------------------------ */

mr_status mr_eagle_match(mr_features *features, const mr_drafter *drafter,
                         const mr_architecture *target, mr_error *err)
{
    const mr_eagle *self = drafter->settings;
    int32_t vocabulary = drafter->architecture.vocabulary, n_layers = target->n_layers;
    MR_TRY(mr_drafter_match_size("hidden_size", self->target_width, target->width, err));
    MR_TRY(mr_drafter_match_size("vocab_size", vocabulary, target->vocabulary, err));
    if (!self->n_states) {
        *features = (mr_features){3, .states = {2, n_layers / 2, n_layers - 3}};
        if (features->states[1] < features->states[2]) return MR_OK;
        return mr_fail(err, MR_ERR_ARGUMENT,
                       "config.json lacks " STATES_KEY
                       ", and the model's %d layers are too few for "
                       "the default, which needs 7",
                       n_layers);
    }
    features->count = self->n_states;
    memcpy(features->states, self->states, sizeof self->states);
    int32_t last = self->states[self->n_states - 1];
    if (last <= n_layers) return MR_OK;
    return mr_fail(err, MR_ERR_ARGUMENT, STATES_KEY " has %d, but the model has only %d layers",
                   last, n_layers);
}
