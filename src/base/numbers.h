/* Conversions between f32 and the narrow float formats, and hashing. Narrowing rounds to nearest,
 * ties to even; the 8- and 4-bit floats saturate. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* These evaluate their arguments more than once. */
#define MR_MIN(a, b) ((a) < (b) ? (a) : (b))
#define MR_MAX(a, b) ((a) > (b) ? (a) : (b))
#define MR_DIVIDE_UP(a, b) (((a) + (b)-1) / (b))
#define MR_ROUND_UP(a, b) (MR_DIVIDE_UP(a, b) * (b))

#define MR_E4M3_MAX 448.0f
#define MR_E5M2_MAX 57344.0f
#define MR_E2M1_MAX 6.0f

/* The float types that arrays are stored in. E4M3 and E5M2 are FP8; E8M0 is MX's exponent-only
 * scale. */
typedef enum mr_float_type { MR_F32, MR_BF16, MR_F16, MR_E4M3, MR_E5M2, MR_E8M0 } mr_float_type;

static inline size_t mr_float_size(mr_float_type type)
{
    return type == MR_F32 ? 4 : type == MR_BF16 || type == MR_F16 ? 2 : 1;
}

const char *mr_float_name(mr_float_type type); /* "f32", "bf16", ... */

static inline float mr_f32_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t mr_f32_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float mr_from_bf16(uint16_t code)
{
    return mr_f32_from_bits((uint32_t)code << 16);
}

static inline uint16_t mr_to_bf16(float value)
{
    uint32_t bits = mr_f32_bits(value);
    if ((bits & 0x7FFFFFFF) > 0x7F800000) return bits >> 16 | 0x40;
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

float mr_from_f16(uint16_t code);
float mr_from_e4m3(uint8_t code);
float mr_from_e5m2(uint8_t code);
float mr_from_e8m0(uint8_t code);
float mr_from_e2m1(uint8_t code);
uint16_t mr_to_f16(float value);
uint8_t mr_to_e4m3(float value);
uint8_t mr_to_e5m2(float value);
uint8_t mr_to_e2m1(float value);

/* Whole arrays. The narrow side needs no alignment. Nothing is narrowed to E8M0. */
void mr_widen(float *to, const void *from, mr_float_type type, size_t count);
void mr_narrow(void *to, mr_float_type type, const float *from, size_t count);

static inline float mr_float_at(const void *array, mr_float_type type, size_t index)
{
    float value;
    mr_widen(&value, (const char *)array + index * mr_float_size(type), type, 1);
    return value;
}

/* SplitMix64's bijective mixing function: our hash step, and our source of random numbers. */
static inline uint64_t mr_mix(uint64_t bits)
{
    bits += 0x9E3779B97F4A7C15u;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return bits ^ bits >> 31;
}

/* A non-cryptographic hash, for tables and caches. */
uint64_t mr_hash(uint64_t seed, const void *data, size_t size);

static inline size_t mr_gcd(size_t a, size_t b)
{
    while (b) {
        size_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}
