/* The input step of kernels/row.cuh, and the kernel that runs it alone. */
#pragma once

#include "backend/cuda/rows/arguments.h"
#include "backend/cuda/runtime/compiler.h"

/* What a kernel needs to know when it is compiled. It has no padding, so memcmp compares it. */
typedef struct mr_prologue {
    int32_t columns, pitch; /* elements */
    mr_float_type type, activation_type;
    mr_input_scheme scheme;
    mr_glu glu;
    bool gated, norm, permuted, gathered, power_of_two, prequantized, unused[2];
} mr_prologue;

/* Whether the step would leave x as it is. */
bool mr_prologue_is_identity(const mr_prologue *prologue);

/* Whether one scale serves a token's whole row. */
bool mr_scheme_scales_tokens(mr_input_scheme scheme);

/* All but ACTIVATION, COLUMNS and TOKEN_FACTORS, which a product defines anyway. */
void mr_prologue_define(mr_buffer *defines, const mr_prologue *prologue);
const char *mr_glu_define(bool gated, mr_glu glu);

/* The arguments that never change. Uploads the norm's weight, in the order of `permutation`. */
mr_status mr_prologue_constants(mr_prologue_arguments *out, mr_gpu *gpu, const mr_rmsnorm *norm,
                                const mr_input_format *quantizer, int32_t columns,
                                const int32_t *permutation, mr_error *err);

typedef enum mr_row_form {
    MR_ROW_VALUES,
    MR_ROW_UNSCALED, /* likewise, but a scale for a whole token is written apart */
    MR_ROW_CODES,    /* and scales, as mr_rows_op lays them out */
} mr_row_form;

/* `type` is that of the values. */
mr_status mr_rows_kernel(mr_kernel **out, mr_gpu *gpu, const mr_prologue *prologue,
                         mr_row_form form, mr_float_type type, int32_t pitch, mr_error *err);
mr_status mr_rows_launch(mr_gpu *gpu, const mr_kernel *kernel, bool nvfp4_codes,
                         const mr_rows_arguments *arguments, mr_error *err);
