/* The GEMM prologue: RMSNorm or a GLU, and then activation quantisation, of one token's row.
 * rows.cu and the GEMV share this code, so with equal WARPS, fusing the prologue changes no bit.
 *
 * Block    Holds the whole row in registers. With ROW_WARPS defined as 1, each warp holds a row.
 * Defines  WARPS, COLUMNS; INPUT_TYPE and INPUT_PITCH of the source; NORM; INPUT_GLU; PERMUTED to
 *          gather the columns, as for GPTQ's act-order (the norm's weight is permuted already);
 *          SCHEME and POWER_OF_TWO, as in mr_input_format; PREQUANTIZED if the source is already
 *          the scheme's codes; TOKEN_SCALES to leave a per-token scale for the GEMM's epilogue. */
#pragma once

#include "backend/cuda/rows/arguments.h"
#include "backend/cuda/rows/operand.cuh"

enum Scheme { UNQUANTIZED, E4M3_STATIC, E4M3_TOKEN, E4M3_GROUP, INT8_STATIC, INT8_TOKEN, NVFP4 };

#ifndef ROW_WARPS
#define ROW_WARPS WARPS
#endif

/* A vector is 8 adjacent values. Thread i holds vectors i, i + 32 * ROW_WARPS, and so on. */
constexpr int ROW_VECS = divide_up(COLUMNS, 8), THREAD_VECS = divide_up(ROW_VECS, 32 * ROW_WARPS);

/* The first column of this thread's vector number `own`. */
INLINE int vec_column(int own)
{
    return 8 * ((ROW_WARPS == 1 ? threadIdx.x % 32 : threadIdx.x) + own * 32 * ROW_WARPS);
}

/* Where an NVFP4 block scale lies in cuBLASLt's tiled layout; mr_tiled_scale_offset() on the
 * host. */
INLINE int tiled_scale_offset(int token, int block)
{
    int tile = token / 128 * divide_up(COLUMNS / 16, 4) + block / 4;
    return tile * 512 + token % 32 * 16 + token % 128 / 32 * 4 + block % 4;
}

/* Loads 8 columns, with GATHER through the permutation `order`. Columns past the end read as
 * zero. */
template <Type T, bool GATHER>
INLINE void load_vec(float (&x)[8], const void *array, size_t row, int column, const int *order)
{
    if (!GATHER && COLUMNS % 8 == 0 && INPUT_PITCH % 8 == 0 && column < COLUMNS)
        return load8<T>(x, array, row + column);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        bool present = (COLUMNS % 8 ? column + i : column) < COLUMNS;
        x[i] = present ? load<T>(array, row + (GATHER ? order[column + i] : column + i)) : 0;
    }
}

/* A thread's share of the RMSNorm weight. It is constant, so it can be loaded before the PDL
 * wait. */
struct NormWeight {
    float w[THREAD_VECS][8];

    INLINE explicit NormWeight(const mr_prologue_arguments &in)
    {
#pragma unroll
        for (int p = 0; p < THREAD_VECS; p++)
            if (NORM) load_vec<F32, false>(w[p], in.norm_weight, 0, vec_column(p), nullptr);
    }
};

struct RowScratch {
    float squares[WARPS], largest[WARPS];
};

template <class Op> INLINE float row_reduce(float value, Op op, float *scratch)
{
    return ROW_WARPS == 1 ? warp_reduce(value, op) : block_reduce<WARPS>(value, op, scratch);
}

constexpr bool E4M3_SCHEME = SCHEME >= E4M3_STATIC && SCHEME <= E4M3_GROUP;

/* A thread's share of the row after the prologue. The row's values are x * scale. With a
 * quantisation scheme, x is exactly the value of a code, except that E4M3 is rounded only in
 * e4m3_codes() or values(). */
struct Row {
    float x[THREAD_VECS][8], scale[THREAD_VECS];
    u8 block_scale[THREAD_VECS]; /* NVFP4 only: the E4M3 code of the block scale */

    INLINE Row(const mr_prologue_arguments &in, const NormWeight &weight, int token,
               RowScratch &scratch, void *copy = nullptr)
    {
        if (PREQUANTIZED) {
            read_codes(in, token);
            return;
        }
        read(in, in.row_indices ? in.row_indices[token] : token);
        if (NORM) normalize(weight, in.epsilon, scratch);
        if (NORM || INPUT_GLU || INPUT_TYPE != ACTIVATION) round();
#pragma unroll
        for (int p = 0; p < THREAD_VECS; p++)
            if (NORM && copy && vec_column(p) < COLUMNS)
                store8<ACTIVATION>(copy, size_t(token) * COLUMNS + vec_column(p), x[p]);
        if (SCHEME) quantize(in, scratch);
    }

    INLINE uint2 e4m3_codes(int own) const
    {
        return to_e4m3x8(x[own]);
    }

    /* A vector's values, after any quantisation. With TOKEN_SCALES they are unscaled, and so exact
     * in 16 bits; the caller applies scale[0] to the GEMM's sums. */
    INLINE void values(float (&out)[8], int own) const
    {
        float factor = SCHEME && !TOKEN_SCALES ? scale[own] : 1;
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            float2 two = {x[own][i], x[own][i + 1]};
            if (E4M3_SCHEME) two = from_e4m3x2(to_e4m3x2(two.x, two.y));
            out[i] = two.x * factor, out[i + 1] = two.y * factor;
        }
    }

  private:
    template <class F> INLINE void each(F visit)
    {
#pragma unroll
        for (int p = 0; p < THREAD_VECS; p++)
#pragma unroll
            for (int i = 0; i < 8; i++) visit(x[p][i], p, i);
    }

    /* Rounds to the activation type, two values at a time to halve the conversions. */
    INLINE void round()
    {
#pragma unroll
        for (int i = 0; i < 8 * THREAD_VECS; i += 2) {
            float *two = &x[i / 8][i % 8];
            float2 rounded = unpair<ACTIVATION>(pair<ACTIVATION>(two[0], two[1]));
            two[0] = rounded.x, two[1] = rounded.y;
        }
    }

    INLINE void read(const mr_prologue_arguments &in, int source)
    {
        size_t row = size_t(source) * INPUT_PITCH;
        float up[THREAD_VECS][8];
#pragma unroll
        for (int p = 0; p < THREAD_VECS; p++) {
            load_vec<INPUT_TYPE, PERMUTED>(x[p], in.x, row, vec_column(p), in.permutation);
            if (INPUT_GLU) load_vec<INPUT_TYPE, false>(up[p], in.up, row, vec_column(p), nullptr);
        }
        if (INPUT_GLU)
            each([&](float &value, int p, int i) { value = glu<INPUT_GLU>(value, up[p][i]); });
    }

    INLINE void read_codes(const mr_prologue_arguments &in, int token)
    {
        each([&](float &value, int p, int i) {
            size_t at = size_t(token) * COLUMNS + vec_column(p) + i;
            const u8 *codes = static_cast<const u8 *>(in.x);
            value = vec_column(p) + i >= COLUMNS ? 0
                    : SCHEME == NVFP4            ? from_e2m1(codes[at / 2] >> at % 2 * 4)
                                                 : widen<E4M3>(codes[at]);
        });
#pragma unroll
        for (int p = 0; p < THREAD_VECS; p++) {
            int column = min(vec_column(p), COLUMNS - 1);
            scale[p] =
                SCHEME == E4M3_TOKEN ? load<F32>(in.scales, token)
                : SCHEME == E4M3_GROUP
                    ? load<F32>(in.scales, token * divide_up(COLUMNS, 128) + column / 128)
                : SCHEME == NVFP4
                    ? load<E4M3>(in.scales, tiled_scale_offset(token, column / 16)) * in.scale
                    : in.scale;
        }
    }

    INLINE void normalize(const NormWeight &weight, float epsilon, RowScratch &scratch)
    {
        float squares = 0;
        each([&](float value, int, int) { squares = fmaf(value, value, squares); });
        squares = row_reduce(squares, Sum{}, scratch.squares);
        float factor = rsqrtf(fmaf(squares, 1.0f / COLUMNS, epsilon));
        each([&](float &value, int p, int i) { value = value * factor * weight.w[p][i]; });
    }

    /* Computes each vector's scale, by the formulas of mr_input_scheme. */
    INLINE void choose_scales(const mr_prologue_arguments &in, RowScratch &scratch)
    {
        float largest[THREAD_VECS] = {}, of_row = 0;
        each([&](float value, int p, int) { largest[p] = fmaxf(largest[p], fabsf(value)); });
        if (SCHEME == E4M3_TOKEN || SCHEME == INT8_TOKEN) {
#pragma unroll
            for (float own : largest) of_row = fmaxf(of_row, own);
            of_row = row_reduce(of_row, Max{}, scratch.largest);
            if (in.bound > 0) of_row = fminf(of_row, in.bound);
        }
#pragma unroll
        for (int p = 0; p < THREAD_VECS; p++) {
            float s = in.scale;
            if (SCHEME == INT8_TOKEN) s = of_row / 127;
            if (SCHEME == E4M3_TOKEN) s = fmaxf(of_row / 448, 1.0f / (448 * 512));
            if (SCHEME == E4M3_GROUP) s = e4m3_group_scale(largest[p]);
            if (SCHEME == NVFP4) {
                block_scale[p] = to_e4m3x2(warp_reduce<1, 1>(largest[p], Max{}) / 6 / s, 0);
                s *= widen<E4M3>(block_scale[p]);
            }
            if (POWER_OF_TWO) s = round_up_to_power_of_two(s);
            scale[p] = s;
        }
    }

    INLINE void quantize(const mr_prologue_arguments &in, RowScratch &scratch)
    {
        choose_scales(in, scratch);
#pragma unroll
        for (int p = 0; p < THREAD_VECS; p++) {
            bool positive = SCHEME == E4M3_TOKEN || SCHEME == E4M3_GROUP || scale[p] > 0;
            float s = scale[p], inverse = __frcp_rn(s);
#pragma unroll
            for (float &value : x[p]) {
                value = positive ? divide(value, s, inverse) : 0;
                if (SCHEME == NVFP4) value = from_e2m1(to_e2m1(value));
                if (SCHEME == INT8_STATIC || SCHEME == INT8_TOKEN)
                    value = fminf(fmaxf(rintf(value) + in.zero, -128), 127) - in.zero;
            }
        }
    }
};
