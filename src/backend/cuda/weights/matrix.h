/* Weight matrices on the device, laid out as weights.cuh describes. */
#pragma once

#include "backend/cuda/runtime/gpu.h"
#include "backend/cuda/weights/arguments.h"

/* The rows of block-scaled FP8 that share their scales on the device: the most that a warp of the
 * TMA GEMM holds. The checkpoint's blocks are usually taller, and repeat their scales. */
#define MR_BLOCK_SCALE_ROWS 32

/* What a kernel is told of a matrix at compile time. The struct has no padding, so it can be
 * compared as bytes. */
typedef struct mr_matrix_format {
    int32_t rows, columns;
    mr_code code; /* unquantised weights are held in the activation type */
    mr_float_type activation_type, scale_type;
    int32_t pitch, scale_pitch; /* bytes in a row of elements, and in a row of scales */
    int32_t group;              /* columns in a scale group, or 0 if there are no groups */
    int32_t scale_rows;         /* rows that share a row of scales: 1 or MR_BLOCK_SCALE_ROWS */
    int32_t zero;
    bool zeros, offsets, row_factors, permuted;
    float table[16];
} mr_matrix_format;

/* One or more weights with the same storage, such as q, k and v, stacked by rows. Operators that
 * use the same weights share the matrix, which is reference-counted. */
typedef struct mr_gpu_matrix {
    struct mr_gpu_matrix *next;
    int32_t n_parts, n_users;
    size_t n_rows; /* of all experts together; format.rows is of one expert */
    bool filled;   /* mr_matrices_fill() has generated any random parts */
    mr_matrix_format format;
    mr_matrix_arguments arrays;
    const int32_t *permutation;
    const mr_weight *parts[];
} mr_gpu_matrix;

/* Whether the elements are the weights themselves, in 16 bits, with no scale of any kind. */
static inline bool mr_matrix_is_plain(const mr_matrix_format *format)
{
    return mr_code_bits(format->code) == 16 && !format->group && !format->row_factors;
}

/* The columns of a row, including the zeros that pad it to 16 bytes. */
static inline int32_t mr_padded_columns(const mr_matrix_format *format)
{
    return format->pitch * 8 / mr_code_bits(format->code);
}

/* The format in which the device holds a weight. `rows` and `row_factors` are left unset, since
 * they depend on the matrix's other parts. */
mr_matrix_format mr_matrix_format_of(const mr_weight *weight, mr_float_type activation_type);

/* The bytes of one scale group's scale, zero point and offset. */
int32_t mr_scale_group_bytes(const mr_matrix_format *format);

/* Whether two weights can be stacked into one matrix. */
bool mr_weights_agree(const mr_weight *a, const mr_weight *b, mr_float_type activation_type);

/* Returns the matrix of `parts`, and starts its upload unless the device already has it. The parts
 * make up `n_experts` equal matrices, stored one after another. */
mr_status mr_matrix_acquire(mr_gpu_matrix **out, mr_gpu *gpu, const mr_weight *const *parts,
                            int32_t n_parts, int32_t n_experts, mr_float_type activation_type,
                            mr_error *err);
void mr_matrix_release(mr_gpu *gpu, mr_gpu_matrix *matrix);

/* Generates the random weights of the matrices acquired since the last call. */
mr_status mr_matrices_fill(mr_gpu *gpu, mr_error *err);

/* Appends the defines of weights.cuh. */
void mr_matrix_define(mr_buffer *defines, const mr_matrix_format *format);
