/* GPTQ, from AutoGPTQ and GPTQModel. */
#include "checkpoint/dialects/dialects.h"
#include "checkpoint/dialects/patterns.h"
#include "checkpoint/dialects/settings.h"

/* GPTQModel's own settings for a module: the first entry of "dynamic" whose pattern matches. */
static const json_t *find_override(bool *skipped, const mr_module *module)
{
    const char *pattern;
    json_t *override;
    *skipped = false;
    json_object_foreach(json_object_get(module->settings, "dynamic"), pattern, override)
    {
        bool has_sign = (*pattern == '+' || *pattern == '-') && pattern[1] == ':';
        if (!mr_module_matches(module, pattern + 2 * has_sign, MR_PATTERN_REGEX)) continue;
        *skipped = has_sign && *pattern == '-';
        return override;
    }
    return NULL;
}

static const char *format_key(const json_t *settings)
{
    return mr_json_field(settings, "checkpoint_format") ? "checkpoint_format" : "format";
}

typedef struct gptq_scheme {
    mr_input_major layout;
    bool skipped, act_order;
} gptq_scheme;

static gptq_scheme scheme_of(const mr_module *module)
{
    gptq_scheme scheme;
    const json_t *all = module->settings, *own = find_override(&scheme.skipped, module);
    scheme.layout = (mr_input_major){
        .bits = mr_setting_integer(own, "bits", mr_setting_integer(all, "bits", 4)),
        .group = mr_setting_integer(own, "group_size", mr_setting_integer(all, "group_size", 128)),
        .zeros_less_1 = mr_is_one_of(mr_setting_text(all, format_key(all), "gptq"), "gptq"),
        .symmetric = mr_setting_flag(own, "sym", mr_setting_flag(all, "sym", true)),
    };
    scheme.act_order = mr_setting_flag(own, "desc_act", mr_setting_flag(all, "desc_act", false));
    return scheme;
}

static mr_status check_packing(const json_t *settings, mr_error *err)
{
    MR_TRY(mr_check_types(settings, "sym, desc_act", MR_SETTING_FLAG, err));
    MR_TRY(mr_check_choice(settings, "bits", "4, 8", err));
    return mr_check_group_size(settings, "group_size", err);
}

static mr_status check(const json_t *settings, mr_error *err)
{
    MR_TRY(mr_check_types(settings, "is_marlin_format, lm_head", MR_SETTING_FLAG, err));
    MR_TRY(mr_check_types(settings, "dynamic", MR_SETTING_OBJECT, err));
    MR_TRY(mr_check_types(settings, "modules_in_block_to_quantize", MR_SETTING_LISTS, err));
    if (mr_setting_flag(settings, "is_marlin_format", false))
        return mr_refuse_setting(settings, "is_marlin_format", "false", err);
    MR_TRY(mr_check_choice(settings, format_key(settings), "gptq, gptq_v2", err));
    MR_TRY(mr_check_choice(settings, "pack_dtype", "int32", err));
    const char *pattern;
    json_t *override;
    json_object_foreach(json_object_get(settings, "dynamic"), pattern, override)
    {
        if (!json_is_object(override) && *pattern != '-')
            return mr_refuse_setting(settings, "dynamic", "an object for each pattern", err);
        MR_TRY(check_packing(override, err));
    }
    return check_packing(settings, err);
}

/* transformers can list what is quantised, as lists of names within a layer. */
static bool is_chosen(const mr_module *module)
{
    const json_t *lists = mr_json_field(module->settings, "modules_in_block_to_quantize");
    for (size_t i = 0; i < json_array_size(lists); i++) {
        const json_t *list = json_array_get(lists, i);
        for (size_t j = 0; j < json_array_size(list); j++) {
            const char *name = json_string_value(json_array_get(list, j));
            if (name && mr_module_matches(module, name, MR_PATTERN_PARTS)) return true;
        }
    }
    return !lists;
}

static void imply(mr_storage *storage, const mr_module *module)
{
    gptq_scheme scheme = scheme_of(module);
    bool quantized = module->role == MR_ROLE_HEAD
                         ? mr_setting_flag(module->settings, "lm_head", false)
                         : module->role == MR_ROLE_LAYER && is_chosen(module);
    if (!quantized || scheme.skipped) return;
    *storage = mr_input_major_storage(module, &scheme.layout);
    storage->permutation = scheme.act_order;
}

static mr_status read_module(mr_module *module)
{
    const mr_weight *weight = module->weight;
    gptq_scheme scheme = scheme_of(module);
    MR_TRY(mr_read_input_major(module, &scheme.layout));
    if (mr_input_major_is_mislabelled(weight, &scheme.layout))
        return mr_fail(module->err, MR_ERR_FORMAT,
                       "tensor %s.qzeros holds the zero points of checkpoint_format \"%s\", which "
                       "is not the format that the config states",
                       module->name, scheme.layout.zeros_less_1 ? "gptq_v2" : "gptq");
    /* Without g_idx, act-order weights would be paired with the wrong scales. */
    const mr_tensor *index;
    bool needs_order = scheme.act_order && mr_weight_grid_columns(weight) > 1 &&
                       !mr_module_peek(module, ".g_idx") &&
                       mr_checkpoint_mentions(module, ".g_idx");
    return needs_order ? mr_module_require(&index, module, ".g_idx") : MR_OK;
}

const mr_dialect_reader mr_gptq_reader = {
    .name = "gptq", .check = check, .imply = imply, .read = read_module};
