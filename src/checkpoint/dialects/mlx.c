/* MLX's affine format: value = code * scale + offset. Embeddings and heads are quantised too. */
#include "checkpoint/dialects/dialects.h"
#include "checkpoint/dialects/patterns.h"
#include "checkpoint/dialects/repack.h"
#include "checkpoint/dialects/settings.h"

static mr_status check_scheme(const json_t *settings, mr_error *err)
{
    MR_TRY(mr_check_choice(settings, "mode", "affine", err));
    MR_TRY(mr_check_choice(settings, "bits", "4, 8", err));
    return mr_check_choice(settings, "group_size", "32, 64, 128", err);
}

/* Beside the defaults are modules' names, each with its own settings or a boolean. */
static mr_status check(const json_t *settings, mr_error *err)
{
    MR_TRY(check_scheme(settings, err));
    const char *name;
    json_t *own;
    json_object_foreach((json_t *)settings, name, own)
    {
        if (strchr(name, '.') && !json_is_boolean(own) && !json_is_object(own))
            return mr_refuse_setting(settings, name, "true, false, an object", err);
        mr_status status = check_scheme(own, err);
        if (status == MR_OK) continue;
        mr_error_prefix(err, "%s", name);
        return status;
    }
    return MR_OK;
}

static int32_t setting_of(const mr_module *module, const char *key, int32_t absent)
{
    const json_t *own = mr_module_entry(module, module->settings);
    return mr_setting_integer(own, key, mr_setting_integer(module->settings, key, absent));
}

static void imply(mr_storage *storage, const mr_module *module)
{
    int32_t group = setting_of(module, "group_size", 64);
    if (json_is_false(mr_module_entry(module, module->settings)) || module->weight->columns % group)
        return;
    *storage = (mr_storage){
        .code = setting_of(module, "bits", 4) == 4 ? MR_CODE_UINT4 : MR_CODE_UINT8,
        .group_rows = 1,
        .group_columns = group,
        .scale_type = module->context->plain_type,
        .offsets = true,
    };
}

static mr_status read_module(mr_module *module)
{
    mr_weight *weight = module->weight;
    const mr_tensor *words, *offsets;
    MR_TRY(mr_module_require(&words, module, ".weight"));

    /* The bit width that the tensor's shape implies overrides the config's. */
    int64_t bits = setting_of(module, "bits", 4), other = bits == 4 ? 8 : 4;
    if (words->rank == 2 && words->shape[1] * 32 == weight->columns * other) bits = other;
    weight->code = bits == 4 ? MR_CODE_UINT4 : MR_CODE_UINT8;
    MR_TRY(mr_module_matrix(&words, module, ".weight", "U32", weight->rows,
                            MR_DIVIDE_UP(weight->columns * bits, 32)));
    MR_TRY(mr_repack_rows(module, words, 0));

    const mr_tensor *scales;
    MR_TRY(mr_module_require(&scales, module, ".scales"));
    MR_TRY(mr_module_check_dtype(module, scales, NULL));
    MR_TRY(
        mr_module_scales(module, ".scales", 1, setting_of(module, "group_size", 64), MR_MULTIPLY));
    MR_TRY(mr_module_matrix(&offsets, module, ".biases", scales->dtype, weight->rows,
                            mr_weight_grid_columns(weight)));
    weight->offsets = offsets->bytes;
    return MR_OK;
}

const mr_dialect_reader mr_mlx_reader = {
    .name = "mlx", .check = check, .imply = imply, .read = read_module};
