#include "checkpoint/gguf/types.h"

/* The n-th field of `bits` bits, from the low end. */
static inline uint32_t field(uint32_t word, int bits, int n)
{
    return word >> n * bits & ((1u << bits) - 1);
}

static inline float half(const uint8_t *bytes)
{
    return mr_float_at(bytes, MR_F16, 0);
}

/* Byte i of `count` holds element i in its low nibble, and element i + count in its high one. */
static inline void split_nibbles(uint8_t *restrict out, const uint8_t *restrict bytes, int count)
{
    for (int i = 0; i < count; i++) out[i] = bytes[i] & 15, out[i + count] = bytes[i] >> 4;
}

/* ---- Blocks of 32 ---------------------------------------------------------------------------- */

static void unpack_q8_0(mr_gguf_block *out, const uint8_t *block)
{
    out->scales[0] = half(block);
    memcpy(out->elements, block + 2, 32);
}

/* Also IQ4_NL. */
static void unpack_q4_0(mr_gguf_block *out, const uint8_t *block)
{
    out->scales[0] = half(block);
    split_nibbles(out->elements, block + 2, 16);
}

static void unpack_q4_1(mr_gguf_block *out, const uint8_t *block)
{
    out->scales[0] = half(block), out->offsets[0] = half(block + 2);
    split_nibbles(out->elements, block + 4, 16);
}

static void unpack_five_bits(uint8_t *restrict out, const uint8_t *restrict bytes)
{
    split_nibbles(out, bytes + 4, 16);
    for (int i = 0; i < 32; i++) out[i] |= field(bytes[i / 8], 1, i % 8) << 4;
}

static void unpack_q5_0(mr_gguf_block *out, const uint8_t *block)
{
    out->scales[0] = half(block);
    unpack_five_bits(out->elements, block + 2);
}

static void unpack_q5_1(mr_gguf_block *out, const uint8_t *block)
{
    out->scales[0] = half(block), out->offsets[0] = half(block + 2);
    unpack_five_bits(out->elements, block + 4);
}

static void unpack_mxfp4(mr_gguf_block *out, const uint8_t *block)
{
    out->scales[0] = mr_float_at(block, MR_E8M0, 0);
    split_nibbles(out->elements, block + 1, 16);
}

/* ---- Blocks of 256, whose groups have integer scales under one F16 --------------------------- */

static void unpack_two_bits(uint8_t *restrict out, const uint8_t *restrict bytes)
{
    for (int j = 0; j < 8; j++)
        for (int l = 0; l < 32; l++) out[32 * j + l] = field(bytes[j / 4 * 32 + l], 2, j % 4);
}

/* Bit j of byte l is one more bit of element 32 j + l. */
static void add_high_bits(uint8_t *restrict out, const uint8_t *restrict bytes, int shift)
{
    for (int j = 0; j < 8; j++)
        for (int l = 0; l < 32; l++) out[32 * j + l] |= field(bytes[l], 1, j) << shift;
}

static void unpack_q2_k(mr_gguf_block *out, const uint8_t *block)
{
    float d = half(block + 80), least = half(block + 82);
    for (int g = 0; g < 16; g++) {
        out->scales[g] = d * (float)field(block[g], 4, 0);
        out->offsets[g] = -least * (float)field(block[g], 4, 1);
    }
    unpack_two_bits(out->elements, block + 16);
}

static void unpack_q3_k(mr_gguf_block *out, const uint8_t *block)
{
    const uint8_t *scales = block + 96;
    float d = half(block + 108);
    for (int g = 0; g < 16; g++) {
        uint32_t scale = field(scales[g % 8], 4, g / 8) | field(scales[8 + g % 4], 2, g / 4) << 4;
        out->scales[g] = d * ((float)scale - 32);
    }
    unpack_two_bits(out->elements, block + 32);
    add_high_bits(out->elements, block, 2);
}

/* Q4_K and Q5_K start with two F16s, and then eight scales and minima of 6 bits each. */
static void unpack_scales_and_minima(mr_gguf_block *out, const uint8_t *block)
{
    const uint8_t *s = block + 4;
    float d = half(block), least = half(block + 2);
    for (int j = 0; j < 4; j++) {
        out->scales[j] = d * (float)(s[j] & 63);
        out->offsets[j] = -least * (float)(s[j + 4] & 63);
        out->scales[j + 4] = d * (float)((s[j + 8] & 15) | s[j] >> 6 << 4);
        out->offsets[j + 4] = -least * (float)(s[j + 8] >> 4 | s[j + 4] >> 6 << 4);
    }
}

static void unpack_q4_k(mr_gguf_block *out, const uint8_t *block)
{
    unpack_scales_and_minima(out, block);
    for (size_t j = 0; j < 4; j++) split_nibbles(out->elements + 64 * j, block + 16 + 32 * j, 32);
}

static void unpack_q5_k(mr_gguf_block *out, const uint8_t *block)
{
    unpack_scales_and_minima(out, block);
    for (size_t j = 0; j < 4; j++) split_nibbles(out->elements + 64 * j, block + 48 + 32 * j, 32);
    add_high_bits(out->elements, block + 16, 4);
}

static void unpack_q6_k(mr_gguf_block *out, const uint8_t *block)
{
    uint8_t high[256];
    float d = half(block + 208);
    for (int g = 0; g < 16; g++) out->scales[g] = d * (float)(int8_t)block[192 + g];
    for (size_t h = 0; h < 2; h++) split_nibbles(out->elements + 128 * h, block + 64 * h, 64);
    unpack_two_bits(high, block + 128);
    for (int i = 0; i < 256; i++) out->elements[i] |= high[i] << 4;
}

static void unpack_iq4_xs(mr_gguf_block *out, const uint8_t *block)
{
    float d = half(block);
    for (int j = 0; j < 8; j++) {
        uint32_t scale = field(block[4 + j / 2], 4, j % 2) | field(block[2 + j / 4], 2, j % 4) << 4;
        out->scales[j] = d * ((float)scale - 32);
    }
    for (size_t j = 0; j < 8; j++) split_nibbles(out->elements + 32 * j, block + 8 + 16 * j, 16);
}

/* IQ3_S's codebook: 512 runs of four odd magnitudes. Octal digit n of an entry, from the low end,
 * is (magnitude n - 1) / 2. */
static const uint16_t IQ3_GRID[512] = {
    00000, 00001, 00002, 00005, 00007, 00010, 00011, 00012, 00014, 00016, 00020, 00021, 00025,
    00033, 00040, 00042, 00045, 00047, 00051, 00053, 00060, 00062, 00071, 00074, 00077, 00100,
    00101, 00102, 00104, 00110, 00111, 00115, 00120, 00123, 00127, 00131, 00135, 00144, 00161,
    00165, 00172, 00200, 00201, 00205, 00207, 00210, 00213, 00216, 00221, 00225, 00230, 00234,
    00242, 00245, 00247, 00251, 00253, 00270, 00273, 00303, 00311, 00315, 00320, 00322, 00331,
    00333, 00336, 00344, 00350, 00352, 00367, 00371, 00375, 00400, 00413, 00417, 00421, 00424,
    00432, 00440, 00443, 00451, 00470, 00502, 00504, 00520, 00522, 00526, 00533, 00541, 00545,
    00547, 00566, 00573, 00606, 00611, 00613, 00631, 00652, 00671, 00700, 00702, 00704, 00720,
    00722, 00726, 00733, 00750, 00754, 01000, 01001, 01002, 01004, 01010, 01011, 01013, 01015,
    01017, 01020, 01022, 01031, 01034, 01036, 01054, 01056, 01061, 01072, 01100, 01101, 01103,
    01106, 01110, 01114, 01121, 01130, 01133, 01141, 01150, 01152, 01170, 01176, 01200, 01212,
    01215, 01217, 01220, 01224, 01232, 01240, 01243, 01255, 01260, 01272, 01301, 01304, 01307,
    01310, 01313, 01321, 01327, 01330, 01334, 01341, 01362, 01370, 01403, 01405, 01412, 01414,
    01431, 01433, 01442, 01446, 01450, 01454, 01501, 01510, 01513, 01521, 01530, 01532, 01551,
    01620, 01624, 01627, 01644, 01646, 01701, 01703, 01710, 01712, 01721, 01735, 01741, 01762,
    01770, 02000, 02001, 02003, 02005, 02007, 02010, 02012, 02014, 02016, 02021, 02023, 02027,
    02030, 02032, 02041, 02043, 02045, 02050, 02052, 02067, 02070, 02073, 02075, 02100, 02102,
    02110, 02113, 02117, 02122, 02125, 02131, 02134, 02142, 02151, 02201, 02204, 02207, 02221,
    02223, 02230, 02237, 02241, 02253, 02257, 02271, 02274, 02300, 02302, 02305, 02311, 02322,
    02324, 02331, 02333, 02342, 02350, 02366, 02401, 02407, 02420, 02423, 02432, 02435, 02441,
    02472, 02475, 02504, 02511, 02522, 02537, 02540, 02553, 02570, 02600, 02602, 02607, 02621,
    02655, 02661, 02705, 02711, 02726, 02730, 02743, 02750, 03002, 03011, 03013, 03015, 03017,
    03022, 03031, 03033, 03035, 03042, 03044, 03047, 03051, 03063, 03071, 03101, 03103, 03105,
    03114, 03121, 03123, 03140, 03160, 03172, 03176, 03200, 03212, 03220, 03232, 03234, 03250,
    03301, 03310, 03314, 03321, 03323, 03327, 03330, 03341, 03343, 03347, 03355, 03373, 03403,
    03411, 03416, 03422, 03431, 03452, 03460, 03464, 03501, 03510, 03512, 03525, 03532, 03544,
    03556, 03573, 03616, 03641, 03701, 03703, 03720, 03722, 03735, 04000, 04004, 04012, 04020,
    04024, 04027, 04032, 04041, 04050, 04070, 04102, 04107, 04111, 04113, 04122, 04130, 04135,
    04143, 04151, 04155, 04201, 04203, 04210, 04215, 04221, 04233, 04240, 04257, 04262, 04270,
    04304, 04311, 04313, 04320, 04322, 04331, 04335, 04400, 04402, 04424, 04437, 04440, 04471,
    04505, 04507, 04521, 04562, 04613, 04634, 04660, 04710, 04715, 04730, 04743, 04751, 05002,
    05010, 05014, 05022, 05040, 05044, 05047, 05052, 05066, 05074, 05101, 05103, 05105, 05112,
    05121, 05132, 05172, 05200, 05211, 05223, 05230, 05236, 05253, 05302, 05307, 05310, 05327,
    05344, 05351, 05365, 05373, 05401, 05404, 05420, 05432, 05446, 05512, 05526, 05551, 05553,
    05642, 05702, 05704, 05722, 06011, 06013, 06015, 06031, 06033, 06060, 06100, 06120, 06127,
    06164, 06212, 06234, 06242, 06255, 06262, 06270, 06300, 06314, 06321, 06340, 06425, 06443,
    06462, 06500, 06503, 06534, 06560, 06605, 06640, 06711, 06713, 07000, 07004, 07007, 07020,
    07022, 07036, 07040, 07054, 07062, 07102, 07111, 07124, 07143, 07145, 07201, 07204, 07210,
    07216, 07221, 07230, 07251, 07302, 07332, 07335, 07353, 07401, 07405, 07413, 07420, 07450,
    07522, 07542, 07602, 07631, 07700,
};

/* The elements are a sign above three bits of magnitude. */
static void unpack_iq3_s(mr_gguf_block *out, const uint8_t *block)
{
    const uint8_t *low = block + 2, *high = block + 66, *signs = block + 74, *scales = block + 106;
    float d = half(block);
    for (int j = 0; j < 8; j++)
        out->scales[j] = d * (float)(1 + 2 * field(scales[j / 2], 4, j % 2));
    for (int run = 0; run < 64; run++) {
        uint32_t entry = IQ3_GRID[low[run] | field(high[run / 8], 1, run % 8) << 8];
        for (int n = 0; n < 4; n++)
            out->elements[4 * run + n] =
                field(entry, 3, n) | field(signs[run / 2], 1, run % 2 * 4 + n) << 3;
    }
}

/* ---- The types ------------------------------------------------------------------------------- */

static const int8_t IQ4_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
static const int8_t IQ3_VALUES[16] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};

/* An F16 times a small integer is exact in F32. */
static const mr_gguf_type TYPES[] = {
    /* name, values, bytes, code, group, zero, scale type, offsets, table */
    [0] = {"F32", 1, 4, .code = MR_CODE_F32},
    [1] = {"F16", 1, 2, .code = MR_CODE_F16},
    [30] = {"BF16", 1, 2, .code = MR_CODE_BF16},
    [2] = {"Q4_0", 32, 18, MR_CODE_UINT4, 32, 8, MR_F16, false, NULL, unpack_q4_0},
    [3] = {"Q4_1", 32, 20, MR_CODE_UINT4, 32, 0, MR_F16, true, NULL, unpack_q4_1},
    [6] = {"Q5_0", 32, 22, MR_CODE_UINT8, 32, 16, MR_F16, false, NULL, unpack_q5_0},
    [7] = {"Q5_1", 32, 24, MR_CODE_UINT8, 32, 0, MR_F16, true, NULL, unpack_q5_1},
    [8] = {"Q8_0", 32, 34, MR_CODE_INT8, 32, 0, MR_F16, false, NULL, unpack_q8_0},
    [10] = {"Q2_K", 256, 84, MR_CODE_UINT4, 16, 0, MR_F32, true, NULL, unpack_q2_k},
    [11] = {"Q3_K", 256, 110, MR_CODE_UINT4, 16, 4, MR_F32, false, NULL, unpack_q3_k},
    [12] = {"Q4_K", 256, 144, MR_CODE_UINT4, 32, 0, MR_F32, true, NULL, unpack_q4_k},
    [13] = {"Q5_K", 256, 176, MR_CODE_UINT8, 32, 0, MR_F32, true, NULL, unpack_q5_k},
    [14] = {"Q6_K", 256, 210, MR_CODE_UINT8, 16, 32, MR_F32, false, NULL, unpack_q6_k},
    [20] = {"IQ4_NL", 32, 18, MR_CODE_TABLE4, 32, 0, MR_F16, false, IQ4_VALUES, unpack_q4_0},
    [21] = {"IQ3_S", 256, 110, MR_CODE_TABLE4, 32, 0, MR_F32, false, IQ3_VALUES, unpack_iq3_s},
    [23] = {"IQ4_XS", 256, 136, MR_CODE_TABLE4, 32, 0, MR_F32, false, IQ4_VALUES, unpack_iq4_xs},
    [39] = {"MXFP4", 32, 17, MR_CODE_E2M1, 32, 0, MR_E8M0, false, NULL, unpack_mxfp4},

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
