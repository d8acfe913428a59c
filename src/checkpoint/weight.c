#include "checkpoint/weight.h"

#include <stdio.h>

#include "base/error.h"

const float mr_nf4_table[16] = {
    -1.0f,         -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f,
    -0.091050036f, 0.0f,        0.0795803f,   0.1609302f,  0.2461123f,   0.33791524f,
    0.44070983f,   0.562617f,   0.72295684f,  1.0f,
};

bool mr_weight_grid_is_row_factors(const mr_weight *weight)
{
    return mr_weight_grid_columns(weight) == 1 && !weight->zeros &&
           !mr_span_exists(weight->offsets) && weight->code != MR_CODE_E2M1 &&
           weight->code != MR_CODE_TABLE4;
}

void mr_weight_drop_grid(mr_weight *weight)
{
    weight->group_rows = weight->group_columns = 0;
    weight->scale_type = MR_F32;
    weight->scales = (mr_span){0};
}

size_t mr_weight_bytes(const mr_weight *weight)
{
    size_t groups = mr_weight_grid_rows(weight) * mr_weight_grid_columns(weight);
    size_t bytes = weight->rows * mr_weight_row_bytes(weight);
    if (mr_span_exists(weight->scales)) bytes += mr_weight_grid_bytes(weight);
    if (mr_span_exists(weight->offsets)) bytes += mr_weight_grid_bytes(weight);
    if (weight->zeros) bytes += groups;
    if (weight->row_factors) bytes += weight->rows * sizeof *weight->row_factors;
    if (weight->permutation) bytes += weight->columns * sizeof *weight->permutation;
    return bytes;
}

void mr_weight_format_name(char name[64], const mr_weight *weight)
{
    char grid[32] = "";
    if (weight->group_rows > 1)
        snprintf(grid, sizeof grid, "-b%dx%d", weight->group_rows, weight->group_columns);
    else if (weight->group_rows == 1)
        snprintf(grid, sizeof grid, "-g%d", weight->group_columns);
    snprintf(name, 64, "%s%s%s%s%s", mr_codes[weight->code].name, grid,
             weight->zeros ? "-zeros" : "", mr_span_exists(weight->offsets) ? "-offsets" : "",
             weight->permutation ? "-permuted" : "");
}

mr_status mr_weight_make_resident(mr_weight *weight, mr_arena *arena, mr_pool *pool, mr_error *err)
{
    MR_TRY(mr_span_load(&weight->elements, arena, pool, err));
    MR_TRY(mr_span_load(&weight->scales, arena, pool, err));
    return mr_span_load(&weight->offsets, arena, pool, err);
}

/* What the `count` elements from column `first` of a row stand for. `first` is even. */
static void decode(float *values, const mr_weight *weight, const uint8_t *row, size_t first,
                   size_t count)
{
    const uint8_t *bytes = row + first * mr_code_bits(weight->code) / 8;
    switch (weight->code) {
    default: mr_widen(values, bytes, mr_codes[weight->code].float_type, count); break;
    case MR_CODE_INT8:
        for (size_t i = 0; i < count; i++) values[i] = (int8_t)bytes[i];
        break;
    case MR_CODE_UINT8:
        for (size_t i = 0; i < count; i++) values[i] = bytes[i];
        break;
    case MR_CODE_UINT4:
        for (size_t i = 0; i < count; i++) values[i] = mr_nibble(bytes, i);
        break;
    case MR_CODE_E2M1:
        for (size_t i = 0; i < count; i++) values[i] = mr_from_e2m1(mr_nibble(bytes, i));
        break;
    case MR_CODE_TABLE4:
        for (size_t i = 0; i < count; i++) values[i] = weight->table[mr_nibble(bytes, i)];
        break;
    }
}

static void apply_grid(float *values, const mr_weight *weight, int32_t row, size_t first,
                       size_t count)
{
    const void *scales = weight->scales.data, *offsets = weight->offsets.data;
    size_t width = weight->group_columns;
    size_t row_start = row / weight->group_rows * mr_weight_grid_columns(weight);
    for (size_t i = 0; i < count;) {
        size_t group = (first + i) / width, at = row_start + group;
        float zero = weight->zeros ? weight->zeros[at] : weight->zero;
        float scale = scales ? mr_float_at(scales, weight->scale_type, at) : 1;
        float offset = offsets ? mr_float_at(offsets, weight->scale_type, at) : 0;
        for (size_t end = MR_MIN(count, (group + 1) * width - first); i < end; i++)
            values[i] = (values[i] - zero) * scale + offset;
    }
}

void mr_weight_read_row(float *values, const mr_weight *weight, int32_t row)
{
    enum { PIECE = 512 };
    const uint8_t *elements =
        (const uint8_t *)weight->elements.data + row * mr_weight_row_bytes(weight);
    for (size_t first = 0; first < (size_t)weight->columns; first += PIECE) {
        size_t count = MR_MIN(PIECE, weight->columns - first);
        float stored[PIECE];
        float *piece = weight->permutation ? stored : values + first;

        decode(piece, weight, elements, first, count);
        if (weight->group_rows)
            apply_grid(piece, weight, row, first, count);
        else if (weight->zero)
            for (size_t i = 0; i < count; i++) piece[i] -= weight->zero;
        if (weight->row_factors)
            for (size_t i = 0; i < count; i++) piece[i] *= weight->row_factors[row];
        if (weight->permutation)
            for (size_t i = 0; i < count; i++) values[weight->permutation[first + i]] = piece[i];
    }
}
