/* The vector loops for AVX-512: 32 registers hold 24 sums, 6 inputs and the weights. */
#include "backend/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl")))
#define LANES 16
#define BLOCK_TOKENS 6
#include "backend/cpu/simd_quantized.h"

INLINE shorts load_signed_bytes(const uint8_t *bytes)
{
    return (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)bytes));
}

INLINE ints widen(shorts values)
{
    return (ints)_mm512_cvtepi16_epi32((__m256i)values);
}

INLINE ints load_bytes(const uint8_t *bytes, bool is_signed)
{
    __m128i values = _mm_loadu_si128((const void *)bytes);
    return (ints)(is_signed ? _mm512_cvtepi8_epi32(values) : _mm512_cvtepu8_epi32(values));
}

/* Every lane gets the same window of bytes, and shuffles the two that hold its element. */
INLINE ints load_packed(const uint8_t *step, int bits, int index)
{
    int size = bits == 2 ? 4 : bits <= 4 ? 8 : 16, first = 2 * bits * index;
    int start = MR_MIN(first, 4 * bits - size);
    ints bit =
        (ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * bits + 8 * (first - start);
    const void *from = step + start;
    if (size == 4) return (ints)_mm512_broadcastd_epi32(_mm_loadu_si32(from)) >> bit;
    __m512i window = size == 8 ? _mm512_broadcastq_epi64(_mm_loadl_epi64(from))
                               : _mm512_broadcast_i32x4(_mm_loadu_si128(from));
    return (ints)_mm512_shuffle_epi8(window, (__m512i)((bit >> 3) * 0x101 + 0x100)) >> (bit & 7);
}

/* A permutation does the work of a mask and a conversion. */
INLINE floats from_low_bits(ints values, int bits)
{
    ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    int mask = (1 << bits) - 1;
    if (bits != 5) return to_floats(values & mask);
    return _mm512_permutex2var_ps(to_floats(lanes), (__m512i)values, to_floats(lanes + 16));
}

/* It reads four bits of each index. */
INLINE floats permute(floats values, ints lanes)
{
    return _mm512_permutexvar_ps((__m512i)lanes, values);
}

INLINE floats from_f16(shorts codes)
{
    return _mm512_cvtph_ps((__m256i)codes);
}

INLINE floats look_up(const float table[16], ints nibbles)
{
    return permute(load(table), nibbles);
}

INLINE floats multiply_add(floats a, floats b, floats c)
{
    return _mm512_fmadd_ps(a, b, c);
}

INLINE row_sums add_lanes(const floats vectors[BLOCK_ROWS])
{
    const floats *v = vectors;
    floats ab = _mm512_unpacklo_ps(v[0], v[1]) + _mm512_unpackhi_ps(v[0], v[1]);
    floats cd = _mm512_unpacklo_ps(v[2], v[3]) + _mm512_unpackhi_ps(v[2], v[3]);
    floats abcd = _mm512_shuffle_ps(ab, cd, _MM_SHUFFLE(1, 0, 1, 0)) +
                  _mm512_shuffle_ps(ab, cd, _MM_SHUFFLE(3, 2, 3, 2));
    __m256 half = _mm512_castps512_ps256(abcd) + (__m256)_mm512_extractf64x4_pd((__m512d)abcd, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}
#endif

const mr_cpu_kernels *mr_cpu_avx512_kernels(void)
{
#ifdef __x86_64__
    static const mr_cpu_kernels KERNELS = {
        "AVX-512", multiply, read_stored_rows, gemv, exponentiate, blend, swiglu};
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) return &KERNELS;
#endif
    return NULL;
}
