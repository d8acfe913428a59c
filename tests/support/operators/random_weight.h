/* Weights of any format, whose every field is random. */
#pragma once

#include "trial.h"

enum { WHOLE = -1 }; /* a group that spans the matrix */

typedef struct weight_spec {
    int32_t rows;
    mr_code code;
    int32_t group_columns; /* 0 for no grid */
    int32_t group_rows;    /* 0 means 1 */
    mr_float_type scale_type;
    mr_subscale_type subscale_type;
    int32_t subgroup_columns, zero;
    bool zeros, offsets, permutation;
    bool row_factors, one_factor; /* the second gives all rows the same */
    bool unfilled;                /* the back end makes up the elements */
    mr_input_format input;
} weight_spec;

// clang-format off
/* The formats as the dialects give them. Each takes its rows, and then any other field. */
#define FORMAT(format_code, n, ...) {.code = MR_CODE_##format_code, .rows = n, __VA_ARGS__}
#define GRID(columns, type) .group_columns = (columns), .scale_type = MR_##type
#define FP8_TENSOR(...) FORMAT(E4M3, __VA_ARGS__, .one_factor = true)
#define FP8_ROW(...) FORMAT(E4M3, __VA_ARGS__, .row_factors = true)
#define FP8_BLOCK(...) FORMAT(E4M3, __VA_ARGS__, GRID(128, F32), .group_rows = 128)
#define INT8_ROW(...) FORMAT(INT8, __VA_ARGS__, .row_factors = true)
#define INT4(...) FORMAT(UINT4, __VA_ARGS__, GRID(128, BF16), .zero = 8)
#define AWQ(...) FORMAT(UINT4, __VA_ARGS__, GRID(128, F16), .zeros = true)
#define MLX4(...) FORMAT(UINT4, __VA_ARGS__, GRID(64, BF16), .offsets = true)
#define NVFP4(...) FORMAT(E2M1, __VA_ARGS__, GRID(16, E4M3), .one_factor = true)
#define MXFP4(...) FORMAT(E2M1, __VA_ARGS__, GRID(32, E8M0))
#define NF4(...) FORMAT(TABLE4, __VA_ARGS__, GRID(64, F32))
#define Q8_0(...) FORMAT(INT8, __VA_ARGS__, GRID(32, F16))
#define Q4_0(...) FORMAT(UINT4, __VA_ARGS__, GRID(32, F16), .zero = 8)
#define Q5_0(...) FORMAT(UINT5, __VA_ARGS__, GRID(32, F16), .zero = 16)
#define Q5_1(...) FORMAT(UINT5, __VA_ARGS__, GRID(32, F16), .offsets = true)

/* These take the columns of a group first: 256, or fewer in a reordered or cut weight. */
#define SUBSCALES(group, type, columns) GRID(group, F16), MR_SUBSCALE_##type, columns
#define Q2_K(group, ...) FORMAT(UINT2, __VA_ARGS__, SUBSCALES(group, UINT4_PAIR, 16), .offsets = true)
#define Q3_K(group, ...) FORMAT(UINT3, __VA_ARGS__, SUBSCALES(group, INT8, 16), .zero = 4)
#define Q4_K(group, ...) FORMAT(UINT4, __VA_ARGS__, SUBSCALES(group, UINT6_PAIR, 32), .offsets = true)
#define Q5_K(group, ...) FORMAT(UINT5, __VA_ARGS__, SUBSCALES(group, UINT6_PAIR, 32), .offsets = true)
#define Q6_K(group, ...) FORMAT(UINT6, __VA_ARGS__, SUBSCALES(group, INT8, 16), .zero = 32)
#define IQ4_XS(group, ...) FORMAT(TABLE4, __VA_ARGS__, SUBSCALES(group, INT8, 32))
#define IQ3_S(group, ...) FORMAT(IQ3, __VA_ARGS__, SUBSCALES(group, INT8, 32))

#define INPUT(name, ...) .input = {.scheme = MR_INPUT_##name, __VA_ARGS__}
#define STATIC_FP8(s) INPUT(E4M3_STATIC, .scale = (s))
#define TOKEN_FP8 INPUT(E4M3_TOKEN, .bound = 0)
#define GROUP_FP8 INPUT(E4M3_GROUP, .bound = 0)
// clang-format on

/* Its values are about 1 / sqrt(columns), so a GEMM keeps the size of its input. */
const mr_weight *random_weight(trial *t, const weight_spec *spec, int32_t columns);
