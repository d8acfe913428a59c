/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

/* A matrix's arrays, laid out as weights.cuh describes. */
typedef struct mr_matrix_arguments {
    const unsigned char *elements, *scales;
    const float *row_factors;
} mr_matrix_arguments;

/* The argument of dequantize.cu and tile_scales.cu. An embedding reads the rows that `tokens`
 * names, where a negative id stands for slots[-1 - id], a token sampled on the device; the
 * matrix has the ids from `first_row` on. Otherwise the rows to read start at `first_row`. */
typedef struct mr_dequantize_arguments {
    mr_matrix_arguments matrix;
    const int *tokens, *slots, *permutation;
    void *output;
    int first_row;
    float scale;
} mr_dequantize_arguments;
