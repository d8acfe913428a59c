#include "base/numbers.h"

#include <assert.h>
#include <math.h>

#include "base/memory.h"

const char *mr_float_name(mr_float_type type)
{
    static const char *const NAMES[] = {"f32", "bf16", "f16", "e4m3", "e5m2", "e8m0"};
    return NAMES[type];
}

static float power_of_two(int exponent)
{
    return mr_f32_from_bits((uint32_t)(127 + exponent) << 23);
}

/* The value of a small float's exponent and mantissa fields, all exponents being finite. */
static inline float magnitude_of(uint32_t fields, int mantissa_bits, int bias)
{
    if (fields >> mantissa_bits == 0) return (float)fields * power_of_two(1 - bias - mantissa_bits);
    return mr_f32_from_bits((fields << (23 - mantissa_bits)) + ((uint32_t)(127 - bias) << 23));
}

/* The reverse, for a magnitude that is in range. */
static inline uint32_t fields_of(float magnitude, int mantissa_bits, int bias)
{
    int dropped = 23 - mantissa_bits;
    if (magnitude < power_of_two(1 - bias)) {
        /* Adding a number whose last bit is worth one subnormal step makes the processor round. */
        float shifter = power_of_two(1 - bias + dropped);
        return mr_f32_bits(magnitude + shifter) - mr_f32_bits(shifter);
    }
    uint32_t bits = mr_f32_bits(magnitude) - ((uint32_t)(127 - bias) << 23);
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static inline uint32_t sign_at(float value, int bit)
{
    return mr_f32_bits(value) >> 31 << bit;
}

float mr_from_f16(uint16_t code)
{
    uint32_t fields = code & 0x7FFF;
    float magnitude = fields < 0x7C00    ? magnitude_of(fields, 10, 15)
                      : fields == 0x7C00 ? INFINITY
                                         : NAN;
    return mr_f32_from_bits(mr_f32_bits(magnitude) | (uint32_t)(code & 0x8000) << 16);
}

float mr_from_e4m3(uint8_t code)
{
    float magnitude = (code & 0x7F) == 0x7F ? NAN : magnitude_of(code & 0x7F, 3, 7);
    return mr_f32_from_bits(mr_f32_bits(magnitude) | (uint32_t)(code & 0x80) << 24);
}

float mr_from_e5m2(uint8_t code)
{
    return mr_from_f16(code << 8);
}

float mr_from_e8m0(uint8_t code)
{
    return code == 255 ? NAN : code == 0 ? 0x1p-127f : power_of_two(code - 127);
}

float mr_from_e2m1(uint8_t code)
{
    float magnitude = magnitude_of(code & 7, 1, 1);
    return code & 8 ? -magnitude : magnitude;
}

uint16_t mr_to_f16(float value)
{
    if (isnan(value)) return 0x7E00;
    return sign_at(value, 15) | fields_of(MR_MIN(fabsf(value), 65536.0f), 10, 15);
}

uint8_t mr_to_e4m3(float value)
{
    if (isnan(value)) return 0x7F;
    return sign_at(value, 7) | fields_of(MR_MIN(fabsf(value), MR_E4M3_MAX), 3, 7);
}

uint8_t mr_to_e5m2(float value)
{
    if (isnan(value)) return 0x7F;
    return sign_at(value, 7) | fields_of(MR_MIN(fabsf(value), MR_E5M2_MAX), 2, 15);
}

uint8_t mr_to_e2m1(float value)
{
    return sign_at(value, 3) | fields_of(MR_MIN(fabsf(value), MR_E2M1_MAX), 1, 1);
}

static inline uint16_t load16(const uint8_t *bytes, size_t index)
{
    uint16_t code;
    memcpy(&code, bytes + 2 * index, sizeof code);
    return code;
}

static inline void store16(uint8_t *bytes, size_t index, uint16_t code)
{
    memcpy(bytes + 2 * index, &code, sizeof code);
}

void mr_widen(float *to, const void *from, mr_float_type type, size_t count)
{
    const uint8_t *bytes = from;
    switch (type) {
    case MR_F32: memcpy(to, from, count * sizeof *to); break;
    case MR_BF16:
        for (size_t i = 0; i < count; i++) to[i] = mr_from_bf16(load16(bytes, i));
        break;
    case MR_F16:
        for (size_t i = 0; i < count; i++) to[i] = mr_from_f16(load16(bytes, i));
        break;
    case MR_E4M3:
        for (size_t i = 0; i < count; i++) to[i] = mr_from_e4m3(bytes[i]);
        break;
    case MR_E5M2:
        for (size_t i = 0; i < count; i++) to[i] = mr_from_e5m2(bytes[i]);
        break;
    case MR_E8M0:
        for (size_t i = 0; i < count; i++) to[i] = mr_from_e8m0(bytes[i]);
        break;
    }
}

void mr_narrow(void *to, mr_float_type type, const float *from, size_t count)
{
    uint8_t *bytes = to;
    switch (type) {
    case MR_F32: memcpy(to, from, count * sizeof *from); break;
    case MR_BF16:
        for (size_t i = 0; i < count; i++) store16(bytes, i, mr_to_bf16(from[i]));
        break;
    case MR_F16:
        for (size_t i = 0; i < count; i++) store16(bytes, i, mr_to_f16(from[i]));
        break;
    case MR_E4M3:
        for (size_t i = 0; i < count; i++) bytes[i] = mr_to_e4m3(from[i]);
        break;
    case MR_E5M2:
        for (size_t i = 0; i < count; i++) bytes[i] = mr_to_e5m2(from[i]);
        break;
    case MR_E8M0: assert(!"nothing is narrowed to E8M0");
    }
}

uint64_t mr_hash(uint64_t seed, const void *data, size_t size)
{
    uint64_t hash = mr_mix(seed ^ size);
    for (size_t at = 0; at < size; at += sizeof hash) {
        uint64_t word = 0;
        mr_copy_usually(&word, (const char *)data + at, MR_MIN(sizeof word, size - at),
                        sizeof word);
        hash = mr_mix(hash ^ word);
    }
    return hash;
}
