/* quant_method "fp8", which AutoFP8, transformers, DeepSeek and GPTQModel each write in their own
 * way, and FBGEMM's "fbgemm_fp8". */
#include <math.h>

#include "checkpoint/dialects/dialects.h"
#include "checkpoint/dialects/patterns.h"
#include "checkpoint/dialects/settings.h"

mr_status mr_read_fp8_elements(mr_module *module)
{
    if (mr_tensor_is(mr_module_peek(module, ".weight"), "F8_E5M2"))
        return mr_module_elements(module, ".weight", "F8_E5M2", MR_CODE_E5M2);
    return mr_module_elements(module, ".weight", "F8_E4M3", MR_CODE_E4M3);
}

/* E5M2 has the range of F16, so a model can be cast to it as it is. E4M3 without scales, or one
 * module without them, is far more likely to have lost them. */
static bool is_plain_cast(const mr_module *module)
{
    return mr_tensor_is(mr_module_peek(module, ".weight"), "F8_E5M2") &&
           !mr_checkpoint_mentions(module, "weight_scale") &&
           !mr_checkpoint_mentions(module, ".scale");
}

mr_status mr_read_bare_fp8(mr_module *module)
{
    if (is_plain_cast(module)) return mr_read_fp8_elements(module);
    const mr_tensor *tensor;
    MR_TRY(mr_module_require(&tensor, module, ".weight"));
    return mr_fail(module->err, MR_ERR_UNSUPPORTED,
                   "tensor %s is %s, but the config names no quantisation that gives it a scale",
                   tensor->name, tensor->dtype);
}

static mr_status check(const json_t *settings, mr_error *err)
{
    MR_TRY(
        mr_check_types(settings, "modules_to_not_convert, ignored_layers", MR_SETTING_NAMES, err));
    MR_TRY(mr_check_choice(settings, "activation_scheme", "dynamic, static, none", err));
    MR_TRY(mr_check_choice(settings, "fmt", "e4m3, e5m2, float8_e4m3fn, float8_e5m2", err));
    MR_TRY(mr_check_choice(settings, "format", "float8_e4m3fn, float8_e5m2, fp8", err));
    MR_TRY(mr_check_choice(settings, "scale_fmt", "float, ue8m0", err));
    MR_TRY(mr_check_choice(settings, "weight_scale_method", "tensor, row, block, none", err));
    MR_TRY(mr_check_choice(settings, "weight_scale_semantics", "inverse", err));
    int32_t rows, columns;
    bool needs_block = mr_json_field(settings, "weight_block_size") ||
                       mr_is_one_of(mr_setting_text(settings, "weight_scale_method", ""), "block");
    if (needs_block && !mr_setting_block(&rows, &columns, settings, "weight_block_size"))
        return mr_refuse_setting(settings, "weight_block_size", "two positive integers", err);
    return MR_OK;
}

static bool has_method(const json_t *settings, const char *methods)
{
    return mr_is_one_of(mr_setting_text(settings, "weight_scale_method", ""), methods);
}

static const char *activation_scheme(const json_t *settings, bool scaled)
{
    /* GPTQModel, which alone states the semantics, quantises only weights. */
    bool weight_only = !scaled || mr_json_field(settings, "weight_scale_semantics");
    return mr_setting_text(settings, "activation_scheme", weight_only ? "none" : "dynamic");
}

static mr_input_scheme input_scheme(const json_t *settings, bool scaled)
{
    const char *scheme = activation_scheme(settings, scaled);
    int32_t rows, columns;
    if (mr_is_one_of(scheme, "none")) return MR_INPUT_16BIT;
    if (mr_is_one_of(scheme, "static")) return MR_INPUT_E4M3_STATIC;
    if (!mr_setting_block(&rows, &columns, settings, "weight_block_size"))
        return MR_INPUT_E4M3_TOKEN;
    return columns == 128 ? MR_INPUT_E4M3_GROUP : MR_INPUT_16BIT;
}

static const char *unsupported_activations(const json_t *settings)
{
    bool scaled = !has_method(settings, "none");
    bool lacking = !mr_is_one_of(activation_scheme(settings, scaled), "none") &&
                   input_scheme(settings, scaled) == MR_INPUT_16BIT;
    return lacking ? "the weight_block_size" : NULL;
}

static bool is_skipped(const mr_module *module)
{
    return module->role != MR_ROLE_LAYER ||
           mr_module_listed(module, "modules_to_not_convert", MR_PATTERN_REGEX) ||
           mr_module_listed(module, "ignored_layers", MR_PATTERN_REGEX);
}

static void imply(mr_storage *storage, const mr_module *module)
{
    const json_t *settings = module->settings;
    if (is_skipped(module)) return;
    const char *format = mr_setting_text(settings, "fmt", mr_setting_text(settings, "format", ""));
    *storage = (mr_storage){
        .code = mr_is_one_of(format, "e5m2, float8_e5m2") ? MR_CODE_E5M2 : MR_CODE_E4M3,
        .scale_type = MR_F32,
        .input = input_scheme(settings, !has_method(settings, "none")),
    };
    storage->row_factors = !mr_setting_block(&storage->group_rows, &storage->group_columns,
                                             settings, "weight_block_size");
}

static mr_status read_scales(mr_module *module)
{
    static const char *const NAMES[] = {".weight_scale", ".weight_scale_inv", ".scale", NULL};
    const json_t *settings = module->settings;
    bool inverse = mr_json_field(settings, "weight_scale_semantics");
    int32_t rows = MR_WHOLE, columns = MR_WHOLE;
    bool blocks = !has_method(settings, "tensor, row") &&
                  mr_setting_block(&rows, &columns, settings, "weight_block_size");

    /* If the scale is missing, the message gives it the name that other modules use. */
    const char *suffix = mr_module_choose(module, NAMES);
    const mr_tensor *scales = mr_module_peek(module, suffix);
    if (!scales && (blocks || inverse || mr_checkpoint_mentions(module, NAMES[1])))
        suffix = NAMES[1];

    bool several = scales && mr_tensor_count(scales) > 1;
    if (has_method(settings, "row") || (!blocks && several && !has_method(settings, "tensor")))
        rows = 1;
    /* Whatever its name, the scale multiplies, unless the config says otherwise. */
    return mr_module_scales(module, suffix, rows, columns, inverse ? MR_DIVIDE : MR_MULTIPLY);
}

static mr_status read_module(mr_module *module)
{
    static const char *const INPUT_SCALES[] = {".input_scale", ".activation_scale", NULL};
    const json_t *settings = module->settings;
    bool promised =
        has_method(settings, "tensor, row, block") || mr_json_field(settings, "weight_block_size");
    bool scaled = !has_method(settings, "none") && (promised || !is_plain_cast(module));
    MR_TRY(mr_read_fp8_elements(module));
    if (scaled) MR_TRY(read_scales(module));

    const char *input_scale = mr_module_choose(module, INPUT_SCALES);
    mr_input_scheme scheme = input_scheme(settings, scaled);
    if (scheme == MR_INPUT_E4M3_STATIC)
        return mr_module_input_scale(module, input_scale, scheme, MR_MULTIPLY);
    mr_module_take(module, input_scale); /* a calibration that the config chose not to use */
    module->weight->input = (mr_input_format){
        .scheme = scheme,
        .power_of_two = scheme != MR_INPUT_16BIT &&
                        mr_is_one_of(mr_setting_text(settings, "scale_fmt", ""), "ue8m0"),
    };
    return MR_OK;
}

const mr_dialect_reader mr_fp8_reader = {
    .name = "fp8",
    .check = check,
    .imply = imply,
    .read = read_module,
    .unsupported_activations = unsupported_activations,
};

static float fbgemm_bound(const json_t *settings)
{
    const json_t *bound = mr_json_field(settings, "activation_scale_ub");
    return bound ? json_number_value(bound) : 1200;
}

static mr_status check_fbgemm(const json_t *settings, mr_error *err)
{
    MR_TRY(
        mr_check_types(settings, "modules_to_not_convert, ignored_layers", MR_SETTING_NAMES, err));
    if (fbgemm_bound(settings) > 0 && isfinite(fbgemm_bound(settings))) return MR_OK;
    return mr_refuse_setting(settings, "activation_scale_ub", "a positive number", err);
}

static void imply_fbgemm(mr_storage *storage, const mr_module *module)
{
    if (is_skipped(module)) return;
    *storage =
        (mr_storage){.code = MR_CODE_E4M3, .row_factors = true, .input = MR_INPUT_E4M3_TOKEN};
}

static mr_status read_fbgemm(mr_module *module)
{
    mr_module_take(module, ".input_scale_ub"); /* older files repeat the config's bound */
    module->weight->input =
        (mr_input_format){.scheme = MR_INPUT_E4M3_TOKEN, .bound = fbgemm_bound(module->settings)};
    MR_TRY(mr_read_fp8_elements(module));
    return mr_module_scales(module, ".weight_scale", 1, MR_WHOLE, MR_MULTIPLY);
}

const mr_dialect_reader mr_fbgemm_reader = {
    .name = "fbgemm_fp8", .check = check_fbgemm, .imply = imply_fbgemm, .read = read_fbgemm};
