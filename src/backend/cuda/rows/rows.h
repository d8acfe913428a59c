/* The host side of the GEMM prologue (prologue.cuh), and of the kernel that runs it alone
 * (rows.cu). */
#pragma once

#include "backend/cuda/rows/arguments.h"
#include "backend/cuda/runtime/compiler.h"

/* A prologue's compile-time options. The struct has no padding, so it can be compared as bytes. */
typedef struct mr_prologue {
    int32_t columns, pitch; /* of the input, in elements */
    mr_float_type type, activation_type;
    mr_input_scheme scheme;
    mr_glu glu;
    bool gated, norm, permuted, gathered, power_of_two, prequantized, unused[2];
} mr_prologue;

/* Whether the prologue would leave x as it is. */
bool mr_prologue_is_identity(const mr_prologue *prologue);

/* Whether the scheme has just one scale for a token's whole row. */
bool mr_scheme_scales_tokens(mr_input_scheme scheme);

/* Appends the defines of prologue.cuh, except ACTIVATION, COLUMNS, WARPS and TOKEN_SCALES, which a
 * GEMM defines anyway. */
void mr_prologue_define(mr_buffer *defines, const mr_prologue *prologue);
const char *mr_glu_define(bool gated, mr_glu glu);

/* Fills in the arguments that are the same for every run. Uploads the norm's weight, reordered by
 * `permutation` if that is not NULL. */
mr_status mr_prologue_constants(mr_prologue_arguments *out, mr_gpu *gpu, const mr_rmsnorm *norm,
                                const mr_input_format *quantizer, int32_t columns,
                                const int32_t *permutation, mr_error *err);

/* What the prologue kernel writes. */
typedef enum mr_row_form {
    MR_ROW_VALUES,
    MR_ROW_UNSCALED, /* 16-bit values, but with any per-token scale written separately */
    MR_ROW_CODES,    /* codes and scales, as mr_rows_op lays them out */
} mr_row_form;

typedef struct mr_row_format {
    mr_row_form form;
    mr_float_type type; /* of values */
    int32_t pitch;      /* in elements */
    int32_t pair_span;  /* the SPAN of store_for_wgmma() in operand.cuh, or 0 to keep the order */
} mr_row_format;

/* Appends the defines of write_row.cuh, and returns the warps of a block. */
int mr_rows_define(mr_buffer *defines, const mr_prologue *prologue, mr_row_format output);

/* Requests rows.cu. */
mr_status mr_rows_kernel(mr_kernel **out, mr_gpu *gpu, const mr_prologue *prologue,
                         mr_row_format output, mr_error *err);
mr_status mr_rows_launch(mr_gpu *gpu, const mr_kernel *kernel, bool nvfp4_codes,
                         const mr_rows_arguments *arguments, mr_error *err);
