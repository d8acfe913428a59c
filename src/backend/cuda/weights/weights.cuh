/* The layout of a weight matrix on the device, and the simple way to dequantise it. codes.cuh has
 * the fast way.
 *
 * Layout   Elements are row-major, with rows PITCH bytes apart. Codes (number formats) of 4, 8 and
 *          16 bits are in the checkpoint's own order. Nothing is repacked for a kernel, so a file's
 *          bytes are uploaded as they are, cuBLASLt can share them, and a block may take any range
 *          of rows. A scale group is GROUP adjacent columns of one row. Each row's scales are
 *          SCALE_PITCH bytes from the next row's. Both kinds of row are padded with zeros.
 *          Block-scaled FP8 has one row of scales for every SCALE_ROWS rows.
 * Records  A row of scales has a record for every 128 columns. From GROUPS_AT, a record holds each
 *          group's scale, with any zero point and offset. With two levels of scales it holds each
 *          group's subscales there, and from SUPER_GROUPS_AT the F16 scale and any offset of every
 *          SUPER_GROUP columns.
 * Planes   Codes of other widths are cut into two bit planes. The low BITS (4 or 2) are the
 *          elements. The HIGH_BITS above them start the record, and so reach every kernel as its
 *          scales do. Where a plane has fewer than 4 bits, adjacent K blocks (32 columns) share its
 *          nibbles, the first in the low bits. So in any plane, the lane that reads word t of 16
 *          bytes gets columns 8t to 8t + 7 of a K block.
 * Codebook IQ3's elements are the low bytes of codebook indices: two in each half of a word, for
 *          one K block. Its high plane is the signs, and byte t after that plane has lane t's ninth
 *          bits.
 * Defines  ROWS, COLUMNS, CODE, BITS, HIGH_BITS, PITCH; GROUP, which divides 128, or is 0 without
 *          scale groups; SUPER_GROUP, or 0; GROUP_BYTES, RECORD_BYTES and the offsets above;
 *          SCALE_TYPE, SCALE_PITCH, SCALE_ROWS; ZEROS and OFFSETS if groups have zero points and
 *          offsets; ZERO, the zero point if they have none; ROW_FACTORS if each row has an f32
 *          scale; TABLE, the bits of 16 floats; HAS_CODEBOOK, and the CODEBOOK. */
#pragma once

#include "backend/cuda/runtime/common.cuh"
#include "backend/cuda/weights/arguments.h"

/* Codes once their planes are joined. UINT6 also stands for 5 bits, and UINT4 for 2 and 3. */
enum Code { PLAIN, CODE_E4M3, CODE_E5M2, INT8, UINT8, UINT6, UINT4, E2M1, TABLE4 };

constexpr int GROUP_COLUMNS = GROUP ? GROUP : 128;

/* The widest copy, up to cp.async's 16 bytes, that divides a size. */
constexpr int widest_copy(int size)
{
    return size % 16 ? size & -size : 16;
}

/* The value of an integer below 2^23, less `zero`. This is faster than a conversion. */
INLINE float from_integer(u32 value, float zero = 0)
{
    return __uint_as_float(value | 0x4B000000) - (0x1p23f + zero);
}

template <int ALIGNMENT> INLINE const u8 *aligned(const u8 *address)
{
    return static_cast<const u8 *>(__builtin_assume_aligned(address, ALIGNMENT));
}

/* The parameters of one scale group: value = (element - zero) * scale + offset. */
struct ScaleGroup {
    float scale = 1, zero = ZERO, offset = 0;
    u32 scale_code = 0;

    ScaleGroup() = default;
    INLINE ScaleGroup(const u8 *records, u32 column)
    {
        if (!GROUP) return;
        if constexpr (SUPER_GROUP != 0) {
            read_two_levels(records + column / 128 * RECORD_BYTES, column % 128);
            return;
        }
        /* Without a high plane there is nothing between the groups of two records. */
        u32 at = HIGH_BITS ? column / 128 * RECORD_BYTES + GROUPS_AT +
                                 column % 128 / GROUP_COLUMNS * GROUP_BYTES
                           : column / GROUP_COLUMNS * GROUP_BYTES;
        const u8 *fields = aligned<GROUP_BYTES>(records + at);
        scale_code = fields[0];
        scale = load<SCALE_TYPE>(fields, 0);
        if (ZEROS) zero = load<SCALE_TYPE>(fields, 1);
        if (OFFSETS) offset = load<SCALE_TYPE>(fields, 1 + ZEROS);
    }

  private:
    INLINE void read_two_levels(const u8 *record, u32 column)
    {
        constexpr int SUPER_COLUMNS = SUPER_GROUP ? SUPER_GROUP : 128;
        const u8 *own = record + GROUPS_AT + column / GROUP_COLUMNS * GROUP_BYTES;
        const u8 *shared = record + SUPER_GROUPS_AT + column / SUPER_COLUMNS * (OFFSETS ? 4 : 2);
        if (!OFFSETS) {
            scale = load<F16>(shared, 0) * from_integer(*own ^ 0x80, 0x80);
            return;
        }
        constexpr int WIDTH = 4 * GROUP_BYTES;
        u32 both = GROUP_BYTES == 1 ? *own : *reinterpret_cast<const u16 *>(own);
        float2 super = unpair<F16>(*reinterpret_cast<const u32 *>(shared));
        scale = super.x * from_integer(both % (1 << WIDTH));
        offset = super.y * from_integer(both >> WIDTH);
    }
};

INLINE const u8 *scales_of_row(const mr_matrix_arguments &matrix, u32 row)
{
    return matrix.scales + size_t(row / SCALE_ROWS) * SCALE_PITCH;
}

/* The codes of 8 adjacent elements, in fields of VEC_BITS. UINT6 has its high bits in `high`, at
 * the low end of each nibble and with anything above them. */
constexpr int VEC_BITS = BITS < 4 ? 4 : BITS, VEC_WORDS = VEC_BITS / 4;

struct alignas(VEC_BITS) StoredVec {
    u32 words[VEC_WORDS];
};

struct CodeVec : StoredVec {
    u32 high;

    INLINE u32 code(int i) const
    {
        u32 low = words[i * VEC_BITS / 32] >> i * VEC_BITS % 32 & ((1 << VEC_BITS) - 1);
        return CODE == UINT6 ? low | (high >> 4 * i & ((1 << HIGH_BITS) - 1)) << 4 : low;
    }
};

__device__ const u16 codebook[] = {CODEBOOK};

/* Completes vector t of a K block. `stored` is what the elements have for it, which with 2 bits
 * serves a second K block too. `records` are the row's, from where the K blocks are counted. */
INLINE CodeVec join_planes(StoredVec stored, const u8 *records, u32 k_block, u32 t)
{
    const u8 *record = records + k_block / 4 * RECORD_BYTES;
    u32 place = k_block % 4 * HIGH_BITS, &word = stored.words[0];
    u32 high =
        HIGH_BITS ? reinterpret_cast<const u32 *>(record)[place / 4 * 4 + t] >> place % 4 : 0;
    if (HAS_CODEBOOK) {
        u32 bytes = word >> k_block % 2 * 16, ninth = record[16 + t] >> k_block % 4 * 2;
        word = codebook[bytes % 256 | (ninth & 1) << 8] |
               codebook[bytes / 256 % 256 | (ninth & 2) << 7] << 16 | (high << 3 & 0x88888888);
    } else if (BITS == 2) {
        word = (word >> k_block % 2 * 2 & 0x33333333) | (high << 2 & 0x44444444);
    }
    return {stored, high};
}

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
    default: return from_integer(code);
    }
}

/* Dequantises 8 weights from `column`, a multiple of 8, in f32. The row factor is not applied. */
INLINE void read_weights(float (&w)[8], const mr_matrix_arguments &matrix, int row, int column)
{
    auto vecs = reinterpret_cast<const StoredVec *>(matrix.elements + size_t(row) * PITCH);
    const u8 *scales = scales_of_row(matrix, row);
    u32 k_block = u32(column) / 32, t = u32(column) / 8 % 4;
    CodeVec vec =
        join_planes(vecs[BITS == 2 ? k_block / 2 * 4 + t : column / 8], scales, k_block, t);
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
