/* The vector loops for AVX2 with FMA: 16 registers hold 12 sums, 3 inputs and the weights. */
#include "backend/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define BLOCK_TOKENS 3
#include "backend/cpu/simd_quantized.h"

INLINE shorts load_signed_bytes(const uint8_t *bytes)
{
    return (shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64((const void *)bytes));
}

INLINE ints widen(shorts values)
{
    return (ints)_mm256_cvtepi16_epi32((__m128i)values);
}

INLINE ints load_bytes(const uint8_t *bytes, bool is_signed)
{
    __m128i values = _mm_loadl_epi64((const void *)bytes);
    return (ints)(is_signed ? _mm256_cvtepi8_epi32(values) : _mm256_cvtepu8_epi32(values));
}

/* Every lane gets the same window of bytes. If that is wider than a lane, the lane shuffles the two
 * bytes that hold its element. */
INLINE ints load_packed(const uint8_t *step, int bits, int index)
{
    int size = bits <= 4 ? 4 : 8, first = bits * index, start = MR_MIN(first, 4 * bits - size);
    ints bit = (ints){0, 1, 2, 3, 4, 5, 6, 7} * bits + 8 * (first - start);
    const void *from = step + start;
    if (size == 4) return (ints)_mm256_broadcastd_epi32(_mm_loadu_si32(from)) >> bit;
    __m256i window = _mm256_broadcastq_epi64(_mm_loadl_epi64(from));
    return (ints)_mm256_shuffle_epi8(window, (__m256i)((bit >> 3) * 0x101 + 0x100)) >> (bit & 7);
}

INLINE floats from_low_bits(ints values, int bits)
{
    return to_floats(values & ((1 << bits) - 1));
}

/* It reads three bits of each index. */
INLINE floats permute(floats values, ints lanes)
{
    return _mm256_permutevar8x32_ps(values, (__m256i)lanes);
}

INLINE floats from_f16(shorts codes)
{
    return _mm256_cvtph_ps((__m128i)codes);
}

INLINE floats look_up(const float table[16], ints nibbles)
{
    return _mm256_blendv_ps(permute(load(table), nibbles), permute(load(table + 8), nibbles),
                            (floats)_mm256_slli_epi32((__m256i)nibbles, 28));
}

INLINE floats multiply_add(floats a, floats b, floats c)
{
    return _mm256_fmadd_ps(a, b, c);
}

INLINE row_sums add_lanes(const floats vectors[BLOCK_ROWS])
{
    floats abcd = _mm256_hadd_ps(_mm256_hadd_ps(vectors[0], vectors[1]),
                                 _mm256_hadd_ps(vectors[2], vectors[3]));
    return _mm256_castps256_ps128(abcd) + _mm256_extractf128_ps(abcd, 1);
}
#endif

const mr_cpu_kernels *mr_cpu_avx2_kernels(void)
{
#ifdef __x86_64__
    static const mr_cpu_kernels KERNELS = {"AVX2", multiply, read_stored_rows, gemv, exponentiate,
                                           blend,  swiglu};
    /* Every processor with both of these has F16C. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &KERNELS;
#endif
    return NULL;
}
