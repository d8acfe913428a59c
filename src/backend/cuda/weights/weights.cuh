/* A matrix on the device, and the plain way to read it.
 *
 * Elements are row-major and in the checkpoint's own order, whatever their code, with rows PITCH
 * bytes apart. So a file's bytes are uploaded as they are, cuBLASLt can share them, and a block may
 * take any run of rows. Each row has its own cells, CELL_PITCH bytes apart, one for every GROUP
 * columns. Both kinds of row end in zeros.
 *
 * Defines  ROWS, COLUMNS, CODE, PITCH; GROUP (0 without cells; otherwise it divides 128),
 *          SCALE_TYPE, CELL_PITCH, ZEROS and OFFSETS (whether cells have them), ZERO (the
 *          zero point where they do not); ROW_FACTORS; TABLE (the bits of 16 floats). */
#pragma once

#include "backend/cuda/runtime/common.cuh"
#include "backend/cuda/weights/arguments.h"

enum Code { PLAIN, CODE_E4M3, CODE_E5M2, INT8, UINT8, UINT4, E2M1, TABLE4 };

constexpr int BITS = CODE == PLAIN ? 16 : CODE <= UINT8 ? 8 : 4;
constexpr int GROUP_FIELDS = ZEROS && OFFSETS ? 4 : 1 + ZEROS + OFFSETS;
constexpr int GROUP_BYTES = GROUP_FIELDS * SIZE<SCALE_TYPE>;
constexpr int GROUP_COLUMNS = GROUP ? GROUP : 128;

/* value = (element - zero) * scale + offset */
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

/* The codes of 8 adjacent elements. */
struct alignas(BITS) CodeVec {
    u32 words[BITS / 4];

    INLINE u32 code(int i) const
    {
        return words[i * BITS / 32] >> i * BITS % 32 & ((1 << BITS) - 1);
    }
};

__device__ const u32 table[16] = {TABLE};

INLINE float element(u32 code)
{
    switch (CODE) {
    case PLAIN: return widen<ACTIVATION>(code);
    case CODE_E4M3: return widen<E4M3>(code);
    case CODE_E5M2: return widen<E5M2>(code);
    case INT8: return static_cast<signed char>(code);
    case E2M1: return from_e2m1(code);
    case TABLE4: return __uint_as_float(table[code]);
    default: return __uint_as_float(code | 0x4B000000) - 0x1p23f; /* quicker than a conversion */
    }
}

/* Eight values from `column`, a multiple of 8, in f32 and without the row's factor. */
INLINE void read_weights(float (&w)[8], const mr_matrix_arguments &matrix, int row, int column)
{
    CodeVec vec =
        reinterpret_cast<const CodeVec *>(matrix.elements + size_t(row) * PITCH)[column / 8];
    const u8 *scales = matrix.scales + size_t(row) * SCALE_PITCH;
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
