/* compressed-tensors, as llm-compressor writes it: FP8, NVFP4, MXFP4 and integers. */
#include "checkpoint/dialects/compressed_config.h"
#include "checkpoint/dialects/dialects.h"
#include "checkpoint/dialects/groups.h"
#include "checkpoint/dialects/repack.h"

static void imply(mr_storage *storage, const mr_module *module)
{
    const mr_weight *weight = module->weight;
    mr_compressed_scheme scheme = mr_compressed_scheme_of(module);
    if (!scheme.bits || mr_compressed_ignores(module)) return;
    if (scheme.is_float && scheme.bits == 4) {
        *storage = scheme.group_columns == 16 ? mr_nvfp4_storage(scheme.input) : mr_mxfp4_storage();
        return;
    }
    bool is_signed = scheme.input != MR_INPUT_16BIT && !scheme.asymmetric;
    *storage = (mr_storage){
        .code = scheme.is_float    ? MR_CODE_E4M3
                : scheme.bits == 4 ? MR_CODE_UINT4
                : is_signed        ? MR_CODE_INT8
                                   : MR_CODE_UINT8,
        .group_rows = scheme.group_rows == MR_WHOLE ? weight->rows : scheme.group_rows,
        .group_columns = scheme.group_columns == MR_WHOLE ? weight->columns : scheme.group_columns,
        .scale_type = module->context->plain_type,
        .zeros = scheme.asymmetric,
        .permutation = scheme.act_order,
        .input = scheme.input,
    };
}

/* Older releases stored the zero points of symmetric schemes too. */
static mr_status take_null_zeros(mr_module *module, const char *suffix)
{
    const mr_tensor *zeros = mr_module_take(module, suffix);
    if (!zeros) return MR_OK;
    const void *stored;
    MR_TRY(mr_module_view(&stored, module, zeros->bytes));
    for (size_t i = 0; i < zeros->bytes.size; i++)
        if (((const uint8_t *)stored)[i])
            return mr_fail(module->err, MR_ERR_FORMAT,
                           "tensor %s is not zero, but the config's scheme is symmetric",
                           zeros->name);
    return MR_OK;
}

static mr_status check_recorded_shape(mr_module *module)
{
    const mr_tensor *shape = mr_module_take(module, ".weight_shape");
    if (!shape) return MR_OK;
    const void *stored;
    MR_TRY(mr_module_view(&stored, module, shape->bytes));
    const int64_t wide[] = {module->weight->rows, module->weight->columns};
    const int32_t narrow[] = {module->weight->rows, module->weight->columns};
    const void *expected = mr_tensor_is(shape, "I32") ? (const void *)narrow : wide;
    size_t size = mr_tensor_is(shape, "I32") ? sizeof narrow : sizeof wide;
    if (shape->bytes.size == size && mr_same_bytes(stored, expected, size)) return MR_OK;
    return mr_fail(module->err, MR_ERR_FORMAT, "tensor %s does not hold the expected [%d, %d]",
                   shape->name, narrow[0], narrow[1]);
}

/* Zero points are packed like the weights, but along the rows; or, in older files and beside
 * unpacked weights, they are signed bytes. `n_groups` is the width that they were stored with. */
static mr_status read_zeros(mr_module *module, size_t n_groups, const int32_t *groups)
{
    mr_weight *weight = module->weight;
    size_t bits = mr_code_bits(weight->code), rows = mr_weight_grid_rows(weight);
    const mr_tensor *stored;
    MR_TRY(mr_module_require(&stored, module, ".weight_zero_point"));
    mr_group_array array = {stored->bytes, n_groups, 1};
    if (mr_tensor_is(stored, "I32")) {
        MR_TRY(mr_module_check_shape(module, stored, MR_DIVIDE_UP(rows * bits, 32), n_groups));
        return mr_unpack_zeros(module, (mr_packed_zeros){.words = array}, groups);
    }
    MR_TRY(mr_module_matrix(&stored, module, ".weight_zero_point", "I8", rows, n_groups));
    uint8_t *raised = mr_arena_alloc(module->context->arena, stored->bytes.size, 1);
    if (!raised) return mr_fail_memory(module->err);
    MR_TRY(mr_span_read(raised, stored->bytes, module->context->pool, module->err));
    for (size_t i = 0; i < stored->bytes.size; i++) raised[i] += 1 << (bits - 1);

    mr_span grid;
    array.bytes = (mr_span){.data = raised, .size = stored->bytes.size};
    MR_TRY(mr_gather_grid(&grid, module, array, 1, groups));
    weight->zeros = grid.data;
    return MR_OK;
}

/* A g_idx that was never filled in holds -1, and is ignored. */
static mr_status read_order(const int32_t **groups, mr_module *module, bool act_order)
{
    const mr_tensor *index = mr_module_take(module, ".weight_g_idx");
    *groups = NULL;
    if (!index) return act_order ? mr_module_require(&index, module, ".weight_g_idx") : MR_OK;
    const void *stored;
    MR_TRY(mr_module_view(&stored, module, index->bytes));
    for (size_t i = 0; mr_tensor_is(index, "I32") && i < index->bytes.size / 4; i++)
        if (mr_word_at(stored, i) == UINT32_MAX) return MR_OK;
    return mr_sort_groups(groups, module, ".weight_g_idx");
}

/* Packed fields are offset by half their range. Unpacked bytes are two's complement, and become
 * offset too if there are zero points, which only unsigned codes have. */
static mr_status read_integers(mr_module *module, const mr_compressed_scheme *scheme)
{
    mr_weight *weight = module->weight;
    bool packed = !mr_module_peek(module, ".weight");
    const mr_tensor *codes;
    if (packed) {
        weight->code = scheme->bits == 4 ? MR_CODE_UINT4 : MR_CODE_UINT8;
        weight->zero = 1 << (scheme->bits - 1);
        MR_TRY(mr_module_matrix(&codes, module, ".weight_packed", "I32", weight->rows,
                                MR_DIVIDE_UP((int64_t)weight->columns * scheme->bits, 32)));
    } else {
        weight->code = MR_CODE_INT8;
        MR_TRY(mr_module_matrix(&codes, module, ".weight", "I8", weight->rows, weight->columns));
    }
    MR_TRY(mr_module_scales(module, ".weight_scale", scheme->group_rows, scheme->group_columns,
                            MR_MULTIPLY));

    size_t n_groups = mr_weight_grid_columns(weight);
    const int32_t *groups;
    MR_TRY(read_order(&groups, module, scheme->act_order && n_groups > 1));
    MR_TRY(mr_gather_grid(&weight->scales, module, (mr_group_array){weight->scales, n_groups, 1},
                          mr_float_size(weight->scale_type), groups));
    if (scheme->asymmetric || mr_tensor_is(mr_module_peek(module, ".weight_zero_point"), "I32")) {
        weight->zero = 0;
        if (weight->code == MR_CODE_INT8) weight->code = MR_CODE_UINT8;
        MR_TRY(read_zeros(module, n_groups, groups));
    } else {
        MR_TRY(take_null_zeros(module, ".weight_zero_point"));
    }
    return mr_repack_rows(module, codes, !packed && weight->code == MR_CODE_UINT8 ? 0x80 : 0);
}

static mr_status read_floats(mr_module *module, const mr_compressed_scheme *scheme)
{
    MR_TRY(take_null_zeros(module, ".weight_zero_point"));
    if (scheme->bits == 4 && scheme->group_columns == 16)
        return mr_read_nvfp4(module, ".weight_packed", ".weight_global_scale", MR_DIVIDE);
    if (scheme->bits == 4) return mr_read_mxfp4(module, ".weight_packed", ".weight_scale");
    MR_TRY(mr_read_fp8_elements(module));
    return mr_module_scales(module, ".weight_scale", scheme->group_rows, scheme->group_columns,
                            MR_MULTIPLY);
}

static mr_status read_input(mr_module *module, const mr_compressed_scheme *scheme)
{
    mr_input_format *input = &module->weight->input;
    input->scheme = scheme->input;
    if (scheme->input == MR_INPUT_NVFP4)
        MR_TRY(mr_module_input_scale(module, ".input_global_scale", scheme->input, MR_DIVIDE));
    if (scheme->input == MR_INPUT_E4M3_STATIC || scheme->input == MR_INPUT_INT8_STATIC)
        MR_TRY(mr_module_input_scale(module, ".input_scale", scheme->input, MR_MULTIPLY));
    if (scheme->input != MR_INPUT_INT8_STATIC || !scheme->asymmetric_input)
        return take_null_zeros(module, ".input_zero_point");

    const mr_tensor *zero;
    MR_TRY(mr_module_matrix(&zero, module, ".input_zero_point", "I8", 1, 1));
    uint8_t stored;
    MR_TRY(mr_span_read(&stored, zero->bytes, NULL, module->err));
    input->zero = (stored ^ 0x80) - 128;
    return MR_OK;
}

static mr_status read_module(mr_module *module)
{
    mr_compressed_scheme scheme = mr_compressed_scheme_of(module);
    if (!scheme.bits)
        return mr_fail(module->err, MR_ERR_FORMAT,
                       "tensor %s.weight is not a plain weight, and none of the config_groups "
                       "targets it",
                       module->name);
    MR_TRY(check_recorded_shape(module));
    MR_TRY(scheme.is_float ? read_floats(module, &scheme) : read_integers(module, &scheme));
    return read_input(module, &scheme);
}

/* A checkpoint that was calibrated but never compressed keeps these beside its 16-bit weights. */
static const char *const CALIBRATION[] = {
    ".weight_scale", ".weight_zero_point", ".weight_g_idx",       ".weight_global_scale",
    ".input_scale",  ".input_zero_point",  ".input_global_scale", NULL};

const mr_dialect_reader mr_compressed_tensors_reader = {.name = "compressed-tensors",
                                                        .check = mr_compressed_check,
                                                        .imply = imply,
                                                        .read = read_module,
                                                        .unsupported_activations =
                                                            mr_compressed_unsupported_activations,
                                                        .unused = CALIBRATION};
