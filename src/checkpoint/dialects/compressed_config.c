#include "checkpoint/dialects/compressed_config.h"

#include "checkpoint/dialects/patterns.h"
#include "checkpoint/dialects/settings.h"

#define FORMATS                                                                                    \
    "dense, naive-quantized, float-quantized, int-quantized, pack-quantized, "                     \
    "nvfp4-pack-quantized, mxfp4-pack-quantized, mixed-precision"

/* A group may be one of these names, with a list of targets. */
static const struct {
    const char *name;
    mr_compressed_scheme scheme;
} PRESETS[] = {
    /* bits, is_float, group_rows, group_columns, input */
    {"UNQUANTIZED", {0}},
    {"W4A16", {4, false, 1, 128, .input = MR_INPUT_16BIT}},
    {"W4A16_ASYM", {4, false, 1, 128, .input = MR_INPUT_16BIT, .asymmetric = true}},
    {"W8A16", {8, false, 1, 128, .input = MR_INPUT_16BIT}},
    {"W8A8, INT8", {8, false, 1, MR_WHOLE, .input = MR_INPUT_INT8_TOKEN}},
    {"FP8", {8, true, MR_WHOLE, MR_WHOLE, .input = MR_INPUT_E4M3_STATIC}},
    {"FP8_DYNAMIC", {8, true, 1, MR_WHOLE, .input = MR_INPUT_E4M3_TOKEN}},
    {"FP8_BLOCK", {8, true, 128, 128, .input = MR_INPUT_E4M3_GROUP}},
    {"NVFP4", {4, true, 1, 16, .input = MR_INPUT_NVFP4}},
    {"NVFP4A16", {4, true, 1, 16, .input = MR_INPUT_16BIT}},
    {"MXFP4, MXFP4A16", {4, true, 1, 32, .input = MR_INPUT_16BIT}},
};

static bool is_float(const json_t *arguments)
{
    return mr_is_one_of(mr_setting_text(arguments, "type", "int"), "float");
}

/* Older files leave the strategy to follow from the group size. */
static bool has_strategy(const json_t *arguments, const char *strategies)
{
    int32_t size = mr_setting_integer(arguments, "group_size", 0);
    const char *implied = size > 0 ? "group" : size == -1 ? "channel" : "tensor";
    return mr_is_one_of(mr_setting_text(arguments, "strategy", implied), strategies);
}

/* Of the weights or the inputs. `key` may be a flag, or one of `words`. */
static mr_status check_arguments(const json_t *arguments, const char *key, const char *words,
                                 mr_error *err)
{
    MR_TRY(mr_check_types(arguments, "symmetric", MR_SETTING_FLAG, err));
    MR_TRY(mr_check_types(arguments, "group_size", MR_SETTING_INTEGER, err));
    if (!json_is_boolean(mr_json_field(arguments, key)))
        MR_TRY(mr_check_choice(arguments, key, words, err));
    return mr_check_choice(arguments, "type", "int, float", err);
}

static mr_status read_grid(mr_compressed_scheme *scheme, const json_t *weights, mr_error *err)
{
    MR_TRY(
        mr_check_choice(weights, "strategy", "tensor, channel, group, tensor_group, block", err));
    scheme->group_rows = has_strategy(weights, "tensor") ? MR_WHOLE : 1;
    scheme->group_columns = MR_WHOLE;
    if (has_strategy(weights, "group, tensor_group")) {
        scheme->group_columns = mr_setting_integer(weights, "group_size", 0);
        if (scheme->group_columns <= 0)
            return mr_refuse_setting(weights, "group_size", "a positive integer", err);
    }
    if (has_strategy(weights, "block") &&
        !mr_setting_block(&scheme->group_rows, &scheme->group_columns, weights, "block_structure"))
        return mr_refuse_setting(weights, "block_structure", "two positive integers", err);
    return MR_OK;
}

static mr_status read_weights(mr_compressed_scheme *scheme, const json_t *weights, mr_error *err)
{
    MR_TRY(check_arguments(weights, "actorder", "group, dynamic, weight, static", err));
    MR_TRY(mr_check_choice(weights, "num_bits", "4, 8", err));
    MR_TRY(read_grid(scheme, weights, err));
    scheme->bits = mr_setting_integer(weights, "num_bits", 8);
    scheme->is_float = is_float(weights);
    scheme->asymmetric = !mr_setting_flag(weights, "symmetric", true);
    scheme->act_order = mr_setting_flag(weights, "actorder", false) ||
                        mr_is_one_of(mr_setting_text(weights, "actorder", ""), "group, dynamic");
    if (!scheme->is_float) return MR_OK;
    if (scheme->asymmetric) return mr_refuse_setting(weights, "symmetric", "true, for floats", err);
    if (scheme->bits == 4 && scheme->group_columns != 16 && scheme->group_columns != 32)
        return mr_refuse_setting(weights, "group_size", "16 (NVFP4), 32 (MXFP4)", err);
    return MR_OK;
}

/* Reads the activation scheme. The weights are correct at any activation precision, so for the few
 * common schemes that we do not implement, activations stay in 16 bits. */
static mr_status read_inputs(mr_compressed_scheme *scheme, const json_t *inputs, mr_error *err)
{
    MR_TRY(check_arguments(inputs, "dynamic", "local", err));
    MR_TRY(mr_check_choice(inputs, "num_bits", is_float(inputs) ? "4, 8" : "8", err));
    MR_TRY(mr_check_choice(inputs, "strategy", "tensor, token, group, tensor_group", err));
    bool dynamic = mr_setting_flag(inputs, "dynamic", false);
    bool grouped = has_strategy(inputs, "group, tensor_group");
    int32_t group = mr_setting_integer(inputs, "group_size", 0);
    scheme->asymmetric_input = !mr_setting_flag(inputs, "symmetric", true);

    if (mr_setting_integer(inputs, "num_bits", 8) == 4) {
        if (group == 16 && scheme->is_float && scheme->bits == 4) scheme->input = MR_INPUT_NVFP4;
    } else if (!dynamic) {
        if (!has_strategy(inputs, "tensor"))
            return mr_refuse_setting(inputs, "strategy", "tensor, for static scales", err);
        scheme->input = is_float(inputs) ? MR_INPUT_E4M3_STATIC : MR_INPUT_INT8_STATIC;
    } else if (is_float(inputs)) {
        if (!grouped || group == 128)
            scheme->input = grouped ? MR_INPUT_E4M3_GROUP : MR_INPUT_E4M3_TOKEN;
    } else if (!grouped && !scheme->asymmetric_input) {
        scheme->input = MR_INPUT_INT8_TOKEN;
    }
    return MR_OK;
}

static mr_status read_group(mr_compressed_scheme *scheme, const char *name, const json_t *group,
                            mr_error *err)
{
    *scheme = (mr_compressed_scheme){0};
    if (!json_is_object(group)) {
        for (size_t i = 0; i < MR_COUNT(PRESETS); i++) {
            *scheme = PRESETS[i].scheme;
            if (mr_is_one_of(name, PRESETS[i].name)) return MR_OK;
        }
        return mr_fail(err, MR_ERR_UNSUPPORTED, "this preset is not supported");
    }
    const json_t *weights = mr_json_field(group, "weights");
    const json_t *inputs = mr_json_field(group, "input_activations");
    MR_TRY(mr_check_types(group, "weights, input_activations", MR_SETTING_OBJECT, err));
    MR_TRY(mr_check_types(group, "targets", MR_SETTING_NAMES, err));
    MR_TRY(mr_check_choice(group, "format", FORMATS, err));
    if (weights) MR_TRY(read_weights(scheme, weights, err));
    return weights && inputs ? read_inputs(scheme, inputs, err) : MR_OK;
}

mr_status mr_compressed_check(const json_t *settings, mr_error *err)
{
    MR_TRY(mr_check_types(settings, "config_groups, sparsity_config, transform_config",
                          MR_SETTING_OBJECT, err));
    MR_TRY(mr_check_types(settings, "ignore", MR_SETTING_NAMES, err));
    MR_TRY(mr_check_choice(settings, "format", FORMATS, err));
    MR_TRY(mr_check_choice(mr_json_field(settings, "sparsity_config"), "format", "dense", err));
    if (json_object_size(mr_json_field(settings, "transform_config")))
        return mr_fail(
            err, MR_ERR_UNSUPPORTED,
            "transform_config is not supported: its rotations may be needed at run time");
    const char *name;
    json_t *group;
    json_object_foreach(json_object_get(settings, "config_groups"), name, group)
    {
        mr_compressed_scheme scheme;
        if (!json_is_object(group))
            MR_TRY(mr_check_types(json_object_get(settings, "config_groups"), name,
                                  MR_SETTING_NAMES, err));
        mr_status status = read_group(&scheme, name, group, err);
        if (status == MR_OK) continue;
        mr_error_prefix(err, "%s", name);
        return status;
    }
    return MR_OK;
}

const char *mr_compressed_unsupported_activations(const json_t *settings)
{
    const char *name;
    json_t *group;
    json_object_foreach(json_object_get(settings, "config_groups"), name, group)
    {
        mr_compressed_scheme scheme;
        bool has_inputs = json_is_object(group) ? mr_json_field(group, "input_activations") != NULL
                                                : mr_is_one_of(name, "MXFP4");
        if (has_inputs && read_group(&scheme, name, group, NULL) == MR_OK &&
            scheme.input == MR_INPUT_16BIT)
            return "the input_activations";
    }
    return NULL;
}

typedef enum closeness { UNNAMED, BY_CLASS, BY_REGEX, BY_NAME } closeness;

static closeness closeness_of(const mr_module *module, const json_t *targets)
{
    const char *class = module->role == MR_ROLE_EMBEDDING ? "Embedding" : "Linear";
    closeness best = UNNAMED;
    for (size_t i = 0; i < json_array_size(targets); i++) {
        const char *target = json_string_value(json_array_get(targets, i));
        if (!target) continue;
        if (strncmp(target, "re:", 3) == 0) {
            if (mr_module_matches(module, target + 3, MR_PATTERN_REGEX)) best = BY_REGEX;
        } else if (mr_module_matches(module, target, MR_PATTERN_EXACT)) {
            return BY_NAME;
        } else if (strcmp(target, class) == 0) {
            best = MR_MAX(best, BY_CLASS);
        }
    }
    return best;
}

mr_compressed_scheme mr_compressed_scheme_of(const mr_module *module)
{
    mr_compressed_scheme scheme = {0};
    closeness best = UNNAMED;
    const char *name;
    json_t *group;
    json_object_foreach(json_object_get(module->settings, "config_groups"), name, group)
    {
        const json_t *targets = json_is_object(group) ? mr_json_field(group, "targets") : group;
        closeness found = targets ? closeness_of(module, targets) : BY_CLASS;
        if (found <= best) continue;
        best = found;
        read_group(&scheme, name, group, NULL);
    }
    return scheme;
}

bool mr_compressed_ignores(const mr_module *module)
{
    return closeness_of(module, mr_json_field(module->settings, "ignore")) != UNNAMED;
}
