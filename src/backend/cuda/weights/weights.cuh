/* The layout of a weight matrix on the device, and the simple way to dequantise it. codes.cuh has
 * the fast way.
 *
 * Layout   Elements are row-major and in the checkpoint's own order, whatever their code (number
 *          format), with rows PITCH bytes apart. Nothing is repacked for a kernel, so a file's
 *          bytes are uploaded as they are, cuBLASLt can share them, and a block may take any range
 *          of rows. A scale group is GROUP adjacent columns of one row. Each row's scales, with any
 *          zero points and offsets interleaved, are SCALE_PITCH bytes from the next row's. Both
 *          kinds of row are padded with zeros. Block-scaled FP8 has one row of scales for every
 *          SCALE_ROWS rows.
 * Defines  ROWS, COLUMNS, CODE, its BITS, PITCH; GROUP, which divides 128, or is 0 without scale
 *          groups; SCALE_TYPE, SCALE_PITCH, SCALE_ROWS; ZEROS and OFFSETS if groups have zero
 *          points and offsets; ZERO, the zero point if they have none; ROW_FACTORS if each row has
 *          an f32 scale; TABLE, the bits of 16 floats. */
#pragma once

#include "backend/cuda/runtime/common.cuh"
#include "backend/cuda/weights/arguments.h"

enum Code { PLAIN, CODE_E4M3, CODE_E5M2, INT8, UINT8, UINT4, E2M1, TABLE4 };

constexpr int GROUP_FIELDS = ZEROS && OFFSETS ? 4 : 1 + ZEROS + OFFSETS;
constexpr int GROUP_BYTES = GROUP_FIELDS * SIZE<SCALE_TYPE>;
constexpr int GROUP_COLUMNS = GROUP ? GROUP : 128;

/* The parameters of one scale group: value = (element - zero) * scale + offset. */
struct ScaleGroup {
    float scale = 1, zero = ZERO, offset = 0;
    u32 scale_code = 0;

    ScaleGroup() = default;
    INLINE ScaleGroup(const u8 *scales, u32 column)
    {
        if (!GROUP) return;
        scales = static_cast<const u8 *>(
            __builtin_assume_aligned(scales + column / GROUP_COLUMNS * GROUP_BYTES, GROUP_BYTES));
        scale_code = scales[0];
        scale = load<SCALE_TYPE>(scales, 0);
        if (ZEROS) zero = load<SCALE_TYPE>(scales, 1);
        if (OFFSETS) offset = load<SCALE_TYPE>(scales, 1 + ZEROS);
    }
};

INLINE const u8 *scales_of_row(const mr_matrix_arguments &matrix, u32 row)
{
    return matrix.scales + size_t(row / SCALE_ROWS) * SCALE_PITCH;
}

/* The codes of 8 adjacent elements. */
struct alignas(BITS) CodeVec {
    u32 words[BITS / 4];

    INLINE u32 code(int i) const
    {
        return words[i * BITS / 32] >> i * BITS % 32 & ((1 << BITS) - 1);
    }
};

__device__ const u32 table[16] = {TABLE};

/* The value of a code, before any zero point or scale. */
INLINE float element(u32 code)
{
    switch (CODE) {
    case PLAIN: return widen<ACTIVATION>(code);
    case CODE_E4M3: return widen<E4M3>(code);
    case CODE_E5M2: return widen<E5M2>(code);
    case INT8: return static_cast<signed char>(code);
    case E2M1: return from_e2m1(code);
    case TABLE4: return __uint_as_float(table[code]);
    default: return __uint_as_float(code | 0x4B000000) - 0x1p23f; /* faster than a conversion */
    }
}

/* Dequantises 8 weights from `column`, a multiple of 8, in f32. The row factor is not applied. */
INLINE void read_weights(float (&w)[8], const mr_matrix_arguments &matrix, int row, int column)
{
    CodeVec vec =
        reinterpret_cast<const CodeVec *>(matrix.elements + size_t(row) * PITCH)[column / 8];
    const u8 *scales = scales_of_row(matrix, row);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        ScaleGroup group(scales, column + i / GROUP_COLUMNS * GROUP_COLUMNS);
        w[i] = element(vec.code(i));
        if (ZEROS || ZERO) w[i] -= group.zero;
        if (GROUP) w[i] = fmaf(w[i], group.scale, group.offset);
    }
}

INLINE float row_factor(const mr_matrix_arguments &matrix, int row)
{
    return ROW_FACTORS ? matrix.row_factors[row] : 1;
}
