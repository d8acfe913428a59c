/* NVIDIA's Model Optimizer: FP8 and NVFP4, alone or mixed in one checkpoint. */
#include "checkpoint/dialects/dialects.h"
#include "checkpoint/dialects/patterns.h"
#include "checkpoint/dialects/settings.h"

#define ALGORITHMS "FP8, FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO, NVFP4, W4A16_NVFP4"

enum { FP8_BLOCK = 128 };

mr_storage mr_nvfp4_storage(mr_input_scheme input)
{
    return (mr_storage){.code = MR_CODE_E2M1,
                        .group_rows = 1,
                        .group_columns = MR_NVFP4_BLOCK,
                        .scale_type = MR_E4M3,
                        .row_factors = true,
                        .input = input};
}

mr_status mr_read_nvfp4(mr_module *module, const char *suffix, const char *global, mr_scale_use use)
{
    mr_weight *weight = module->weight;
    /* Per-tensor scales become row factors, so they stay right in a fused GEMM whose parts
     * differ. */
    MR_TRY(mr_module_scales(module, global, MR_WHOLE, MR_WHOLE, use));
    MR_TRY(mr_module_simplify(module));
    MR_TRY(mr_module_elements(module, suffix, "U8", MR_CODE_E2M1));

    const mr_tensor *scales;
    MR_TRY(mr_module_matrix(&scales, module, ".weight_scale", "F8_E4M3", weight->rows,
                            MR_DIVIDE_UP((int64_t)weight->columns, MR_NVFP4_BLOCK)));
    weight->group_rows = 1;
    weight->group_columns = MR_NVFP4_BLOCK;
    weight->scale_type = MR_E4M3;
    weight->scales = scales->bytes;
    return MR_OK;
}

static bool is_nvfp4(const char *algorithm)
{
    return mr_is_one_of(algorithm, "NVFP4, W4A16_NVFP4");
}

static mr_status check_algorithm(const json_t *settings, const char *choices, mr_error *err)
{
    MR_TRY(mr_check_choice(settings, "quant_algo", choices, err));
    if (!is_nvfp4(mr_setting_text(settings, "quant_algo", ""))) return MR_OK;
    return mr_check_choice(settings, "group_size", "16", err);
}

static mr_status check(const json_t *settings, mr_error *err)
{
    MR_TRY(mr_check_types(settings, "exclude_modules, ignore", MR_SETTING_NAMES, err));
    MR_TRY(mr_check_types(settings, "quantized_layers", MR_SETTING_OBJECTS, err));
    const char *name;
    json_t *layer;
    json_object_foreach(json_object_get(settings, "quantized_layers"), name, layer)
    {
        mr_status status = check_algorithm(layer, ALGORITHMS, err);
        if (status == MR_OK) continue;
        mr_error_prefix(err, "%s", name);
        return status;
    }
    return check_algorithm(settings, ALGORITHMS ", MIXED_PRECISION", err);
}

/* One of ALGORITHMS, or "" if the config gives the module none. */
static const char *algorithm_of(const mr_module *module)
{
    const json_t *settings = module->settings;
    if (mr_is_one_of(mr_setting_text(settings, "quant_algo", ""), "MIXED_PRECISION"))
        settings = mr_module_entry(module, mr_json_field(settings, "quantized_layers"));
    return mr_setting_text(settings, "quant_algo", "");
}

static mr_input_scheme input_scheme(const char *algorithm)
{
    return mr_is_one_of(algorithm, "FP8")                         ? MR_INPUT_E4M3_STATIC
           : mr_is_one_of(algorithm, "FP8_PER_CHANNEL_PER_TOKEN") ? MR_INPUT_E4M3_TOKEN
           : mr_is_one_of(algorithm, "NVFP4")                     ? MR_INPUT_NVFP4
                                                                  : MR_INPUT_16BIT;
}

static void imply(mr_storage *storage, const mr_module *module)
{
    const char *algorithm = algorithm_of(module);
    if (!*algorithm || module->role == MR_ROLE_EMBEDDING ||
        mr_module_listed(module, "exclude_modules", MR_PATTERN_GLOB) ||
        mr_module_listed(module, "ignore", MR_PATTERN_GLOB))
        return;
    mr_input_scheme input = input_scheme(algorithm);
    if (is_nvfp4(algorithm))
        *storage = mr_nvfp4_storage(input);
    else if (mr_is_one_of(algorithm, "FP8_PB_WO"))
        *storage = (mr_storage){MR_CODE_E4M3, FP8_BLOCK, FP8_BLOCK, MR_F32, .input = input};
    else
        *storage = (mr_storage){.code = MR_CODE_E4M3, .row_factors = true, .input = input};
}

static mr_status read_fp8(mr_module *module, const char *algorithm)
{
    int32_t rows = MR_WHOLE, columns = MR_WHOLE;
    if (mr_is_one_of(algorithm, "FP8_PER_CHANNEL_PER_TOKEN")) rows = 1;
    if (mr_is_one_of(algorithm, "FP8_PB_WO")) rows = columns = FP8_BLOCK;
    MR_TRY(mr_read_fp8_elements(module));
    return mr_module_scales(module, ".weight_scale", rows, columns, MR_MULTIPLY);
}

/* The config's algorithm, unless it has none for the module or the elements are of another kind. */
static const char *stored_algorithm(const mr_module *module)
{
    const char *stated = algorithm_of(module);
    const mr_tensor *elements = mr_module_peek(module, ".weight");
    const mr_tensor *scales = mr_module_peek(module, ".weight_scale");
    bool nvfp4 = mr_tensor_is(elements, "U8"), calibrated = mr_module_peek(module, ".input_scale");
    if (*stated && (!elements || nvfp4 == is_nvfp4(stated))) return stated;
    if (nvfp4) return calibrated ? "NVFP4" : "W4A16_NVFP4";
    if (scales && scales->rank == 4) return "FP8_PB_WO";
    return scales && mr_tensor_count(scales) > 1 ? "FP8_PER_CHANNEL_PER_TOKEN" : "FP8";
}

static mr_status read_module(mr_module *module)
{
    const char *algorithm = stored_algorithm(module);
    MR_TRY(is_nvfp4(algorithm) ? mr_read_nvfp4(module, ".weight", ".weight_scale_2", MR_MULTIPLY)
                               : read_fp8(module, algorithm));

    /* A weight-only export can still name the algorithm that also quantises activations. */
    mr_input_scheme scheme = input_scheme(algorithm);
    bool calibrated =
        mr_module_take(module, ".input_scale") || mr_checkpoint_mentions(module, ".input_scale");
    if (scheme == MR_INPUT_E4M3_STATIC || scheme == MR_INPUT_NVFP4)
        return calibrated ? mr_module_input_scale(module, ".input_scale", scheme, MR_MULTIPLY)
                          : MR_OK;
    module->weight->input.scheme = scheme;
    return MR_OK;
}

const mr_dialect_reader mr_modelopt_reader = {
    .name = "modelopt", .check = check, .imply = imply, .read = read_module};
