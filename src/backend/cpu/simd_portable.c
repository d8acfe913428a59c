/* The vector loops for any processor, in whatever 128-bit instructions the compiler finds. */
#define TARGET
#define LANES 4
#define BLOCK_TOKENS 3
#include "backend/cpu/simd_quantized.h"

INLINE shorts load_signed_bytes(const uint8_t *bytes)
{
    int8_t __attribute__((vector_size(LANES))) values;
    memcpy(&values, bytes, sizeof values);
    return __builtin_convertvector(values, shorts);
}

INLINE ints widen(shorts values)
{
    return __builtin_convertvector(values, ints);
}

INLINE ints load_bytes(const uint8_t *bytes, bool is_signed)
{
    return widen(load_signed_bytes(bytes)) & (is_signed ? -1 : 0xFF);
}

INLINE ints load_packed(const uint8_t *step, int bits, int index)
{
    ints values;
    unrolled_for (int i = 0; i < LANES; i++)
        values[i] = mr_packed_element(step, bits, LANES * index + i);
    return values;
}

INLINE floats from_low_bits(ints values, int bits)
{
    return to_floats(values & ((1 << bits) - 1));
}

INLINE floats permute(floats values, ints lanes)
{
    return (floats){values[lanes[0]], values[lanes[1]], values[lanes[2]], values[lanes[3]]};
}

INLINE floats from_f16(shorts codes)
{
    ints fields = widen(codes) & 0x7FFF, sign = widen(codes) & INT32_MIN;
    ints exponent = (fields >= 0x7C00) & 0x7F800000; /* of infinity and NaN */
    floats normal = (floats)(((fields << 13) + ((127 - 15) << 23)) | exponent);
    return (floats)((ints)pick(fields < 0x400, to_floats(fields) * 0x1p-24f, normal) | sign);
}

INLINE floats look_up(const float table[16], ints nibbles)
{
    nibbles &= 15;
    return (floats){table[nibbles[0]], table[nibbles[1]], table[nibbles[2]], table[nibbles[3]]};
}

INLINE floats multiply_add(floats a, floats b, floats c)
{
#ifdef FP_FAST_FMAF
    unrolled_for (int i = 0; i < LANES; i++) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}

INLINE row_sums add_lanes(const floats vectors[BLOCK_ROWS])
{
    row_sums sums = {0};
    unrolled_for (int r = 0; r < BLOCK_ROWS; r++)
        sums[r] = (vectors[r][0] + vectors[r][2]) + (vectors[r][1] + vectors[r][3]);
    return sums;
}

const mr_cpu_kernels *mr_cpu_portable_kernels(void)
{
    static const mr_cpu_kernels KERNELS = {
        "portable", multiply, read_stored_rows, gemv, exponentiate, blend, swiglu};
    return &KERNELS;
}
