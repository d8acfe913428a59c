/* The GEMV over quantised weights, for the same instruction sets as simd.h. It dequantises in
 * registers, but otherwise does what read_stored_row() and multiply() do, and so gives their bits.
 */
#pragma once

#include "backend/cpu/simd.h"

/* The terms of weight.h's formula that a weight has. */
typedef enum formula {
    SCALED,   /* element * scale */
    CENTRED,  /* (element - zero) * scale */
    AFFINE,   /* element * scale + offset */
    FACTORED, /* element * scale * factor */
    OTHER,
} formula;

static formula formula_of(const mr_weight *weight)
{
    bool zero = weight->zeros || weight->zero, offset = weight->offsets.data;
    bool factor = weight->row_factors && weight->group_rows; /* or else it serves as the scale */
    if (zero + offset + factor > 1 || !weight->scales.data != !weight->group_rows) return OTHER;
    return zero ? CENTRED : offset ? AFFINE : factor ? FACTORED : SCALED;
}

/* A row's scale for each group, and its other term. */
INLINE void read_terms(float *scales, float *others, const mr_weight *weight, formula kind,
                       int32_t row, size_t n_groups)
{
    size_t first = weight->group_rows ? row / weight->group_rows * n_groups : 0;
    if (weight->group_rows)
        read_grid(scales, weight->scales.data, weight->scale_type, first, n_groups);
    else
        *scales = weight->row_factors ? weight->row_factors[row] : 1;

    if (kind == AFFINE)
        read_grid(others, weight->offsets.data, weight->scale_type, first, n_groups);
    else if (kind == CENTRED && weight->zeros)
        for (size_t g = 0; g < n_groups; g++) others[g] = weight->zeros[first + g];
    else if (kind == FACTORED)
        *others = weight->row_factors[row];
    else if (kind == CENTRED)
        for (size_t g = 0; g < n_groups; g++) others[g] = (float)weight->zero;
}

INLINE floats dequantize(floats elements, formula kind, float scale, float other)
{
    switch (kind) {
    case CENTRED: return (elements - other) * scale;
    case AFFINE: return elements * scale + other;
    case FACTORED: return elements * scale * other;
    default: return elements * scale;
    }
}

/* BLOCK_ROWS rows from `first` on; past `last`, that row again. */
INLINE row_sums multiply_rows(const mr_cpu_gemv *p, mr_code code, const float table[16],
                              formula kind, int32_t first, int32_t last)
{
    const mr_weight *weight = p->weight;
    size_t width = weight->columns, bits = mr_code_bits(code), row_bytes = width * bits / 8;
    size_t size = weight->group_rows ? (size_t)weight->group_columns : width;
    size_t n_groups = MR_DIVIDE_UP(width, size);
    float *scales = p->scratch, *others = scales + BLOCK_ROWS * n_groups;
    const uint8_t *w[BLOCK_ROWS];
    for (int r = 0; r < BLOCK_ROWS; r++) {
        int32_t row = MR_MIN(first + r, last);
        w[r] = (const uint8_t *)weight->elements.data + row * row_bytes;
        read_terms(scales + r * n_groups, others + r * n_groups, weight, kind, row, n_groups);
    }

    floats sums[BLOCK_ROWS] = {0};
    uintptr_t next_block = (uintptr_t)w[0] + BLOCK_ROWS * row_bytes; /* as in multiply_block() */
    for (size_t g = 0, c = 0; g < n_groups; g++) {
        float scale[BLOCK_ROWS], other[BLOCK_ROWS];
        unrolled_for (int r = 0; r < BLOCK_ROWS; r++) {
            scale[r] = scales[r * n_groups + g];
            other[r] = kind == SCALED ? 0 : others[r * n_groups + (kind == FACTORED ? 0 : g)];
        }
        for (size_t end = MR_MIN(c + size, width); c < end; c += MR_CPU_GEMV_STEP) {
            __builtin_prefetch((const void *)(next_block + BLOCK_ROWS * c * bits / 8));
            unrolled_for (size_t i = 0; i < MR_CPU_GEMV_STEP; i += LANES) {
                floats inputs = load(p->x + c + i);
                unrolled_for (int r = 0; r < BLOCK_ROWS; r++) {
                    floats elements = decode(w[r] + c / (8 / bits) + i * bits / 8, code, table);
                    sums[r] = multiply_add(dequantize(elements, kind, scale[r], other[r]), inputs,
                                           sums[r]);
                }
            }
        }
    }
    return add_lanes(sums);
}

INLINE bool gemv_of(const mr_cpu_gemv *p, mr_code code, const float table[16], formula kind)
{
    for (int32_t done = 0; done < p->n_rows; done += BLOCK_ROWS) {
        row_sums totals =
            multiply_rows(p, code, table, kind, p->first_row + done, p->first_row + p->n_rows - 1);
        for (int r = 0; r < MR_MIN(p->n_rows - done, BLOCK_ROWS); r++) p->y[done + r] = totals[r];
    }
    return true;
}

TARGET static bool gemv(const mr_cpu_gemv *p)
{
    const mr_weight *weight = p->weight;
    formula kind = formula_of(weight);
    if (weight->columns % MR_CPU_GEMV_STEP || weight->group_columns % MR_CPU_GEMV_STEP)
        return false;
    const float *table = weight->code == MR_CODE_E2M1 ? E2M1_VALUES : weight->table;
    switch (weight->code) {
    case MR_CODE_INT8: return kind == SCALED && gemv_of(p, MR_CODE_INT8, NULL, SCALED);
    case MR_CODE_E4M3: return kind == SCALED && gemv_of(p, MR_CODE_E4M3, NULL, SCALED);
    case MR_CODE_UINT8:
        if (kind == CENTRED) return gemv_of(p, MR_CODE_UINT8, NULL, CENTRED);
        return kind == AFFINE && gemv_of(p, MR_CODE_UINT8, NULL, AFFINE);
    case MR_CODE_UINT4:
        if (kind == CENTRED) return gemv_of(p, MR_CODE_UINT4, NULL, CENTRED);
        return kind == AFFINE && gemv_of(p, MR_CODE_UINT4, NULL, AFFINE);
    case MR_CODE_E2M1:
    case MR_CODE_TABLE4:
        if (kind == SCALED) return gemv_of(p, MR_CODE_TABLE4, table, SCALED);
        return kind == FACTORED && gemv_of(p, MR_CODE_TABLE4, table, FACTORED);
    default: return false;
    }
}
