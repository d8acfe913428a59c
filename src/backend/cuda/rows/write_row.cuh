/* Writing a row after the prologue, for rows.cu and moe_route.cu.
 *
 * Layout   With CODES, the output is the scheme's codes and scales, as mr_rows_op lays them out.
 *          Otherwise it is values of OUTPUT_TYPE. Columns past COLUMNS are written as zeros.
 * Defines  Those of prologue.cuh; CODES, OUTPUT_TYPE; OUTPUT_PITCH, in elements, and at most
 *          COLUMNS rounded up to 64; OUTPUT_SPAN for store_for_wgmma(), or 0 to keep the order. */
#pragma once

#include "backend/cuda/rows/prologue.cuh"

INLINE void write_values(const mr_rows_arguments &a, const Row &row, int token, int own)
{
    float values[8];
    row.values(values, own);
    size_t at = size_t(token) * OUTPUT_PITCH + vec_column(own);
    if (OUTPUT_SPAN)
        return store_for_wgmma<OUTPUT_SPAN>(static_cast<u16 *>(a.output) +
                                                size_t(token) * OUTPUT_PITCH,
                                            vec_column(own), pairs_of<ACTIVATION>(values));
    if (OUTPUT_PITCH % 8 == 0) return store8<OUTPUT_TYPE>(a.output, at, values);
#pragma unroll
    for (int i = 0; i < 8; i++)
        if (vec_column(own) + i < OUTPUT_PITCH) store<OUTPUT_TYPE>(a.output, at + i, values[i]);
}

INLINE void write_e4m3(const mr_rows_arguments &a, const Row &row, int token, int own)
{
    int column = vec_column(own);
    u8 *to = static_cast<u8 *>(a.output) + size_t(token) * OUTPUT_PITCH + column;
    uint2 codes = row.e4m3_codes(own);
    if (OUTPUT_PITCH % 8 == 0) *reinterpret_cast<uint2 *>(to) = codes;
#pragma unroll
    for (int i = 0; i < 8 && OUTPUT_PITCH % 8; i++)
        if (column + i < OUTPUT_PITCH) to[i] = (i < 4 ? codes.x : codes.y) >> i % 4 * 8;

    if (SCHEME == E4M3_GROUP && column % 128 == 0)
        static_cast<float *>(a.output_scales)[token * divide_up(COLUMNS, 128) + column / 128] =
            row.scale[own];
}

/* The E2M1 code of a value that is exactly representable. Inverting from_e2m1() is faster than
 * rounding again. */
INLINE u32 code_of(float exact)
{
    u32 bits = __float_as_uint(exact * 0x1p-126f);
    return bits >> 28 | (bits >> 22 & 7);
}

INLINE void write_nvfp4(const mr_rows_arguments &a, const Row &row, int token, int own)
{
    int column = vec_column(own);
    u32 codes = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) codes |= code_of(row.x[own][i]) << 4 * i;
    static_cast<u32 *>(a.output)[(size_t(token) * COLUMNS + column) / 8] = codes;
    if (column % 16 == 0)
        static_cast<u8 *>(a.output_scales)[tiled_scale_offset(token, column / 16)] =
            row.block_scale[own];
}

INLINE void write_row(const mr_rows_arguments &a, const Row &row, int token)
{
    if (TOKEN_SCALES && threadIdx.x == 0 && a.output_scales)
        static_cast<float *>(a.output_scales)[token] = row.scale[0];
#pragma unroll
    for (int own = 0; own < THREAD_VECS; own++) {
        if (vec_column(own) >= OUTPUT_PITCH) break;
        if (!CODES) write_values(a, row, token, own);
        if (CODES && SCHEME != NVFP4) write_e4m3(a, row, token, own);
        if (CODES && SCHEME == NVFP4) write_nvfp4(a, row, token, own);
    }
}
