#include "checkpoint/weight.h"

#include <stdio.h>

#include "base/error.h"

bool mr_weight_grid_is_row_factors(const mr_weight *weight)
{
    return mr_weight_grid_columns(weight) == 1 && !weight->zeros &&
           !mr_span_exists(weight->offsets) && weight->code != MR_CODE_E2M1 &&
           !mr_code_has_table(weight->code) && !weight->subscale_type;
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
    size_t bytes = weight->rows * (mr_weight_row_bytes(weight) + mr_weight_subscale_pitch(weight));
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
    else if (weight->subscale_type)
        snprintf(grid, sizeof grid, "-g%d/%d", weight->group_columns, weight->subgroup_columns);
    else if (weight->group_rows == 1)
        snprintf(grid, sizeof grid, "-g%d", weight->group_columns);
    snprintf(name, 64, "%s%s%s%s%s", mr_codes[weight->code].name, grid,
             weight->zeros ? "-zeros" : "", mr_span_exists(weight->offsets) ? "-offsets" : "",
             weight->permutation ? "-permuted" : "");
}

/* Gives a deferred array its memory. Returns false if there is none. */
static bool allocate(mr_span *array, size_t size, mr_arena *arena)
{
    if (!array->deferred) return true;
    *array = (mr_span){.data = mr_arena_alloc(arena, size, 1), .size = size};
    return array->data;
}

mr_status mr_weight_repack(mr_weight *out, const mr_weight *deferred, mr_interval rows,
                           mr_arena *arena, mr_pool *pool, mr_error *err)
{
    const mr_repacker *repacker = deferred->deferred;
    int32_t first = deferred->deferred_row + rows.first;
    mr_span subscales = {.deferred = deferred->subscale_type != MR_SUBSCALE_NONE};
    *out = *deferred;
    out->rows = rows.count, out->deferred = NULL, out->deferred_row = 0;
    if (!allocate(&out->elements, out->rows * mr_weight_row_bytes(out), arena) ||
        !allocate(&out->scales, mr_weight_grid_bytes(out), arena) ||
        !allocate(&out->offsets, mr_weight_grid_bytes(out), arena) ||
        !allocate(&subscales, out->rows * mr_weight_subscale_pitch(out), arena))
        return mr_fail_memory(err);
    out->subscales = subscales.data;
    return repacker->fill(repacker, out, first, pool, err);
}

mr_status mr_weight_make_resident(mr_weight *weight, mr_arena *arena, mr_pool *pool, mr_error *err)
{
    if (weight->deferred)
        return mr_weight_repack(weight, weight, (mr_interval){0, weight->rows}, arena, pool, err);
    MR_TRY(mr_span_load(&weight->elements, arena, pool, err));
    MR_TRY(mr_span_load(&weight->scales, arena, pool, err));
    return mr_span_load(&weight->offsets, arena, pool, err);
}

/* What the `count` elements from column `first` of a row stand for. `first` starts a run. */
static void decode(float *values, const mr_weight *weight, const uint8_t *row, size_t first,
                   size_t count)
{
    const mr_code_traits *code = &mr_codes[weight->code];
    const uint8_t *bytes = row + mr_code_bytes(weight->code, first);
    const mr_iq3_run *runs = (const void *)bytes;
    int bits = mr_code_bits(weight->code);
    if (code->is_float) {
        mr_widen(values, bytes, code->float_type, count);
        return;
    }
    switch (weight->code) {
    case MR_CODE_INT8:
        for (size_t i = 0; i < count; i++) values[i] = (int8_t)bytes[i];
        break;
    case MR_CODE_E2M1:
        for (size_t i = 0; i < count; i++) values[i] = mr_from_e2m1(mr_nibble(bytes, i));
        break;
    case MR_CODE_TABLE4:
        for (size_t i = 0; i < count; i++) values[i] = weight->table[mr_nibble(bytes, i)];
        break;
    case MR_CODE_IQ3:
        for (size_t i = 0; i < count; i++)
            values[i] = weight->table[mr_iq3_nibbles(&runs[i / 32], i / 8 % 4) >> i % 8 * 4 & 15];
        break;
    default:
        for (size_t i = 0; i < count; i++) values[i] = mr_packed_element(bytes, bits, i);
    }
}

static void apply_subscales(float *scale, float *offset, const mr_weight *weight, size_t row,
                            size_t subgroup)
{
    const uint8_t *own = weight->subscales + row * mr_weight_subscale_pitch(weight) +
                         subgroup * mr_subscale_size(weight->subscale_type);
    switch (weight->subscale_type) {
    case MR_SUBSCALE_UINT4_PAIR: *scale *= mr_nibble(own, 0), *offset *= mr_nibble(own, 1); break;
    case MR_SUBSCALE_UINT6_PAIR: *scale *= own[0], *offset *= own[1]; break;
    default: *scale *= (int8_t)*own;
    }
}

static void apply_grid(float *values, const mr_weight *weight, int32_t row, size_t first,
                       size_t count)
{
    const void *scales = weight->scales.data, *offsets = weight->offsets.data;
    size_t width = weight->subscale_type ? weight->subgroup_columns : weight->group_columns;
    size_t row_start = row / weight->group_rows * mr_weight_grid_columns(weight);
    for (size_t i = 0; i < count;) {
        size_t part = (first + i) / width, at = row_start + (first + i) / weight->group_columns;
        float zero = weight->zeros ? weight->zeros[at] : weight->zero;
        float scale = scales ? mr_float_at(scales, weight->scale_type, at) : 1;
        float offset = offsets ? mr_float_at(offsets, weight->scale_type, at) : 0;
        if (weight->subscale_type) apply_subscales(&scale, &offset, weight, row, part);
        for (size_t end = MR_MIN(count, (part + 1) * width - first); i < end; i++)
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
