/* The number formats in which a weight's elements are stored. */
#pragma once

#include <stdbool.h>

#include "base/numbers.h"

/* Elements narrower than a byte are packed from the low bits up, with no gaps. */
typedef enum mr_code {
    MR_CODE_F32,
    MR_CODE_BF16,
    MR_CODE_F16,
    MR_CODE_E4M3,
    MR_CODE_E5M2,
    MR_CODE_INT8, /* two's complement */
    MR_CODE_UINT8,
    MR_CODE_UINT6,
    MR_CODE_UINT5,
    MR_CODE_UINT4,
    MR_CODE_UINT3,
    MR_CODE_UINT2,
    MR_CODE_E2M1,
    MR_CODE_TABLE4, /* an index into the weight's table */
    MR_CODE_IQ3,    /* likewise, but compressed with a codebook: see mr_iq3_run */
} mr_code;

typedef struct mr_code_traits {
    const char *name;
    int run, run_bytes; /* the fewest elements that fill whole bytes, and those bytes */
    bool is_float;      /* an element is a number of `float_type` */
    mr_float_type float_type;
} mr_code_traits;

/* Static, so that the traits of a constant code are constants in the CPU's inner loops. */
static const mr_code_traits mr_codes[] = {
    [MR_CODE_F32] = {"f32", 1, 4, true, MR_F32},
    [MR_CODE_BF16] = {"bf16", 1, 2, true, MR_BF16},
    [MR_CODE_F16] = {"f16", 1, 2, true, MR_F16},
    [MR_CODE_E4M3] = {"e4m3", 1, 1, true, MR_E4M3},
    [MR_CODE_E5M2] = {"e5m2", 1, 1, true, MR_E5M2},
    [MR_CODE_INT8] = {"int8", 1, .run_bytes = 1},
    [MR_CODE_UINT8] = {"uint8", 1, .run_bytes = 1},
    [MR_CODE_UINT6] = {"uint6", 4, .run_bytes = 3},
    [MR_CODE_UINT5] = {"uint5", 8, .run_bytes = 5},
    [MR_CODE_UINT4] = {"uint4", 2, .run_bytes = 1},
    [MR_CODE_UINT3] = {"uint3", 8, .run_bytes = 3},
    [MR_CODE_UINT2] = {"uint2", 4, .run_bytes = 1},
    [MR_CODE_E2M1] = {"e2m1", 2, .run_bytes = 1},
    [MR_CODE_TABLE4] = {"table4", 2, .run_bytes = 1},
    [MR_CODE_IQ3] = {"iq3", 32, .run_bytes = 13},
};

/* Rounded down for IQ3, which has 3.25. */
static inline int mr_code_bits(mr_code code)
{
    return 8 * mr_codes[code].run_bytes / mr_codes[code].run;
}

/* The bytes of `count` elements, in whole runs. */
static inline size_t mr_code_bytes(mr_code code, size_t count)
{
    return MR_DIVIDE_UP(count, mr_codes[code].run) * mr_codes[code].run_bytes;
}

static inline bool mr_code_is_quantized(mr_code code)
{
    return mr_code_bits(code) <= 8;
}

static inline bool mr_code_has_table(mr_code code)
{
    return code == MR_CODE_TABLE4 || code == MR_CODE_IQ3;
}

/* One of a row's elements of `bits` bits, at most 8. */
static inline uint8_t mr_packed_element(const uint8_t *row, int bits, size_t index)
{
    size_t first = index * bits, last = first + bits - 1;
    return (row[first / 8] | row[last / 8] << 8) >> first % 8 & ((1 << bits) - 1);
}

static inline uint8_t mr_nibble(const uint8_t *row, size_t index)
{
    return mr_packed_element(row, 4, index);
}

/* The values of NF4's codes: quantiles of the normal distribution, scaled to end at -1 and 1. */
extern const float mr_nf4_table[16];

/* 32 elements of IQ3. Each is a sign bit above three bits of magnitude, and an entry of the
 * codebook has four magnitudes, a nibble each. */
typedef struct mr_iq3_run {
    uint8_t entries[8], ninth_bits; /* an index into the codebook for every four elements */
    uint8_t signs[4];               /* bit j of nibble i is for element 8 j + i */
} mr_iq3_run;

extern const uint16_t mr_iq3_codebook[512];

/* The run's elements from 8 j to 8 j + 7, as TABLE4 would store them. */
static inline uint32_t mr_iq3_nibbles(const mr_iq3_run *run, size_t j)
{
    uint32_t signs, ninth = run->ninth_bits >> 2 * j;
    memcpy(&signs, run->signs, sizeof signs);
    return mr_iq3_codebook[run->entries[2 * j] | (ninth & 1) << 8] |
           (uint32_t)mr_iq3_codebook[run->entries[2 * j + 1] | (ninth & 2) << 7] << 16 |
           (signs >> j & 0x11111111) << 3;
}
