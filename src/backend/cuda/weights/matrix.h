/* Weights on the device, laid out as kernels/weights.cuh describes. */
#pragma once

#include "backend/cuda/runtime/gpu.h"
#include "backend/cuda/weights/arguments.h"

/* All that a kernel needs to know when it is compiled. It has no padding, so memcmp compares it. */
typedef struct mr_matrix_format {
    int32_t rows, columns;
    mr_code code; /* plain weights are held in the activation type */
    mr_float_type activation_type, scale_type;
    int32_t pitch, scale_pitch; /* bytes */
    int32_t group;              /* columns in a cell, or 0 */
    int32_t zero;
    bool zeros, offsets, row_factors, permuted;
    float table[16];
} mr_matrix_format;

/* The rows of one or more weights of the same storage. */
typedef struct mr_gpu_matrix {
    struct mr_gpu_matrix *next;
    int32_t n_parts, n_users;
    size_t n_rows; /* of all experts; the format's are those of one */
    bool filled;   /* random parts wait for their kernel */
    mr_matrix_format format;
    mr_matrix_arguments arrays;
    const int32_t *permutation;
    const mr_weight *parts[];
} mr_gpu_matrix;

static inline bool mr_matrix_is_plain(const mr_matrix_format *format)
{
    return mr_code_bits(format->code) == 16 && !format->group && !format->row_factors;
}

/* With the zeros that end each row. */
static inline int32_t mr_padded_columns(const mr_matrix_format *format)
{
    return format->pitch * 8 / mr_code_bits(format->code);
}

/* How the device holds a weight, but for `rows` and `row_factors`, which are its matrix's. */
mr_matrix_format mr_matrix_format_of(const mr_weight *weight, mr_float_type activation_type);

int32_t mr_scale_group_bytes(const mr_matrix_format *format);

/* Whether two weights can be rows of one matrix. */
bool mr_weights_agree(const mr_weight *a, const mr_weight *b, mr_float_type activation_type);

/* Starts the upload, unless the device already has these weights. The parts make up `n_experts`
 * equal matrices, one after another. */
mr_status mr_matrix_acquire(mr_gpu_matrix **out, mr_gpu *gpu, const mr_weight *const *parts,
                            int32_t n_parts, int32_t n_experts, mr_float_type activation_type,
                            mr_error *err);
void mr_matrix_release(mr_gpu *gpu, mr_gpu_matrix *matrix);

/* Fills the random weights that are new. */
mr_status mr_matrices_fill(mr_gpu *gpu, mr_error *err);

void mr_matrix_define(mr_buffer *defines, const mr_matrix_format *format);
