/* The loops of kernels.h, written once with GCC's vector extensions. The file of an instruction set
 * defines these, includes simd_quantized.h, and then supplies the primitives that are declared
 * below:
 *
 *   TARGET        the attribute that lets a function use the set
 *   LANES         floats in a vector
 *   BLOCK_TOKENS  the GEMM keeps BLOCK_ROWS times so many sums in registers */
#pragma once

#include <math.h>

#include "backend/cpu/kernels.h"

#define INLINE TARGET __attribute__((always_inline)) static inline
#define unrolled_for _Pragma("GCC unroll 8") for

enum { BLOCK_ROWS = 4 };

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(2 * LANES)));
typedef float row_sums __attribute__((vector_size(4 * BLOCK_ROWS)));

/* Loads fill a vector, and need no alignment. */
INLINE shorts load_signed_bytes(const uint8_t *bytes);
INLINE ints load_bytes(const uint8_t *bytes, bool is_signed);
INLINE ints widen(shorts values);
INLINE floats from_f16(shorts codes);
INLINE floats from_low_bits(ints values, int bits); /* of unsigned integers, up to 6 */
INLINE floats look_up(const float table[16], ints nibbles);
INLINE floats permute(floats values, ints lanes);
INLINE floats multiply_add(floats a, floats b, floats c);
INLINE row_sums add_lanes(const floats vectors[BLOCK_ROWS]); /* each in the same order */

/* ---- Vectors --------------------------------------------------------------------------------- */

INLINE floats splat(float value)
{
    return value - (floats){0};
}

INLINE floats load(const void *from)
{
    floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE shorts load_shorts(const void *from)
{
    shorts vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE void store(float *to, floats vector)
{
    memcpy(to, &vector, sizeof vector);
}

INLINE floats pick(ints condition, floats yes, floats no)
{
    return (floats)((condition & (ints)yes) | (~condition & (ints)no));
}

/* ---- Elements -------------------------------------------------------------------------------- */

INLINE floats to_floats(ints values)
{
    return __builtin_convertvector(values, floats);
}

/* Moved into an f16's fields, an E4M3 code has 2^-8 of its value, even if it is subnormal. The top
 * bit of the exponent becomes the carry out of the code's seven, which only a NaN has. */
INLINE floats small_e4m3(const uint8_t *bytes)
{
    shorts fields = load_signed_bytes(bytes) * 128;
    return from_f16(fields ^ ((fields + 0x80) & 0x4000));
}

/* What a vector of elements of 8 bits or more stands for. */
INLINE floats decode(const uint8_t *bytes, mr_code code)
{
    switch (code) {
    case MR_CODE_F32: return load(bytes);
    case MR_CODE_BF16: return (floats)(widen(load_shorts(bytes)) * 0x10000);
    case MR_CODE_F16: return from_f16(load_shorts(bytes));
    case MR_CODE_E4M3: return small_e4m3(bytes) * 256.0f;
    case MR_CODE_E5M2: return from_f16(load_signed_bytes(bytes) * 256);
    default: return to_floats(load_bytes(bytes, code == MR_CODE_INT8));
    }
}

/* The same for fewer elements than a vector holds, with zero bits after them. */
INLINE floats decode_few(const uint8_t *bytes, mr_code code, size_t count)
{
    uint8_t padded[sizeof(floats)] = {0};
    memcpy(padded, bytes, mr_code_bytes(code, count));
    return decode(padded, code);
}

/* ---- GEMM ------------------------------------------------------------------------------------ */

/* BLOCK_ROWS rows by n_tokens tokens. Every sum has a vector to itself and takes the columns in one
 * order, whatever the shape of its block: that is why batching changes no bit. */
INLINE void multiply_block(const mr_cpu_gemm *p, mr_code code, int32_t row, int32_t token,
                           int n_tokens, bool prefetches)
{
    size_t width = p->n_columns, whole = width - width % LANES, size = mr_code_bits(code) / 8;
    const float *x = p->x + token * width;
    const uint8_t *w[BLOCK_ROWS]; /* past the end, the last row again */
    unrolled_for (int r = 0; r < BLOCK_ROWS; r++)
        w[r] = (const uint8_t *)p->w + MR_MIN(row + r, p->n_rows - 1) * width * size;

    /* The ragged end goes first, while there are no sums to save around its copies. */
    floats w_end[BLOCK_ROWS], x_end[BLOCK_TOKENS], sums[BLOCK_TOKENS][BLOCK_ROWS];
    if (whole < width) {
        for (int r = 0; r < BLOCK_ROWS; r++)
            w_end[r] = decode_few(w[r] + whole * size, code, width - whole);
        for (int t = 0; t < n_tokens; t++)
            x_end[t] =
                decode_few((const uint8_t *)(x + t * width + whole), MR_CODE_F32, width - whole);
    }
    unrolled_for (int t = 0; t < n_tokens; t++)
        unrolled_for (int r = 0; r < BLOCK_ROWS; r++)
            sums[t][r] = whole < width ? w_end[r] * x_end[t] : splat(0);

    /* The processor's prefetcher loses track of four short rows read side by side, so the next
     * block is asked for here, in order of address. A prefetch past the end is harmless, but in
     * every block of tokens it would cost a tenth of the time. */
    uintptr_t next_block = (uintptr_t)w[0] + BLOCK_ROWS * width * size;
    for (size_t c = 0; c < whole; c += LANES) {
        unrolled_for (size_t at = 0; at < BLOCK_ROWS * size * LANES; at += 64)
            if (prefetches)
                __builtin_prefetch((const void *)(next_block + BLOCK_ROWS * size * c + at));
        floats inputs[BLOCK_TOKENS];
        unrolled_for (int t = 0; t < n_tokens; t++) inputs[t] = load(x + t * width + c);
        unrolled_for (int r = 0; r < BLOCK_ROWS; r++) {
            floats weights = decode(w[r] + c * size, code);
            unrolled_for (int t = 0; t < n_tokens; t++)
                sums[t][r] = multiply_add(weights, inputs[t], sums[t][r]);
        }
    }

    unrolled_for (int t = 0; t < n_tokens; t++) {
        row_sums totals = add_lanes(sums[t]);
        float *y = p->y + (token + t) * p->y_stride + row;
        if (p->n_rows - row >= BLOCK_ROWS)
            memcpy(y, &totals, sizeof totals);
        else
            for (int r = 0; r < p->n_rows - row; r++) y[r] = totals[r];
    }
}

INLINE void multiply_code(const mr_cpu_gemm *p, mr_code code)
{
    for (int32_t row = 0; row < p->n_rows; row += BLOCK_ROWS) {
        int32_t t = 0;
        for (; t + BLOCK_TOKENS <= p->n_tokens; t += BLOCK_TOKENS)
            if (t == 0 && row + BLOCK_ROWS < p->n_rows)
                multiply_block(p, code, row, t, BLOCK_TOKENS, true);
            else
                multiply_block(p, code, row, t, BLOCK_TOKENS, false);
        for (; t + 2 <= p->n_tokens; t += 2) multiply_block(p, code, row, t, 2, true);
        if (t < p->n_tokens) multiply_block(p, code, row, t, 1, true);
    }
}

TARGET static void multiply(const mr_cpu_gemm *gemm)
{
    const mr_cpu_gemm p = *gemm; /* a copy, which stores to y cannot touch */
    switch (p.type) {
    case MR_BF16: multiply_code(&p, MR_CODE_BF16); break;
    case MR_F16: multiply_code(&p, MR_CODE_F16); break;
    default: multiply_code(&p, MR_CODE_F32); break;
    }
}

/* ---- Softmax and SwiGLU ---------------------------------------------------------------------- */

/* exp(x) for x <= 0, as 2^n exp(r) with |r| <= log(2) / 2. There the series up to r^7 is as exact
 * as a float. Results that would be subnormal are zero. */
INLINE floats exponential(floats x)
{
    const float log2_e = 1.44269504f, ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    floats shifted = multiply_add(x, splat(log2_e), splat(rounder)), n = shifted - rounder;
    floats r = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));

    static const float TERMS[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    floats series = splat(1.0f / 5040);
    unrolled_for (int i = 0; i < 7; i++) series = multiply_add(series, r, splat(TERMS[i]));
    floats power = (floats)((((ints)shifted + 127) & 0xFF) << 23);
    return pick(x < -87.0f, splat(0), series * power);
}

TARGET static float exponentiate(float *largest, float *values, int32_t count)
{
    int32_t whole = count - count % LANES;
    floats end = splat(-INFINITY);
    for (int32_t i = whole; i < count; i++) end[i - whole] = values[i];

    floats tops = end;
    for (int32_t i = 0; i < whole; i += LANES)
        tops = pick(load(values + i) > tops, load(values + i), tops);
    float top = *largest;
    for (int i = 0; i < LANES; i++) top = MR_MAX(tops[i], top);
    *largest = top;

    floats sums[BLOCK_ROWS] = {exponential(end - top)};
    for (int32_t i = whole; i < count; i++) values[i] = sums[0][i - whole];
    for (int32_t i = 0; i < whole; i += LANES) {
        floats powers = exponential(load(values + i) - top);
        store(values + i, powers);
        sums[0] += powers;
    }
    return add_lanes(sums)[0];
}

/* x sigmoid(x), with an exponent that is never positive. */
INLINE floats silu(floats x)
{
    floats power = exponential(pick(x < 0, x, -x));
    return x * pick(x < 0, power, splat(1)) / (1 + power);
}

TARGET static void swiglu(float *gates, const float *ups, int32_t count)
{
    int32_t i = 0;
    for (; i + LANES <= count; i += LANES) store(gates + i, silu(load(gates + i)) * load(ups + i));
    if (i == count) return;
    floats end = silu(decode_few((const uint8_t *)(gates + i), MR_CODE_F32, count - i));
    for (int lane = 0; i < count; i++, lane++) gates[i] = end[lane] * ups[i];
}

enum { MOST_BLENDED = 8 }; /* vectors: enough independent sums to keep two adders busy */

INLINE void blend_vectors(float *sum, float keep, const float *probabilities, const float *rows,
                          int32_t n_rows, size_t stride, int n_vectors)
{
    floats sums[MOST_BLENDED];
    unrolled_for (int v = 0; v < n_vectors; v++) sums[v] = load(sum + v * LANES) * keep;
    for (int32_t r = 0; r < n_rows; r++)
        unrolled_for (int v = 0; v < n_vectors; v++)
            sums[v] =
                multiply_add(splat(probabilities[r]), load(rows + r * stride + v * LANES), sums[v]);
    unrolled_for (int v = 0; v < n_vectors; v++) store(sum + v * LANES, sums[v]);
}

TARGET static void blend(float *sum, float keep, const float *probabilities, const float *rows,
                         int32_t n_rows, int32_t n_columns)
{
    int32_t c = 0;
    unrolled_for (int n = MOST_BLENDED; n > 0; n /= 2)
        for (; c + n * LANES <= n_columns; c += n * LANES)
            blend_vectors(sum + c, keep, probabilities, rows + c, n_rows, n_columns, n);
    for (; c < n_columns; c++) {
        sum[c] *= keep;
        for (int32_t r = 0; r < n_rows; r++) sum[c] += probabilities[r] * rows[r * n_columns + c];
    }
}
