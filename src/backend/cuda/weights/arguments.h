/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

/* A matrix as weights.cuh describes it. */
typedef struct mr_matrix_arguments {
    const unsigned char *elements, *scales;
    const float *row_factors;
} mr_matrix_arguments;

/* Rows of a matrix, decoded: for each token, or for a range. */
typedef struct mr_dequantize_arguments {
    mr_matrix_arguments matrix;
    const int *tokens, *slots, *permutation;
    void *output;
    int first_row;
    float scale;
} mr_dequantize_arguments;
