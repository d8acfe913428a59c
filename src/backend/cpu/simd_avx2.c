/* The vector loops for AVX2 with FMA: 16 registers hold 12 sums, 3 inputs and the weights. */
#include "backend/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define BLOCK_TOKENS 3
#include "backend/cpu/simd.h"

INLINE floats load_bf16(const uint8_t *bytes)
{
    return (floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)bytes)),
                                     16);
}

INLINE floats load_f16(const uint8_t *bytes)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)bytes));
}

INLINE ints load_bytes(const uint8_t *bytes)
{
    return (ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)bytes));
}

INLINE floats look_up_nibbles(const float table[16], const uint8_t *bytes)
{
    int32_t word;
    memcpy(&word, bytes, sizeof word);
    /* A permutation reads three bits of each index, and a blend reads the top one. */
    __m256i indices = (__m256i)(word >> (ints){0, 4, 8, 12, 16, 20, 24, 28});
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
    static const mr_cpu_kernels KERNELS = {"AVX2", multiply, read_stored_row, exponentiate, blend};
    /* Every processor with both of these has F16C. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return &KERNELS;
#endif
    return NULL;
}
