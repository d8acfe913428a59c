#include "checkpoint/gguf/types.h"

/* The n-th field of `bits` bits, from the low end. */
static inline uint32_t field(uint32_t word, int bits, int n)
{
    return word >> n * bits & ((1u << bits) - 1);
}

static inline void copy_f16(uint8_t to[2], const uint8_t *from)
{
    memcpy(to, from, 2);
}

/* Byte i of `count` holds element i in its low nibble, and element i + count in its high one. */
static inline void split_nibbles(uint8_t *restrict out, const uint8_t *restrict bytes, int count)
{
    for (int i = 0; i < count; i++) out[i] = bytes[i] & 15, out[i + count] = bytes[i] >> 4;
}

/* ---- Blocks of 32 ---------------------------------------------------------------------------- */

static void unpack_q8_0(mr_gguf_block *out, const uint8_t *block)
{
    copy_f16(out->scale, block);
    memcpy(out->elements, block + 2, 32);
}

/* Also IQ4_NL. */
static void unpack_q4_0(mr_gguf_block *out, const uint8_t *block)
{
    copy_f16(out->scale, block);
    split_nibbles(out->elements, block + 2, 16);
}

static void unpack_q4_1(mr_gguf_block *out, const uint8_t *block)
{
    copy_f16(out->scale, block), copy_f16(out->offset, block + 2);
    split_nibbles(out->elements, block + 4, 16);
}

static void unpack_five_bits(uint8_t *restrict out, const uint8_t *restrict bytes)
{
    split_nibbles(out, bytes + 4, 16);
    for (size_t i = 0; i < 4; i++) {
        /* Byte j keeps bit j of its copy, and the addition carries that bit to the top. */
        uint64_t word, bits = bytes[i] * 0x0101010101010101u & 0x8040201008040201u;
        memcpy(&word, out + 8 * i, sizeof word);
        word |= ((bits + 0x7F7F7F7F7F7F7F7Fu) & 0x8080808080808080u) >> 3;
        memcpy(out + 8 * i, &word, sizeof word);
    }
}

static void unpack_q5_0(mr_gguf_block *out, const uint8_t *block)
{
    copy_f16(out->scale, block);
    unpack_five_bits(out->elements, block + 2);
}

static void unpack_q5_1(mr_gguf_block *out, const uint8_t *block)
{
    copy_f16(out->scale, block), copy_f16(out->offset, block + 2);
    unpack_five_bits(out->elements, block + 4);
}

static void unpack_mxfp4(mr_gguf_block *out, const uint8_t *block)
{
    out->scale[0] = block[0];
    split_nibbles(out->elements, block + 1, 16);
}

/* ---- Blocks of 256, whose groups have integer scales under one F16 --------------------------- */

static void unpack_two_bits(uint8_t *restrict out, const uint8_t *restrict bytes)
{
#pragma GCC unroll 8 /* with constant shifts, the inner loop is vectorised */
    for (int j = 0; j < 8; j++)
        for (int l = 0; l < 32; l++) out[32 * j + l] = field(bytes[j / 4 * 32 + l], 2, j % 4);
}

/* Bit j of byte l is one more bit of element 32 j + l. */
static inline void add_high_bits(uint8_t *restrict out, const uint8_t *restrict bytes, int shift)
{
#pragma GCC unroll 8
    for (int j = 0; j < 8; j++)
        for (int l = 0; l < 32; l++) out[32 * j + l] |= field(bytes[l], 1, j) << shift;
}

/* A group's scale, and the minimum that is subtracted, which becomes an offset. */
static void unpack_scale_and_minimum(mr_gguf_block *out, const uint8_t *bytes)
{
    copy_f16(out->scale, bytes), copy_f16(out->offset, bytes + 2);
    out->offset[1] ^= 0x80;
}

static void unpack_q2_k(mr_gguf_block *out, const uint8_t *block)
{
    unpack_scale_and_minimum(out, block + 80);
    memcpy(out->subscales, block, 16);
    unpack_two_bits(out->elements, block + 16);
}

static void unpack_q3_k(mr_gguf_block *out, const uint8_t *block)
{
    const uint8_t *s = block + 96;
    copy_f16(out->scale, block + 108);
    for (int g = 0; g < 16; g++)
        out->subscales[g] = (field(s[g % 8], 4, g / 8) | field(s[8 + g % 4], 2, g / 4) << 4) - 32;
    unpack_two_bits(out->elements, block + 32);
    add_high_bits(out->elements, block, 2);
}

/* Q4_K and Q5_K start with two F16s, and then eight pairs of multipliers of 6 bits each. */
static void unpack_six_bit_pairs(mr_gguf_block *out, const uint8_t *block)
{
    const uint8_t *s = block + 4;
    unpack_scale_and_minimum(out, block);
    for (size_t j = 0; j < 4; j++) {
        uint8_t *front = out->subscales + 2 * j, *back = front + 8;
        front[0] = s[j] & 63, back[0] = (s[j + 8] & 15) | s[j] >> 6 << 4;
        front[1] = s[j + 4] & 63, back[1] = s[j + 8] >> 4 | s[j + 4] >> 6 << 4;
    }
}

static void unpack_q4_k(mr_gguf_block *out, const uint8_t *block)
{
    unpack_six_bit_pairs(out, block);
    for (size_t j = 0; j < 4; j++) split_nibbles(out->elements + 64 * j, block + 16 + 32 * j, 32);
}

static void unpack_q5_k(mr_gguf_block *out, const uint8_t *block)
{
    unpack_six_bit_pairs(out, block);
    for (size_t j = 0; j < 4; j++) split_nibbles(out->elements + 64 * j, block + 48 + 32 * j, 32);
    add_high_bits(out->elements, block + 16, 4);
}

static void unpack_q6_k(mr_gguf_block *out, const uint8_t *block)
{
    uint8_t high[256];
    copy_f16(out->scale, block + 208);
    memcpy(out->subscales, block + 192, 16);
    for (size_t h = 0; h < 2; h++) split_nibbles(out->elements + 128 * h, block + 64 * h, 64);
    unpack_two_bits(high, block + 128);
    for (int i = 0; i < 256; i++) out->elements[i] |= high[i] << 4;
}

static void unpack_iq4_xs(mr_gguf_block *out, const uint8_t *block)
{
    const uint8_t *high = block + 2, *low = block + 4;
    copy_f16(out->scale, block);
    for (int j = 0; j < 8; j++)
        out->subscales[j] = (field(low[j / 2], 4, j % 2) | field(high[j / 4], 2, j % 4) << 4) - 32;
    for (size_t j = 0; j < 8; j++) split_nibbles(out->elements + 32 * j, block + 8 + 16 * j, 16);
}

/* Moves bit i of a byte to the low end of nibble i. */
static inline uint32_t spread_bits(uint32_t bits)
{
    bits = (bits | bits << 12) & 0x000F000F;
    bits = (bits | bits << 6) & 0x03030303;
    return (bits | bits << 3) & 0x11111111;
}

static void unpack_iq3_s(mr_gguf_block *out, const uint8_t *block)
{
    const uint8_t *low = block + 2, *high = block + 66, *signs = block + 74, *scales = block + 106;
    copy_f16(out->scale, block);
    for (size_t j = 0; j < 8; j++) {
        mr_iq3_run *run = (mr_iq3_run *)(out->elements + 32 * j);
        uint32_t word = 0;
        for (size_t i = 0; i < 4; i++) word |= spread_bits(signs[4 * j + i]) << i;
        memcpy(run->entries, low + 8 * j, sizeof run->entries);
        memcpy(run->signs, &word, sizeof run->signs);
        run->ninth_bits = high[j];
        out->subscales[j] = 1 + 2 * mr_nibble(scales, j);
    }
}

/* ---- The types ------------------------------------------------------------------------------- */

static const int8_t IQ4_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
static const int8_t IQ3_VALUES[16] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};

// clang-format off
#define SCALES(type) .scale_type = MR_##type
#define SUBSCALES(type, columns) SCALES(F16), MR_SUBSCALE_##type, columns

static const mr_gguf_type TYPES[] = {
    /* The name, and the values and bytes in a block. */
    [0] = {"F32", 1, 4, .code = MR_CODE_F32},
    [1] = {"F16", 1, 2, .code = MR_CODE_F16},
    [30] = {"BF16", 1, 2, .code = MR_CODE_BF16},

    [2] = {"Q4_0", 32, 18, unpack_q4_0, MR_CODE_UINT4, SCALES(F16), .zero = 8},
    [3] = {"Q4_1", 32, 20, unpack_q4_1, MR_CODE_UINT4, SCALES(F16), .has_offsets = true},
    [6] = {"Q5_0", 32, 22, unpack_q5_0, MR_CODE_UINT5, SCALES(F16), .zero = 16},
    [7] = {"Q5_1", 32, 24, unpack_q5_1, MR_CODE_UINT5, SCALES(F16), .has_offsets = true},
    [8] = {"Q8_0", 32, 34, unpack_q8_0, MR_CODE_INT8, SCALES(F16)},
    [20] = {"IQ4_NL", 32, 18, unpack_q4_0, MR_CODE_TABLE4, SCALES(F16), .table = IQ4_VALUES},
    [39] = {"MXFP4", 32, 17, unpack_mxfp4, MR_CODE_E2M1, SCALES(E8M0)},

    [10] = {"Q2_K", 256, 84, unpack_q2_k, MR_CODE_UINT2, SUBSCALES(UINT4_PAIR, 16), .has_offsets = true},
    [11] = {"Q3_K", 256, 110, unpack_q3_k, MR_CODE_UINT3, SUBSCALES(INT8, 16), .zero = 4},
    [12] = {"Q4_K", 256, 144, unpack_q4_k, MR_CODE_UINT4, SUBSCALES(UINT6_PAIR, 32), .has_offsets = true},
    [13] = {"Q5_K", 256, 176, unpack_q5_k, MR_CODE_UINT5, SUBSCALES(UINT6_PAIR, 32), .has_offsets = true},
    [14] = {"Q6_K", 256, 210, unpack_q6_k, MR_CODE_UINT6, SUBSCALES(INT8, 16), .zero = 32},
    [21] = {"IQ3_S", 256, 110, unpack_iq3_s, MR_CODE_IQ3, SUBSCALES(INT8, 32), .table = IQ3_VALUES},
    [23] = {"IQ4_XS", 256, 136, unpack_iq4_xs, MR_CODE_TABLE4, SUBSCALES(INT8, 32), .table = IQ4_VALUES},

    [9] = {.name = "Q8_1"},
    [15] = {.name = "Q8_K"},
    [16] = {.name = "IQ2_XXS"},
    [17] = {.name = "IQ2_XS"},
    [18] = {.name = "IQ3_XXS"},
    [19] = {.name = "IQ1_S"},
    [22] = {.name = "IQ2_S"},
    [24] = {.name = "I8"},
    [25] = {.name = "I16"},
    [26] = {.name = "I32"},
    [27] = {.name = "I64"},
    [28] = {.name = "F64"},
    [29] = {.name = "IQ1_M"},
    [34] = {.name = "TQ1_0"},
    [35] = {.name = "TQ2_0"},
    [40] = {.name = "NVFP4"},
    [41] = {.name = "Q1_0"},
};
// clang-format on

const mr_gguf_type *mr_gguf_type_of(uint32_t id)
{
    return id < MR_COUNT(TYPES) && TYPES[id].name ? &TYPES[id] : NULL;
}

const mr_gguf_type *mr_gguf_type_named(const char *dtype)
{
    const mr_gguf_type *type = TYPES;
    while (!type->name || strcmp(type->name, dtype) != 0) type++;
    return type;
}
