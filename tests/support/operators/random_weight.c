#include "random_weight.h"

/* Files promise no alignment. */
static uint8_t *odd_bytes(trial *t, size_t size)
{
    return (uint8_t *)host_array(t, size + 1, 1) + 1;
}

static mr_float_type element_type(mr_code code)
{
    static const mr_float_type types[] = {MR_F32, MR_BF16, MR_F16, MR_E4M3, MR_E5M2};
    return types[code];
}

/* The root mean square of the elements that we draw, less their zero point. */
static float element_size(const weight_spec *spec, int32_t columns)
{
    bool scaled = spec->group_columns || spec->row_factors || spec->one_factor;
    if (spec->code <= MR_CODE_E5M2) return scaled ? 100 : 1 / sqrtf((float)columns);
    if (mr_code_bits(spec->code) == 8) return 74;
    if (mr_code_has_table(spec->code)) return 0.6f;
    return spec->code == MR_CODE_E2M1 ? 3 : 5.0f / 16 * (float)(1 << mr_code_bits(spec->code));
}

static mr_span random_elements(trial *t, const mr_weight *weight, float size)
{
    size_t n_bytes = weight->rows * mr_weight_row_bytes(weight);
    uint8_t *bytes = odd_bytes(t, n_bytes);
    if (weight->code <= MR_CODE_E5M2) {
        size_t count = (size_t)weight->rows * weight->columns;
        mr_narrow(bytes, element_type(weight->code), random_floats(t, count, 0, size), count);
    } else {
        for (size_t i = 0; i < n_bytes; i++) bytes[i] = random_below(&t->seed, 256);
    }
    return (mr_span){.data = bytes, .size = n_bytes};
}

static mr_span store_grid(trial *t, const float *values, size_t count, mr_float_type type)
{
    uint8_t *grid = odd_bytes(t, count * mr_float_size(type));
    if (type != MR_E8M0) mr_narrow(grid, type, values, count);
    for (size_t i = 0; type == MR_E8M0 && i < count; i++) grid[i] = 127 + lrintf(log2f(values[i]));
    return (mr_span){.data = grid, .size = count * mr_float_size(type)};
}

static void add_grid(trial *t, mr_weight *weight, const weight_spec *spec, float scale)
{
    weight->group_rows = spec->group_rows == WHOLE ? weight->rows : MR_MAX(spec->group_rows, 1);
    weight->group_columns = spec->group_columns == WHOLE ? weight->columns : spec->group_columns;
    weight->scale_type = spec->scale_type;
    size_t count = (size_t)MR_DIVIDE_UP(weight->rows, weight->group_rows) *
                   MR_DIVIDE_UP(weight->columns, weight->group_columns);
    int levels = 1 << mr_code_bits(weight->code) % 32;

    float *scales = host_array(t, count, sizeof *scales);
    float *offsets = host_array(t, count, sizeof *offsets);
    uint8_t *zeros = odd_bytes(t, count);
    for (size_t i = 0; i < count; i++) {
        scales[i] = scale * random_between(t, 0.3f, 1.7f);
        /* Half of MLX's and of GGUF's scales are negative. */
        if ((spec->offsets || spec->scale_type == MR_F16) && random_below(&t->seed, 2))
            scales[i] = -scales[i];
        offsets[i] = -scales[i] * (float)levels * random_between(t, 0.35f, 0.65f);
        zeros[i] = random_below(&t->seed, levels);
    }
    weight->scales = store_grid(t, scales, count, spec->scale_type);
    if (spec->offsets) weight->offsets = store_grid(t, offsets, count, spec->scale_type);
    if (spec->zeros) weight->zeros = zeros;
}

/* Gives the weight subscales over their whole range, and returns about their size. A subgroup's
 * two are alike, so that its values stay centred. */
static float add_subscales(trial *t, mr_weight *weight, const weight_spec *spec)
{
    weight->subscale_type = spec->subscale_type, weight->subgroup_columns = spec->subgroup_columns;
    size_t size = weight->rows * mr_weight_subscale_pitch(weight);
    uint8_t *bytes = odd_bytes(t, size);
    weight->subscales = bytes;
    for (size_t i = 0; i < size; i++) {
        bytes[i] = random_below(&t->seed, 256);
        if (spec->subscale_type == MR_SUBSCALE_UINT4_PAIR)
            bytes[i] = bytes[i] / 16 * 17 ^ bytes[i] % 4;
        if (spec->subscale_type == MR_SUBSCALE_UINT6_PAIR)
            bytes[i] = i % 2 ? bytes[i - 1] ^ bytes[i] % 16 : bytes[i] % 64;
    }
    return spec->subscale_type == MR_SUBSCALE_INT8         ? 74
           : spec->subscale_type == MR_SUBSCALE_UINT6_PAIR ? 37
                                                           : 9;
}

static const float *random_row_factors(trial *t, const weight_spec *spec, float size)
{
    float *factors = host_array(t, spec->rows, sizeof *factors);
    for (int32_t i = 0; i < spec->rows; i++)
        factors[i] = i && spec->one_factor ? factors[0] : size * random_between(t, 0.5f, 1.5f);
    return factors;
}

const mr_weight *random_weight(trial *t, const weight_spec *spec, int32_t columns)
{
    mr_weight *weight = host_array(t, 1, sizeof *weight);
    *weight = (mr_weight){.name = t->name,
                          .rows = spec->rows,
                          .columns = columns,
                          .code = spec->code,
                          .zero = spec->zero,
                          .input = spec->input};
    float size = element_size(spec, columns), scale = 1 / (size * sqrtf((float)columns));
    weight->elements = random_elements(t, weight, size);
    if (spec->unfilled) weight->elements.data = NULL;
    for (int i = 0; mr_code_has_table(spec->code) && i < 16; i++)
        weight->table[i] = random_between(t, -1, 1);

    if (spec->subscale_type) scale /= add_subscales(t, weight, spec);
    /* E4M3 scales fill their range, and leave the size of the weights to the rows' factors. */
    float grid_scale = !spec->group_columns ? 1 : spec->scale_type == MR_E4M3 ? 250 : scale;
    if (spec->group_columns) add_grid(t, weight, spec, grid_scale);
    if (spec->row_factors || spec->one_factor)
        weight->row_factors = random_row_factors(t, spec, scale / grid_scale);
    if (spec->permutation) weight->permutation = random_order(t, columns);
    return weight;
}
