#include "checkpoint/dialect.h"

#include <stdio.h>

#include "base/error.h"

struct mr_dialect {
    const char *name;
};

mr_status mr_dialect_open(mr_dialect **out, const json_t *config, const char *folder, mr_error *err)
{
    (void)folder;
    *out = NULL;
    if (json_is_object(json_object_get(config, "quantization_config")))
        return mr_fail(err, MR_ERR_UNSUPPORTED, "quantised checkpoints are not supported");
    *out = mr_alloc(1, sizeof **out);
    if (!*out) return mr_fail_memory(err);
    (*out)->name = "none";
    return MR_OK;
}

void mr_dialect_free(mr_dialect *dialect)
{
    mr_free(dialect);
}

const char *mr_dialect_name(const mr_dialect *dialect)
{
    return dialect->name;
}

mr_status mr_weight_load(mr_weight *weight, const mr_weight_source *source, const char *module,
                         mr_weight_role role, int32_t rows, int32_t columns, mr_error *err)
{
    (void)role;
    *weight = (mr_weight){.rows = rows, .columns = columns};
    weight->name = mr_arena_copy(source->arena, module, strlen(module));
    if (!weight->name) return mr_fail_memory(err);

    mr_float_type type = source->plain_type;
    if (source->tensors) {
        char name[256], shape[128];
        snprintf(name, sizeof name, "%s.weight", module);
        const mr_tensor *tensor = mr_tensor_find(source->tensors, name);
        if (!tensor) return mr_fail(err, MR_ERR_FORMAT, "tensor %s is missing", name);
        if (!mr_tensor_float_type(&type, tensor) || type > MR_F16)
            return mr_fail(err, MR_ERR_UNSUPPORTED, "tensor %s is %s", name, tensor->dtype);
        mr_tensor_shape_text(shape, tensor);
        if (tensor->rank != 2 || tensor->shape[0] != rows || tensor->shape[1] != columns)
            return mr_fail(err, MR_ERR_FORMAT, "tensor %s has shape %s; expected [%d, %d]", name,
                           shape, rows, columns);
        weight->elements = tensor->bytes;
    }
    weight->code = type == MR_F32 ? MR_CODE_F32 : type == MR_BF16 ? MR_CODE_BF16 : MR_CODE_F16;
    weight->elements.size = rows * mr_weight_row_bytes(weight);
    return MR_OK;
}

mr_status mr_weight_quantize(mr_weight *weight, mr_quantize format, const mr_weight_source *source,
                             mr_error *err)
{
    (void)source;
    if (format == MR_QUANTIZE_NONE) return MR_OK;
    return mr_fail(err, MR_ERR_UNSUPPORTED, "%s: quantising on load is not supported",
                   weight->name);
}

mr_status mr_kv_scales_load(float *key_scales, float *value_scales, int32_t n_kv_heads,
                            const mr_weight_source *source, const char *module, mr_error *err)
{
    (void)source, (void)module, (void)err;
    for (int32_t head = 0; head < n_kv_heads; head++) key_scales[head] = value_scales[head] = 1;
    return MR_OK;
}
