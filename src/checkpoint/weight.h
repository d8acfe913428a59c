/* The one description of a weight matrix, into which every quantisation dialect is read without
 * loss. Scales, zero points and offsets form a grid, with an entry for each scale group. For stored
 * column c of row r, in scale group g = [r / group_rows][c / group_columns]:
 *
 *     value = ((element[r][c] - zeros[g]) * scales[g] + offsets[g]) * row_factors[r]
 *
 * and it multiplies input permutation[c]. An absent array drops out of the formula. */
#pragma once

#include "base/numbers.h"
#include "checkpoint/span.h"

/* The number format of the stored elements. */
typedef enum mr_code {
    MR_CODE_F32,
    MR_CODE_BF16,
    MR_CODE_F16,
    MR_CODE_E4M3,
    MR_CODE_E5M2,
    MR_CODE_INT8, /* two's complement */
    MR_CODE_UINT8,
    MR_CODE_UINT4,
    MR_CODE_E2M1,
    MR_CODE_TABLE4, /* an index into `table` */
} mr_code;

typedef struct mr_code_traits {
    const char *name;
    int bits;
    bool is_float; /* an element is a number of `float_type` */
    mr_float_type float_type;
} mr_code_traits;

/* Static, so that the traits of a constant code are constants in the CPU's inner loops. */
static const mr_code_traits mr_codes[] = {
    [MR_CODE_F32] = {"f32", 32, true, MR_F32},   [MR_CODE_BF16] = {"bf16", 16, true, MR_BF16},
    [MR_CODE_F16] = {"f16", 16, true, MR_F16},   [MR_CODE_E4M3] = {"e4m3", 8, true, MR_E4M3},
    [MR_CODE_E5M2] = {"e5m2", 8, true, MR_E5M2}, [MR_CODE_INT8] = {"int8", .bits = 8},
    [MR_CODE_UINT8] = {"uint8", .bits = 8},      [MR_CODE_UINT4] = {"uint4", .bits = 4},
    [MR_CODE_E2M1] = {"e2m1", .bits = 4},        [MR_CODE_TABLE4] = {"table4", .bits = 4},
};

#define MR_NVFP4_BLOCK 16 /* weights, or inputs, that share a scale */

/* The checkpoint's activation quantisation, for the inputs x of a matrix. In a group with largest
 * magnitude m, q = narrow(x / s), and the GEMM uses q * s. */
typedef enum mr_input_scheme {
    MR_INPUT_16BIT,
    MR_INPUT_E4M3_STATIC, /* s = scale */
    MR_INPUT_E4M3_TOKEN,  /* s = max(min(m, bound) / 448, 1 / (448 * 512)), for each token */
    MR_INPUT_E4M3_GROUP,  /* s = max(m, 1e-4) / 448, for each 128 inputs */
    MR_INPUT_INT8_STATIC, /* s = scale, and q = narrow(round(x / s) + zero) - zero */
    MR_INPUT_INT8_TOKEN,  /* s = m / 127, for each token */
    MR_INPUT_NVFP4,       /* E2M1, with s = e4m3(m / 6 / scale) * scale for each 16 inputs */
} mr_input_scheme;

typedef struct mr_input_format {
    mr_input_scheme scheme;
    float scale;
    float bound; /* 0 for none */
    int32_t zero;
    bool power_of_two; /* dynamic scales are rounded up to one */
} mr_input_format;

/* Whether a GEMM quantises its activations by the scheme, on a device that has FP8 arithmetic or
 * lacks it. */
static inline bool mr_input_is_quantized(const mr_input_format *input, mr_activations activations,
                                         bool has_fp8)
{
    if (activations == MR_ACTIVATIONS_CHECKPOINT) return input->scheme != MR_INPUT_16BIT;
    bool fp8 = input->scheme == MR_INPUT_E4M3_STATIC || input->scheme == MR_INPUT_E4M3_TOKEN ||
               input->scheme == MR_INPUT_E4M3_GROUP;
    return activations == MR_ACTIVATIONS_AUTO && has_fp8 && fp8;
}

typedef struct mr_weight {
    const char *name;      /* its module's, for messages */
    int32_t rows, columns; /* outputs, inputs */
    mr_code code;
    /* Row-major, each row starting on a byte; of two 4-bit elements the first is the low nibble.
     * A random weight has no elements: the back end makes values of about 1 / sqrt(columns) from a
     * hash of the name. For a quantised one it makes uniformly random codes instead (in FP8,
     * between -1 and 1), and the arrays below scale them to that size. */
    mr_span elements;
    float table[16];

    int32_t group_rows, group_columns; /* the last group each way may be short; 0 without a grid */
    mr_float_type scale_type;          /* of scales and offsets */
    mr_span scales, offsets;           /* row-major grids */
    const uint8_t *zeros;              /* a row-major grid; only with the unsigned codes */
    int32_t zero;                      /* the zero point of every group, if there are no `zeros` */

    const float *row_factors;   /* [rows] */
    const int32_t *permutation; /* [columns] */
    mr_input_format input;
} mr_weight;

static inline int mr_code_bits(mr_code code)
{
    return mr_codes[code].bits;
}

static inline bool mr_code_is_quantized(mr_code code)
{
    return mr_code_bits(code) <= 8;
}

/* The values of NF4's codes: quantiles of the normal distribution, scaled to end at -1 and 1. */
extern const float mr_nf4_table[16];

static inline size_t mr_weight_row_bytes(const mr_weight *weight)
{
    return MR_DIVIDE_UP((size_t)weight->columns * mr_code_bits(weight->code), 8);
}

/* The grid's size in scale groups: 0 by 0 where there is none. */
static inline size_t mr_weight_grid_rows(const mr_weight *weight)
{
    return weight->group_rows ? MR_DIVIDE_UP((size_t)weight->rows, weight->group_rows) : 0;
}

static inline size_t mr_weight_grid_columns(const mr_weight *weight)
{
    return weight->group_rows ? MR_DIVIDE_UP((size_t)weight->columns, weight->group_columns) : 0;
}

/* The bytes of the scales, or of the offsets. */
static inline size_t mr_weight_grid_bytes(const mr_weight *weight)
{
    return mr_weight_grid_rows(weight) * mr_weight_grid_columns(weight) *
           mr_float_size(weight->scale_type);
}

/* One of a run of 4-bit elements. */
static inline uint8_t mr_nibble(const uint8_t *bytes, size_t index)
{
    return bytes[index / 2] >> index % 2 * 4 & 15;
}

/* Whether the grid is no more than a factor for each row, which is then how a weight holds it.
 * E2M1 and tables keep theirs, being block formats at any width. */
bool mr_weight_grid_is_row_factors(const mr_weight *weight);
void mr_weight_drop_grid(mr_weight *weight);

/* Bytes of the elements and of every array beside them. */
size_t mr_weight_bytes(const mr_weight *weight);

/* Names the storage for people and for the tuning profile: "bf16", "uint4-g128-zeros", ... */
void mr_weight_format_name(char name[64], const mr_weight *weight);

/* Moves to `arena` those of the weight's arrays that are still in a file. */
mr_status mr_weight_make_resident(mr_weight *weight, mr_arena *arena, mr_pool *pool, mr_error *err);

/* The definition above as plain loops, for a resident weight: writes a row's values in the order of
 * the inputs. */
void mr_weight_read_row(float *values, const mr_weight *weight, int32_t row);
