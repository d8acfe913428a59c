/* The one description of a weight matrix, into which every quantisation dialect is read without
 * loss. Scales, zero points and offsets form a grid, with an entry for each scale group. For stored
 * column c of row r, in scale group g = [r / group_rows][c / group_columns]:
 *
 *     value = ((element[r][c] - zeros[g]) * scales[g] + offsets[g]) * row_factors[r]
 *
 * and it multiplies input permutation[c]. An absent array drops out of the formula.
 *
 * Scales may have two levels, as in GGUF's K-quants. A group is then divided into subgroups, each
 * with small integers that multiply the group's scale and its offset. */
#pragma once

#include "checkpoint/codes.h"
#include "checkpoint/span.h"

/* What a subgroup stores. */
typedef enum mr_subscale_type {
    MR_SUBSCALE_NONE,
    MR_SUBSCALE_INT8,       /* a multiplier of the scale, in two's complement */
    MR_SUBSCALE_UINT4_PAIR, /* one of the scale in the low nibble, and one of the offset */
    MR_SUBSCALE_UINT6_PAIR, /* the same in two bytes */
} mr_subscale_type;

static inline size_t mr_subscale_size(mr_subscale_type type)
{
    return type == MR_SUBSCALE_UINT6_PAIR ? 2 : type != MR_SUBSCALE_NONE;
}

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

typedef struct mr_interval {
    int32_t first, count;
} mr_interval;

typedef struct mr_weight mr_weight;

/* Makes the arrays of a weight whose file has another layout. It does so when a device asks, and a
 * few rows at a time for a GPU, so that the host never holds a copy of the model. */
typedef struct mr_repacker {
    /* Fills the arrays of `out`, which has the rows from `first` on. `pool` may be NULL. */
    mr_status (*fill)(const struct mr_repacker *self, const mr_weight *out, int32_t first,
                      mr_pool *pool, mr_error *err);
} mr_repacker;

struct mr_weight {
    const char *name;      /* its module's, for messages */
    int32_t rows, columns; /* outputs, inputs */
    mr_code code;
    /* Row-major, in whole runs of the code. A random weight has no elements: the back end makes
     * values of about 1 / sqrt(columns) from a hash of the name. For a quantised one it makes
     * uniformly random codes instead (in FP8, between -1 and 1), and the arrays below scale them to
     * that size. */
    mr_span elements;
    float table[16];

    /* The codes of 2, 3, 5 and 6 bits always have a grid, and IQ3 has subscales too. */
    int32_t group_rows, group_columns; /* the last group each way may be short; 0 without a grid */
    mr_float_type scale_type;          /* of scales and offsets */
    int32_t zero;                      /* the zero point of every group, if there are no `zeros` */
    mr_span scales, offsets;           /* row-major grids */
    const uint8_t *zeros;              /* a row-major grid; only with the unsigned codes */

    /* Only with codes of at most 6 bits, and groups of one row that have F16 scales and no `zeros`.
     * Both widths are then powers of two. The type is a pair if, and only if, there are offsets. */
    mr_subscale_type subscale_type;
    int32_t subgroup_columns; /* 0 without subscales */
    const uint8_t *subscales; /* a row-major grid */

    const float *row_factors;   /* [rows] */
    const int32_t *permutation; /* [columns] */
    mr_input_format input;

    /* If set, the elements, scales, offsets and subscales are the repacker's rows from
     * `deferred_row` on. The weight then has groups of one row, if any, and no other arrays. */
    int32_t deferred_row;
    const mr_repacker *deferred;
};

static inline size_t mr_weight_row_bytes(const mr_weight *weight)
{
    return mr_code_bytes(weight->code, weight->columns);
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

/* The bytes of one row's subscales. */
static inline size_t mr_weight_subscale_pitch(const mr_weight *weight)
{
    if (!weight->subscale_type) return 0;
    return MR_DIVIDE_UP((size_t)weight->columns, weight->subgroup_columns) *
           mr_subscale_size(weight->subscale_type);
}

/* Whether the grid is no more than a factor for each row, which is then how a weight holds it.
 * E2M1 and tables keep theirs, being block formats at any width. */
bool mr_weight_grid_is_row_factors(const mr_weight *weight);
void mr_weight_drop_grid(mr_weight *weight);

/* Bytes of the elements and of every array beside them. */
size_t mr_weight_bytes(const mr_weight *weight);

/* Names the storage for people and for the tuning profile: "bf16", "uint4-g128-zeros", ... */
void mr_weight_format_name(char name[64], const mr_weight *weight);

/* Makes some rows of a deferred weight, as a resident weight in `arena`. */
mr_status mr_weight_repack(mr_weight *out, const mr_weight *deferred, mr_interval rows,
                           mr_arena *arena, mr_pool *pool, mr_error *err);

/* Moves to `arena` those of the weight's arrays that are still in a file. */
mr_status mr_weight_make_resident(mr_weight *weight, mr_arena *arena, mr_pool *pool, mr_error *err);

/* The definition above as plain loops, for a resident weight: writes a row's values in the order of
 * the inputs. */
void mr_weight_read_row(float *values, const mr_weight *weight, int32_t row);
