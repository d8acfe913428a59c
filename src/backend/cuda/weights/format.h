/* The format of a weight matrix on the device: the host's view of the layout in weights.cuh. */
#pragma once

#include "checkpoint/weight.h"

/* The rows of block-scaled FP8 that share their scales on the device: the most that a warp of the
 * TMA GEMM holds. The checkpoint's blocks are usually taller, and repeat their scales. */
#define MR_BLOCK_SCALE_ROWS 32

/* A row's scales are a series of records, each for so many columns. */
#define MR_RECORD_COLUMNS 128

/* What a kernel is told of a matrix at compile time. The struct has no padding, so it can be
 * compared as bytes. */
typedef struct mr_matrix_format {
    int32_t rows, columns;
    mr_code code; /* unquantised weights are held in the activation type */
    mr_float_type activation_type, scale_type;
    int32_t bits, high_bits;    /* of each code: among the elements, and in the records */
    int32_t pitch, scale_pitch; /* bytes in a row of elements, and in a row of scales */
    int32_t group;              /* columns in a scale group, or 0 if there are no groups */
    int32_t scale_rows;         /* rows that share a row of scales: 1 or MR_BLOCK_SCALE_ROWS */
    /* With subscales, `group` is the weight's subgroup, and a super-group lies in one group. */
    mr_subscale_type subscale_type;
    int32_t super_group;
    int32_t group_bytes;                              /* that a record has for each group */
    int32_t groups_at, super_groups_at, record_bytes; /* two offsets in a record, and its size */
    int32_t zero;
    bool zeros, offsets, row_factors, permuted;
    float table[16];
} mr_matrix_format;

/* The format in which the device holds a weight. `rows` and `row_factors` are left unset, since
 * they depend on the matrix's other parts. */
mr_matrix_format mr_matrix_format_of(const mr_weight *weight, mr_float_type activation_type);

/* Whether the elements are the weights themselves, in 16 bits, with no scale of any kind. */
static inline bool mr_matrix_is_plain(const mr_matrix_format *format)
{
    return format->bits == 16 && !format->group && !format->row_factors;
}

/* Whether the codes are held as bit planes, and not as the weight has them. */
static inline bool mr_matrix_has_planes(const mr_matrix_format *format)
{
    return format->bits == 2 || format->high_bits;
}

/* VEC_BITS in weights.cuh: the bits that a code has in a register, where 2 become a nibble. */
static inline int32_t mr_matrix_vec_bits(const mr_matrix_format *format)
{
    return MR_MAX(format->bits, 4);
}

/* The columns of a row, including the zeros that pad it to 16 bytes. */
static inline int32_t mr_padded_columns(const mr_matrix_format *format)
{
    return format->pitch * 8 / format->bits;
}

/* SCALE_STRIDE in the kernels: the shared memory for a row's scales in a tile of `tile_k` columns.
 * cp.async moves at least 4 bytes. */
static inline int32_t mr_tile_scale_bytes(const mr_matrix_format *format, int32_t tile_k)
{
    return format->group ? MR_MAX(4, tile_k / MR_RECORD_COLUMNS * format->record_bytes) : 0;
}

/* Appends the defines of weights.cuh. */
void mr_matrix_define(mr_buffer *defines, const mr_matrix_format *format);
