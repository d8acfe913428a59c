/* The forms in which activations are left for a GEMM, whether by a prologue or by the epilogue of
 * the GEMM before. A thread holds a vector of 8 adjacent values, and adjacent lanes hold adjacent
 * vectors. */
#pragma once

#include "backend/cuda/runtime/common.cuh"

/* The scale of MR_INPUT_E4M3_GROUP, from the largest magnitude in each of 16 lanes' vectors. */
INLINE float e4m3_group_scale(float largest)
{
    return fmaxf(warp_reduce<1, 8>(largest, Max{}), 1e-4f) / 448;
}

INLINE float round_up_to_power_of_two(float scale)
{
    return __uint_as_float((__float_as_uint(scale) + 0x7FFFFF) & 0x7F800000);
}

/* value / scale, given __frcp_rn(scale). One Newton step rounds as a division would, in a third of
 * the instructions. This form of the step also keeps the sign of a zero. */
INLINE float divide(float value, float scale, float inverse)
{
    float guess = value * inverse;
    return fmaf(-fmaf(guess, scale, -value), inverse, guess);
}

INLINE uint2 to_e4m3x8(const float (&v)[8])
{
    return {to_e4m3x2(v[0], v[1]) | to_e4m3x2(v[2], v[3]) << 16,
            to_e4m3x2(v[4], v[5]) | to_e4m3x2(v[6], v[7]) << 16};
}

/* Stores the vector at `column` of a row of x, permuted for a wgmma that dequantises its weights in
 * registers (mainloop_rs.cuh). Permuting x is what lets the weights stay as the checkpoint has
 * them.
 *
 * Of every 32 columns, wgmma expects lane t of a quad to supply pairs t, 4 + t, 8 + t and 12 + t.
 * What the lane has is word t of each 16 bytes of codes: columns 8t to 8t + 7 of 4-bit codes, or
 * columns 4t to 4t + 3 of each 16 8-bit ones. SPAN is the codes' PAIR_SPAN: 2 for 8 bits. */
template <int SPAN> INLINE void store_for_wgmma(u16 *row, u32 column, uint4 values)
{
    uint4 p = regroup_pairs<SPAN>(values);
    if (SPAN == 2) {
        auto pairs = reinterpret_cast<uint2 *>(row + column / 16 * 16) + column / 8 % 2;
        pairs[0] = {p.x, p.z}, pairs[2] = {p.y, p.w};
    } else {
        auto pairs = reinterpret_cast<u32 *>(row + column / 32 * 32) + column / 8 % 4;
        pairs[0] = p.x, pairs[4] = p.y, pairs[8] = p.z, pairs[12] = p.w;
    }
}
