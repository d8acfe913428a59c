/* The vector loops for AVX2 with FMA: 16 registers hold 12 sums, 3 inputs and the weights. */
#include "backend/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define BLOCK_TOKENS 3
#include "backend/cpu/simd_gemv.h"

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

INLINE ints load_nibbles(const uint8_t *bytes)
{
    int32_t word;
    memcpy(&word, bytes, sizeof word);
    return word >> (ints){0, 4, 8, 12, 16, 20, 24, 28};
}

INLINE floats from_f16(shorts codes)
{
    return _mm256_cvtph_ps((__m128i)codes);
}

INLINE floats look_up(const float table[16], ints nibbles)
{
    /* A permutation reads three bits of each index, and a blend reads the top one. */
    __m256i indices = (__m256i)nibbles;
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), indices),
                            _mm256_permutevar8x32_ps(load(table + 8), indices),
                            (floats)_mm256_slli_epi32(indices, 28));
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
    static const mr_cpu_kernels KERNELS = {"AVX2", multiply,     read_stored_row,
                                           gemv,   exponentiate, blend};
    /* Every processor with both of these has F16C. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &KERNELS;
#endif
    return NULL;
}
