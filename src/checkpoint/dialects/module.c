#include "checkpoint/dialects/module.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

const mr_tensor *mr_module_peek(const mr_module *module, const char *suffix)
{
    char name[MR_MAX_TENSOR_NAME];
    if (snprintf(name, sizeof name, "%s%s", module->name, suffix) >= (int)sizeof name) return NULL;
    return mr_tensor_find(module->context->tensors, name);
}

static bool is_taken(const mr_module *module, const mr_tensor *tensor)
{
    for (int i = 0; i < module->n_taken; i++)
        if (module->taken[i] == tensor) return true;
    return false;
}

const mr_tensor *mr_module_take(mr_module *module, const char *suffix)
{
    const mr_tensor *tensor = mr_module_peek(module, suffix);
    if (tensor && !is_taken(module, tensor)) {
        assert(module->n_taken < MR_MAX_MODULE_TENSORS);
        module->taken[module->n_taken++] = tensor;
    }
    return tensor;
}

const char *mr_module_choose(const mr_module *module, const char *const *suffixes)
{
    for (const char *const *suffix = suffixes; *suffix; suffix++)
        if (mr_module_peek(module, *suffix)) return *suffix;
    return suffixes[0];
}

bool mr_checkpoint_mentions(const mr_module *module, const char *part)
{
    const mr_tensor_table *table = module->context->tensors;
    for (size_t i = 0; i < table->count; i++)
        if (strstr(table->tensors[i].name, part)) return true;
    return false;
}

mr_status mr_module_require(const mr_tensor **out, mr_module *module, const char *suffix)
{
    *out = mr_module_take(module, suffix);
    if (*out) return MR_OK;
    return mr_fail(module->err, MR_ERR_FORMAT, "tensor %s%s is missing", module->name, suffix);
}

mr_status mr_module_check_dtype(const mr_module *module, const mr_tensor *tensor, const char *dtype)
{
    if (dtype ? mr_tensor_is(tensor, dtype) : mr_tensor_is_plain(tensor)) return MR_OK;
    return mr_fail(module->err, MR_ERR_FORMAT, "tensor %s is %s; expected %s", tensor->name,
                   tensor->dtype, dtype ? dtype : "F32, BF16 or F16");
}

/* Copies the dimensions other than 1, and returns their number. */
static int squeeze(int64_t *to, const int64_t *from, int rank)
{
    int kept = 0;
    for (int i = 0; i < rank; i++)
        if (from[i] != 1) to[kept++] = from[i];
    return kept;
}

mr_status mr_module_check_shape(const mr_module *module, const mr_tensor *tensor, int64_t rows,
                                int64_t columns)
{
    int64_t found[MR_MAX_RANK], expected[] = {rows, columns};
    int rank = squeeze(expected, expected, 2);
    if (squeeze(found, tensor->shape, tensor->rank) == rank &&
        memcmp(found, expected, rank * sizeof *found) == 0)
        return MR_OK;

    char shape[128];
    mr_tensor_shape_text(shape, tensor);
    return mr_fail(module->err, MR_ERR_FORMAT,
                   "tensor %s has shape %s; expected [%" PRId64 ", %" PRId64 "]", tensor->name,
                   shape, rows, columns);
}

mr_status mr_module_matrix(const mr_tensor **out, mr_module *module, const char *suffix,
                           const char *dtype, int64_t rows, int64_t columns)
{
    MR_TRY(mr_module_require(out, module, suffix));
    MR_TRY(mr_module_check_dtype(module, *out, dtype));
    return mr_module_check_shape(module, *out, rows, columns);
}

mr_status mr_module_elements(mr_module *module, const char *suffix, const char *dtype, mr_code code)
{
    mr_weight *weight = module->weight;
    const mr_tensor *tensor;
    weight->code = code;
    int64_t width = mr_code_bits(code) == 4 ? mr_weight_row_bytes(weight) : (size_t)weight->columns;
    MR_TRY(mr_module_matrix(&tensor, module, suffix, dtype, weight->rows, width));
    weight->elements = tensor->bytes;
    return MR_OK;
}

/* The biases are the model's to read, and the others are the KV cache's. */
static bool is_read_elsewhere(const char *suffix)
{
    static const char *const SUFFIXES[] = {
        ".bias",         ".e_score_correction_bias", ".q_scale", ".k_scale", ".v_scale",
        ".output_scale", ".output_zero_point"};
    for (size_t i = 0; i < MR_COUNT(SUFFIXES); i++)
        if (strcmp(suffix, SUFFIXES[i]) == 0) return true;
    return false;
}

static const mr_tensor *first_leftover(const mr_module *module)
{
    mr_tensor_table own = mr_tensors_under(module->context->tensors, module->name);
    for (size_t i = 0; i < own.count; i++) {
        const mr_tensor *tensor = &own.tensors[i];
        const char *suffix = tensor->name + strlen(module->name);
        if (*suffix == '.' && !is_taken(module, tensor) && !is_read_elsewhere(suffix))
            return tensor;
    }
    return NULL;
}

bool mr_module_is_empty(const mr_module *module)
{
    return !module->n_taken && !first_leftover(module);
}

mr_status mr_module_check_leftovers(const mr_module *module)
{
    const mr_tensor *tensor = first_leftover(module);
    if (!tensor) return MR_OK;
    return mr_fail(module->err, MR_ERR_UNSUPPORTED,
                   "tensor %s has no meaning here (quantisation: %s), and to ignore it could give "
                   "wrong results",
                   tensor->name, module->dialect);
}

/* Reads a scale as a multiplier. */
static mr_status read_factor(float *factor, const mr_module *module, const mr_tensor *tensor,
                             const void *stored, size_t index, mr_scale_use use)
{
    float scale = mr_float_at(stored, mr_tensor_type(tensor), index);
    *factor = use == MR_DIVIDE ? 1 / scale : scale;
    if (isfinite(scale) && isfinite(*factor)) return MR_OK;
    return mr_fail(module->err, MR_ERR_FORMAT, "tensor %s holds %g, which cannot be a scale",
                   tensor->name, scale);
}

mr_status mr_module_scales(mr_module *module, const char *suffix, int32_t group_rows,
                           int32_t group_columns, mr_scale_use use)
{
    mr_weight *weight = module->weight;
    weight->group_rows = group_rows == MR_WHOLE ? weight->rows : group_rows;
    weight->group_columns = group_columns == MR_WHOLE ? weight->columns : group_columns;
    size_t grid_rows = mr_weight_grid_rows(weight), grid_columns = mr_weight_grid_columns(weight);

    const mr_tensor *tensor;
    MR_TRY(mr_module_require(&tensor, module, suffix));
    bool exponents = mr_tensor_is(tensor, "U8") || mr_tensor_is(tensor, "F8_E8M0");
    if (!exponents) MR_TRY(mr_module_check_dtype(module, tensor, NULL));
    MR_TRY(mr_module_check_shape(module, tensor, grid_rows, grid_columns));
    weight->scale_type = mr_tensor_type(tensor);
    weight->scales = tensor->bytes;
    /* Group scales within rows are numerous, and stay in the file unread. Other scales are few, and
     * are checked here, as are any that must be inverted. */
    if (use == MR_MULTIPLY && group_rows == 1 && grid_columns > 1) return MR_OK;

    const void *stored;
    MR_TRY(mr_module_view(&stored, module, tensor->bytes));
    size_t n_groups = grid_rows * grid_columns;
    float *factors = use == MR_DIVIDE ? mr_arena_alloc(module->context->arena, n_groups, 4) : NULL;
    if (use == MR_DIVIDE && !factors) return mr_fail_memory(module->err);
    for (size_t i = 0; i < n_groups; i++) {
        float checked;
        MR_TRY(read_factor(factors ? &factors[i] : &checked, module, tensor, stored, i, use));
    }
    if (!factors) return MR_OK;
    weight->scales = (mr_span){.data = factors, .size = n_groups * sizeof *factors};
    weight->scale_type = MR_F32;
    return MR_OK;
}

mr_status mr_module_input_scale(mr_module *module, const char *suffix, mr_input_scheme scheme,
                                mr_scale_use use)
{
    mr_input_format *input = &module->weight->input;
    const mr_tensor *tensor;
    MR_TRY(mr_module_matrix(&tensor, module, suffix, NULL, 1, 1));
    const void *stored;
    MR_TRY(mr_module_view(&stored, module, tensor->bytes));
    MR_TRY(read_factor(&input->scale, module, tensor, stored, 0, use));
    input->scheme = scheme;
    if (input->scale > 0) return MR_OK;
    return mr_fail(module->err, MR_ERR_FORMAT, "tensor %s must hold a positive scale",
                   tensor->name);
}

mr_status mr_module_simplify(mr_module *module)
{
    mr_weight *weight = module->weight;
    size_t n_groups = mr_weight_grid_rows(weight) * mr_weight_grid_columns(weight);
    if (weight->zeros && memcmp(weight->zeros, weight->zeros + 1, n_groups - 1) == 0) {
        weight->zero = weight->zeros[0];
        weight->zeros = NULL;
    }
    if (!mr_weight_grid_is_row_factors(weight)) return MR_OK;

    float *factors = mr_arena_alloc(module->context->arena, weight->rows, sizeof *factors);
    if (!factors) return mr_fail_memory(module->err);
    if (!module->context->sizes_only) {
        const void *scales;
        MR_TRY(mr_module_view(&scales, module, weight->scales));
        for (int32_t row = 0; row < weight->rows; row++)
            factors[row] = mr_float_at(scales, weight->scale_type, row / weight->group_rows);
    }
    mr_weight_drop_grid(weight);
    weight->row_factors = factors;
    return MR_OK;
}
