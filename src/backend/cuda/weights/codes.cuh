/* Fast dequantisation in registers: from a vector of 8 codes to four 16-bit pairs for the tensor
 * cores. A new code needs its cases here and one in element() of weights.cuh; then every GEMM
 * kernel supports it.
 *
 * Layout   Masks extract two codes that lie 16 bits apart in a word, so the values come out
 *          permuted, in the *code order*. A dot product does not mind, as long as x is permuted
 *          alike. Where x cannot be, to_natural_order() undoes the permutation. */
#pragma once

#include "backend/cuda/weights/weights.cuh"

constexpr bool FP8_CODE = CODE == CODE_E4M3 || CODE == CODE_E5M2;
constexpr Type FP8_TYPE = CODE == CODE_E4M3 ? E4M3 : E5M2;

/* The code order, as the SPAN of regroup_pairs(). */
constexpr int PAIR_SPAN = CODE == PLAIN || CODE == TABLE4 ? 1 : 16 / VEC_BITS;

INLINE u32 word_of(uint4 v, int i)
{
    return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

INLINE uint4 to_code_order(uint4 v)
{
    return regroup_pairs<PAIR_SPAN>(v);
}

INLINE uint4 to_natural_order(uint4 v)
{
    if (PAIR_SPAN < 4) return to_code_order(v);
    return {low_halves(v.x, v.y), low_halves(v.z, v.w), high_halves(v.x, v.y),
            high_halves(v.z, v.w)};
}

/* (word & mask) | bits as one lop3, which the compiler does not emit when both are constants. */
INLINE u32 mask_and_set(u32 word, u32 mask, u32 bits)
{
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
}

/* The magic-number conversion from integers: INTEGER_BASE is the 16-bit float whose last mantissa
 * bit is worth 1, so setting its low bits to n gives INTEGER_BASE + n. */
constexpr int INTEGER_BITS = 15 - EXPONENT_BITS<ACTIVATION>;
constexpr float INTEGER_BASE = 1 << INTEGER_BITS;
constexpr u32 INTEGER_PAIR = PAIR_POWER<ACTIVATION, INTEGER_BITS>;

INLINE u32 twice(float value)
{
    return pair<ACTIVATION>(value, value);
}

/* Converts the integers in bytes 0 and 2 of `word`, less `zero`. bf16's mantissa has room for only
 * 7 bits, so there the top bit selects what is subtracted. */
INLINE u32 pair_from_integer_bytes(u32 word, float zero)
{
    if (ACTIVATION == F16) {
        u32 biased =
            mask_and_set(CODE == INT8 ? word ^ 0x80808080 : word, 0x00FF00FF, INTEGER_PAIR);
        return pair_subtract<F16>(biased, twice(INTEGER_BASE + (CODE == INT8 ? 128 : zero)));
    }
    u32 centred =
        pair_subtract<BF16>(mask_and_set(word, 0x007F007F, INTEGER_PAIR),
                            mask_and_set(CODE == INT8 ? word : ~word, 0x00800080, INTEGER_PAIR));
    bool shifted = CODE == UINT8 && (ZEROS || ZERO != 128);
    return shifted ? pair_subtract<BF16>(centred, twice(zero - 128)) : centred;
}

/* Joins UINT6's planes into bytes, and gives the four pairs in the code order, each with `bits`
 * set. The first lop3 is a bitwise select, and the second drops what that has left above the code.
 */
INLINE uint4 pairs_from_planes(CodeVec vec, u32 bits)
{
    constexpr u32 MASK = 0x00010001 * ((16 << HIGH_BITS) - 1);
    auto join = [](u32 low, u32 high) {
        asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(low) : "r"(high), "r"(0x0F0F0F0F));
        return low;
    };
    u32 even = join(vec.words[0], vec.high << 4), odd = join(vec.words[0] >> 4, vec.high);
    return {mask_and_set(even, MASK, bits), mask_and_set(odd, MASK, bits),
            mask_and_set(even >> 8, MASK, bits), mask_and_set(odd >> 8, MASK, bits)};
}

/* pair_from_e2m1<N>() converts nibbles N and N + 4 to a pair that is too small by 2^E2M1_SHIFT. In
 * bf16, one integer multiplication makes two shifted copies of each nibble: one puts its sign on
 * the float's sign, and the other its three value bits across the end of the exponent. */
constexpr int E2M1_SHIFT = EXPONENT_BIAS<ACTIVATION> - 1;

template <int N> INLINE u32 pair_from_e2m1(u32 word)
{
    constexpr int AT = INTEGER_BITS - 1, SKEW = N % 2 * 4;
    u32 nibbles = (N < 2 ? word : word >> 8) & 0x000F000F << SKEW;
    if (ACTIVATION == F16) /* here the two copies would overlap in one bit */
        return (nibbles << (12 - SKEW) & 0x80008000) | (nibbles << (AT - SKEW) & 0x00070007 << AT);
    return nibbles * ((1 << 12 | 1 << AT) >> SKEW) & (0x80008000 | 0x00070007 << AT);
}

INLINE u32 permute_bytes(u32 a, u32 b, u32 selectors)
{
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selectors));
    return a;
}

/* Looks up four codes with prmt. The table is a plane of low bytes and a plane of high bytes. One
 * prmt looks up four codes among 8 entries, and another selects between the table's halves. */
INLINE uint2 pairs_from_table(u32 indices, u32 halves)
{
    constexpr u32 PLANES[] = {TABLE_PLANES};
    u32 low = permute_bytes(permute_bytes(PLANES[0], PLANES[1], indices),
                            permute_bytes(PLANES[2], PLANES[3], indices), halves);
    u32 high = permute_bytes(permute_bytes(PLANES[4], PLANES[5], indices),
                             permute_bytes(PLANES[6], PLANES[7], indices), halves);
    return {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
}

template <class F> INLINE uint4 map_pairs(uint4 v, F change)
{
    return {change(v.x), change(v.y), change(v.z), change(v.w)};
}

INLINE uint4 small_e2m1_pairs(u32 word)
{
    return {pair_from_e2m1<0>(word), pair_from_e2m1<1>(word), pair_from_e2m1<2>(word),
            pair_from_e2m1<3>(word)};
}

INLINE uint4 e2m1_pairs_times(u32 word, u32 factor)
{
    return map_pairs(small_e2m1_pairs(word),
                     [&](u32 v) { return pair_multiply<ACTIVATION>(v, factor); });
}

/* element - zero for 8 codes, in the code order. The result is exact, except that a table's entries
 * are rounded to 16 bits. */
INLINE uint4 decode(CodeVec vec, float zero)
{
    u32 first = vec.words[0], last = vec.words[VEC_WORDS - 1];
    if constexpr (CODE == PLAIN) return reinterpret_cast<const uint4 &>(vec.words);
    if (FP8_CODE)
        return map_pairs({first << 8, first, last << 8, last}, [](u32 word) {
            return pair_from_odd_bytes < ACTIVATION, CODE == CODE_E4M3 ? E4M3 : E5M2 > (word);
        });
    if (CODE == INT8 || CODE == UINT8)
        return map_pairs({first, first >> 8, last, last >> 8},
                         [&](u32 word) { return pair_from_integer_bytes(word, zero); });
    if (CODE == UINT6)
        return map_pairs(pairs_from_planes(vec, INTEGER_PAIR), [&](u32 biased) {
            return pair_subtract<ACTIVATION>(biased, twice(INTEGER_BASE + zero));
        });
    if (CODE == UINT4)
        return map_pairs({first, first >> 4, first >> 8, first >> 12}, [&](u32 word) {
            return pair_subtract<ACTIVATION>(mask_and_set(word, 0x000F000F, INTEGER_PAIR),
                                             twice(INTEGER_BASE + zero));
        });
    if (CODE == E2M1) return e2m1_pairs_times(first, PAIR_POWER<ACTIVATION, E2M1_SHIFT>);

    u32 indices = first & 0x77777777, halves = mask_and_set(first >> 1, 0x44444444, 0x32103210);
    uint2 front = pairs_from_table(indices, halves);
    uint2 back = pairs_from_table(__umulhi(indices, 1 << 16), __umulhi(halves, 1 << 16));
    return {front.x, front.y, back.x, back.y};
}

/* NVFP4 and MXFP4 fold their one-byte scale into the multiplication that E2M1 needs anyway. The
 * result is exact, but scale * 2^E2M1_SHIFT would overflow, so a factor of 2^DEFERRED_SHIFT is left
 * to the sums. For E8M0 that covers scales from 2^-92 to 2^41, which only bf16 can hold. */
constexpr bool FOLDED_SCALE = CODE == E2M1 && GROUP && !OFFSETS &&
                              (SCALE_TYPE == E4M3 || (SCALE_TYPE == E8M0 && ACTIVATION == BF16));
/* In bf16, a masked nibble of UINT4 reads as the subnormal q * 2^-133, and one FMA scales it. That
 * defers a factor in the same way. */
constexpr bool SUBNORMAL_NIBBLES = CODE == UINT4 && GROUP && ACTIVATION == BF16;
/* So does UINT6, if its zero point times the scale is exact. */
constexpr bool SUBNORMAL_PLANES =
    CODE == UINT6 && GROUP && ACTIVATION == BF16 && !ZEROS && !OFFSETS && (ZERO & ZERO - 1) == 0;
constexpr int DEFERRED_SHIFT = FOLDED_SCALE && SCALE_TYPE == E4M3                      ? 7
                               : FOLDED_SCALE || SUBNORMAL_NIBBLES || SUBNORMAL_PLANES ? 40
                                                                                       : 0;
constexpr float DEFERRED_SCALE = u64(1) << DEFERRED_SHIFT;

/* The pair of multipliers for the scales in bytes `first` and `second` of `codes`. */
INLINE u32 fold_scales(u32 codes, u32 first, u32 second)
{
    constexpr u32 POWER = PAIR_POWER<ACTIVATION, E2M1_SHIFT - DEFERRED_SHIFT>;
    if (SCALE_TYPE == E8M0)
        return pair_multiply<BF16>(permute_bytes(codes, 0, 0x4040 + first + 0x100 * second) << 7,
                                   POWER);
    /* Each byte is sign-extended to a half, so that one shift places both sign and value. */
    constexpr int SHIFT = 12 - EXPONENT_BITS<ACTIVATION>;
    u32 fields = permute_bytes(codes, 0, 0x8080 + 0x11 * first + 0x1100 * second) << SHIFT &
                 (0x80008000 | 0x007F007F << SHIFT);
    constexpr u32 REBIAS = PAIR_POWER<ACTIVATION, EXPONENT_BIAS<ACTIVATION> - EXPONENT_BIAS<E4M3>>;
    return pair_multiply<ACTIVATION>(pair_multiply<ACTIVATION>(fields, REBIAS), POWER);
}

/* Rounding a scale and an offset to 16 bits would leave errors of the size of a group's range, and
 * not of each weight. Where they must be rounded, the codes are first centred on their middle. */
constexpr bool RECENTRED = OFFSETS && !ZEROS && !ZERO && (CODE == UINT4 || CODE == UINT6) &&
                           (SUPER_GROUP || SCALE_TYPE != ACTIVATION);

INLINE ScaleGroup recentre(ScaleGroup group)
{
    if (!RECENTRED) return group;
    group.zero = 1 << (BITS + HIGH_BITS - 1);
    group.offset = fmaf(group.zero, group.scale, group.offset);
    return group;
}

/* q * 2^-133 * factor + addend for 8 nibbles. Odd ones are not shifted, and so start 16 times too
 * large. */
INLINE uint4 fma_nibbles(u32 word, float factor, float addend)
{
    return map_pairs({0, 1, 2, 3}, [&](u32 i) {
        u32 nibbles = word >> i / 2 * 8 & 0x000F000F << i % 2 * 4;
        return pair_fma<BF16>(nibbles, twice(i % 2 ? factor / 16 : factor), twice(addend));
    });
}

/* (q - zero) / 64, exactly. */
INLINE uint4 centre_nibbles(u32 word, float zero)
{
    return fma_nibbles(word, 0x1p127f, zero / -64);
}

/* The zero point is folded into the FMA only if its product with the scale is exact, and otherwise
 * subtracted first. */
INLINE uint4 scale_nibbles(u32 word, const ScaleGroup &group)
{
    constexpr bool ONE_FMA = !ZEROS && (ZERO & ZERO - 1) == 0 && !(ZERO && OFFSETS) && !RECENTRED;
    const float scale = group.scale / DEFERRED_SCALE, offset = group.offset / DEFERRED_SCALE;
    if (ONE_FMA) return fma_nibbles(word, group.scale * 0x1p93f, ZERO ? -ZERO * scale : offset);
    return map_pairs(centre_nibbles(word, group.zero),
                     [&](u32 v) { return pair_fma<BF16>(v, twice(64 * scale), twice(offset)); });
}

/* `factor` is a pair of scale * 2^93. The zero point is written as a negative subnormal. */
INLINE uint4 scale_planes(CodeVec vec, u32 factor)
{
    u32 addend = pair_multiply<BF16>(factor, 0x00010001u * (0x8000 | ZERO));
    return map_pairs(pairs_from_planes(vec, 0),
                     [&](u32 v) { return pair_fma<BF16>(v, factor, addend); });
}

/* Dequantises 8 codes with their group's zero point, scale and offset. The values are rounded to 16
 * bits, in the code order, and too small by DEFERRED_SCALE. */
INLINE uint4 decode_scaled(CodeVec vec, const ScaleGroup &stored)
{
    const ScaleGroup group = recentre(stored);
    if (FOLDED_SCALE) return e2m1_pairs_times(vec.words[0], fold_scales(group.scale_code, 0, 0));
    if (SUBNORMAL_NIBBLES) return scale_nibbles(vec.words[0], group);
    if (SUBNORMAL_PLANES) return scale_planes(vec, twice(group.scale * 0x1p93f));
    uint4 pairs = decode(vec, group.zero);
    if (!GROUP) return pairs;
    u32 scale = twice(group.scale), offset = twice(group.offset);
    return map_pairs(pairs, [&](u32 v) { return pair_fma<ACTIVATION>(v, scale, offset); });
}

/* decode_scaled() in two steps, for RECENTRED codes, so that lanes can share the first. That gives
 * the group's rounded scale and offset as a pair. */
INLINE u32 round_group(const ScaleGroup &stored)
{
    const ScaleGroup group = recentre(stored);
    return pair<ACTIVATION>(group.scale * ((SUBNORMAL_NIBBLES ? 64 : 1) / DEFERRED_SCALE),
                            group.offset / DEFERRED_SCALE);
}

INLINE uint4 decode_recentred(CodeVec vec, u32 rounded)
{
    constexpr float MIDDLE = 1 << (BITS + HIGH_BITS - 1);
    uint4 centred = SUBNORMAL_NIBBLES ? centre_nibbles(vec.words[0], MIDDLE) : decode(vec, MIDDLE);
    return map_pairs(centred, [&](u32 v) {
        return pair_fma<ACTIVATION>(v, broadcast_half<false>(rounded),
                                    broadcast_half<true>(rounded));
    });
}

/* Raw decoding, for the GEMV. Subnormal floats are evenly spaced, and tensor cores take them at
 * full speed. So once a code's bits are moved to where a float's would be, they read as its element
 * times 2^-RAW_SHIFT, with no arithmetic. INT8 comes out 128 too high. */
constexpr int RAW_SHIFT = CODE == PLAIN || CODE == TABLE4 ? 0
                          : FP8_CODE     ? EXPONENT_BIAS<ACTIVATION> - EXPONENT_BIAS<FP8_TYPE>
                          : CODE == E2M1 ? E2M1_SHIFT
                                         : EXPONENT_BIAS<ACTIVATION> - 1 + INTEGER_BITS;

/* decode_raw() leaves the odd nibbles of UINT4 unshifted. They make the last two pairs, which are
 * too large by this factor. */
constexpr float RAW_BACK_SCALE = CODE == UINT4 ? 16 : 1;

/* Permutes 8 values of x into the order in which decode_raw() gives the weights. */
INLINE uint4 to_raw_order(uint4 v)
{
    if (BITS == 8) return v;
    v = to_code_order(v);
    return CODE == UINT4 ? uint4{v.x, v.z, v.y, v.w} : v;
}

INLINE uint4 decode_raw(CodeVec vec)
{
    u32 first = vec.words[0], last = vec.words[VEC_WORDS - 1];
    if (CODE == UINT4)
        return {first & 0x000F000F, first >> 8 & 0x000F000F, first & 0x00F000F0,
                first >> 8 & 0x00F000F0};
    if (CODE == UINT6) return pairs_from_planes(vec, 0);
    if (CODE == E2M1) return small_e2m1_pairs(first);
    if (BITS != 8) return decode(vec, 0);

    if (CODE == INT8) first ^= 0x80808080, last ^= 0x80808080;
    /* Each byte goes to the low end of a half. FP8 extends its sign, so one shift places both. */
    constexpr u32 FRONT = FP8_CODE ? 0x9180 : 0x4140, BACK = FP8_CODE ? 0xB3A2 : 0x4342;
    constexpr int SHIFT = 8 - EXPONENT_BITS<ACTIVATION> + EXPONENT_BITS<FP8_TYPE>;
    uint4 halves = {permute_bytes(first, 0, FRONT), permute_bytes(first, 0, BACK),
                    permute_bytes(last, 0, FRONT), permute_bytes(last, 0, BACK)};
    if (!FP8_CODE) return halves;
    return map_pairs(halves, [](u32 v) { return v << SHIFT & (0x80008000 | 0x007F007F << SHIFT); });
}
