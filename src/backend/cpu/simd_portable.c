/* The vector loops for any processor, in whatever 128-bit instructions the compiler finds. */
#define TARGET
#define LANES 4
#define BLOCK_TOKENS 3
#include "backend/cpu/simd.h"

INLINE floats load_bf16(const uint8_t *bytes)
{
    uint16_t __attribute__((vector_size(2 * LANES))) codes;
    memcpy(&codes, bytes, sizeof codes);
    typedef uint32_t words __attribute__((vector_size(4 * LANES)));
    return (floats)(__builtin_convertvector(codes, words) << 16);
}

INLINE floats load_f16(const uint8_t *bytes)
{
    float values[LANES];
    mr_widen(values, bytes, MR_F16, LANES);
    return load(values);
}

INLINE ints load_bytes(const uint8_t *bytes)
{
    return (ints){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE floats look_up_nibbles(const float table[16], const uint8_t *bytes)
{
    return (floats){table[bytes[0] & 15], table[bytes[0] >> 4], table[bytes[1] & 15],
                    table[bytes[1] >> 4]};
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
    static const mr_cpu_kernels KERNELS = {"portable", multiply, read_stored_row, exponentiate,
                                           blend};
    return &KERNELS;
}
