#include "model/drafters/dflash_config.h"

#include <math.h>

#include "checkpoint/dialects/settings.h"
#include "model/families/layers.h"

#define FIRST_CLASS "DFlashDraftModel"
#define SECOND_CLASS "DFlash2DraftModel"
#define SECTION "dflash_config"
#define SETTINGS                                                                                   \
    "block_size, mask_token_id, target_layer_ids, num_target_layers, input_embedding_scale, "      \
    "output_multiplier, final_logit_softcapping, conv_kernel_size, conv_group_size, "              \
    "selector_rank, selector_top_k"

/* Keys at the top of the config that make other models of the same tensors. */
#define VARIANTS "speculators_model_type, sample_from_anchor, attention_value_scale"

/* A thread of the GPU's convolution holds every tap in registers. */
enum { MAX_TAPS = 8, MAX_RANK = 4096 };

static const char *class_of(const json_t *config)
{
    const char *name = json_string_value(json_array_get(mr_json_field(config, "architectures"), 0));
    return name ? name : "";
}

bool mr_dflash_recognizes(const json_t *config)
{
    return strstr(class_of(config), "DFlash") || mr_json_field(config, SECTION);
}

/* ---- Reading --------------------------------------------------------------------------------- */

/* Other projects add to the drafter by keys of their own in its section. */
static void refuse_variants(mr_config config, bool is_section)
{
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)config.values, key, value)
    {
        if (json_is_null(value)) continue;
        if (strstr(key, "sink")) {
            if (!json_is_false(value)) mr_config_refuse(config, key, "DFlash must have no sinks");
        } else if (is_section && !mr_is_one_of(key, SETTINGS)) {
            mr_config_refuse(config, key, SECTION " may hold " SETTINGS);
        } else if (mr_is_one_of(key, VARIANTS) && !json_is_false(value)) {
            mr_config_refuse(config, key, "DFlash must be as the dflash package defines it");
        }
    }
}

/* A setting is in the drafter's section, or else at the top. */
static mr_config holder_of(mr_config config, const char *key)
{
    mr_config section = mr_config_section(config, SECTION);
    return json_object_get(section.values, key) ? section : config;
}

static int32_t read_integer(mr_config config, const char *key, int32_t fallback, int32_t least,
                            int32_t most)
{
    return mr_config_integer(holder_of(config, key), key, fallback, least, most);
}

static float read_number(mr_config config, const char *key, double fallback)
{
    return (float)mr_config_number(holder_of(config, key), key, fallback);
}

/* The default: one id for each of the drafter's layers, evenly from 1 to the third last. */
static void spread_layer_ids(mr_dflash_settings *settings, int32_t count)
{
    int32_t layers = settings->n_target_layers;
    for (int32_t i = 0; i < count; i++)
        settings->layer_ids[i] =
            count == 1 ? layers / 2 : (int32_t)lrint(1 + (double)i * (layers - 4) / (count - 1));
    settings->n_features = count;
}

static void read_layer_ids(mr_dflash_settings *settings, mr_config config, int32_t n_own_layers)
{
    const char *key = "target_layer_ids";
    mr_config holder = holder_of(config, key);
    const json_t *ids = mr_config_get(holder, key);
    settings->n_target_layers =
        read_integer(config, "num_target_layers", ids ? 0 : MR_REQUIRED, 1, MR_MAX_LAYERS);
    if (!ids && n_own_layers <= MR_MAX_FEATURES) {
        spread_layer_ids(settings, n_own_layers);
        return;
    }

    size_t count = json_array_size(ids);
    bool valid = count > 0 && count <= MR_MAX_FEATURES;
    for (size_t i = 0; valid && i < count; i++) {
        const json_t *item = json_array_get(ids, i);
        json_int_t id = json_integer_value(item);
        valid = json_is_integer(item) && id >= 0 && id < MR_MAX_LAYERS;
        settings->layer_ids[settings->n_features++] = (int32_t)id;
    }
    if (!valid)
        mr_config_reject(holder, key,
                         mr_make_name("a list of 1 to %d layers", MR_MAX_FEATURES).text);
}

static void read_second_version(mr_dflash_settings *settings, mr_config config,
                                const mr_architecture *own)
{
    const char *group = "conv_group_size";
    settings->taps = read_integer(config, "conv_kernel_size", MR_REQUIRED, 1, MAX_TAPS);
    settings->group_size = read_integer(config, group, MR_REQUIRED, 1, own->width);
    if (own->width % settings->group_size != 0)
        mr_config_reject(holder_of(config, group), group, "a divisor of hidden_size");
    settings->rank = read_integer(config, "selector_rank", MR_REQUIRED, 1, MAX_RANK);
    settings->top_k = read_integer(config, "selector_top_k", MR_REQUIRED, 1,
                                   MR_MIN(MR_MAX_CANDIDATES, own->vocabulary));
}

static void read_settings(mr_drafter *drafter, mr_dflash_settings *settings, mr_config config)
{
    const mr_architecture *own = &drafter->architecture;
    bool second = strcmp(class_of(config.values), SECOND_CLASS) == 0;
    drafter->settings = settings;
    drafter->traits = (mr_program_drafter){
        .name = second ? "DFlash 2" : "DFlash",
        .block_tokens = read_integer(config, "block_size", 16, 2, 1 + MR_MAX_DRAFTS),
        .mask_token = read_integer(config, "mask_token_id", MR_REQUIRED, 0, own->vocabulary - 1),
    };
    settings->embedding_scale = read_number(config, "input_embedding_scale", 1);
    settings->logit_multiplier = read_number(config, "output_multiplier", 1);
    settings->logit_cap = read_number(config, "final_logit_softcapping", 0);
    read_layer_ids(settings, config, own->n_layers);
    if (second) read_second_version(settings, config, own);
}

/* A window stays even if it covers the drafter's whole context, as the target's may be longer. */
static void set_masks(mr_architecture *own, mr_config config)
{
    mr_layer *layers = (mr_layer *)own->layers;
    for (int32_t i = 0; i < own->n_layers; i++) {
        mr_attention_shape *shape = &layers[i].attention;
        shape->window = shape->declared_window < MR_MAX_CONTEXT ? shape->declared_window : 0;
        shape->bidirectional = !mr_config_flag(config, "is_causal", shape->declared_window != 0);
    }
}

mr_status mr_dflash_read(mr_drafter *drafter, const json_t *config, mr_arena *arena, mr_error *err)
{
    mr_error fault = {0};
    mr_config top = {config, .fault = &fault};
    if (strcmp(class_of(config), FIRST_CLASS) != 0 && strcmp(class_of(config), SECOND_CLASS) != 0)
        mr_config_refuse(top, "architectures", "it may be " FIRST_CLASS " or " SECOND_CLASS);
    refuse_variants(top, false);
    refuse_variants(mr_config_section(top, SECTION), true);
    if (strcmp(mr_config_string(top, "model_type", ""), "qwen3") != 0)
        mr_config_refuse(top, "model_type", "the layers of DFlash must be qwen3's");
    if (fault.status == MR_OK) {
        json_t *changes = json_pack("{sn}", "is_causal"); /* a family's layers must be causal */
        MR_TRY(mr_drafter_read_layers(&drafter->architecture, config, changes, arena, err));
        mr_dflash_settings *settings = mr_arena_alloc(arena, 1, sizeof *settings);
        if (!settings) return mr_fail_memory(err);
        read_settings(drafter, settings, top);
        set_masks(&drafter->architecture, top);
    }
    if (fault.status == MR_OK) return MR_OK;
    return mr_fail(err, fault.status, "config.json: %s", fault.message);
}

/* ---- Matching -------------------------------------------------------------------------------- */

mr_status mr_dflash_match(mr_features *features, const mr_drafter *drafter,
                          const mr_architecture *target, mr_error *err)
{
    const mr_dflash_settings *settings = drafter->settings;
    const mr_architecture *own = &drafter->architecture;
    MR_TRY(mr_drafter_match_size("hidden_size", own->width, target->width, err));
    MR_TRY(mr_drafter_match_size("vocab_size", own->vocabulary, target->vocabulary, err));
    if (settings->n_target_layers)
        MR_TRY(mr_drafter_match_size("num_target_layers", settings->n_target_layers,
                                     target->n_layers, err));
    for (int32_t i = 0; i < settings->n_features; i++) {
        int32_t id = settings->layer_ids[i];
        if (id < 0 || id >= target->n_layers)
            return mr_fail(err, MR_ERR_ARGUMENT,
                           "target_layer_ids has %d, but the model has only %d layers", id,
                           target->n_layers);
        features->states[features->count++] = id + 1;
    }
    return MR_OK;
}
