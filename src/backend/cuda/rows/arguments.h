/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

#include "backend/cuda/runtime/arguments.h"

/* The input step of row.cuh. */
typedef struct mr_prologue_arguments {
    const void *x, *up;
    const void *scales;     /* of an x that is already quantised */
    const int *row_indices; /* row i is x[picked_rows[i]]; may be NULL */
    const int *permutation;
    const float *norm_weight;
    float epsilon;
    float scale, bound, zero; /* the quantiser's */
} mr_prologue_arguments;

typedef struct mr_rows_arguments {
    mr_prologue_arguments prologue;
    void *output, *output_scales;
    int n_tokens;
    int early_pdl; /* the product that follows may start to fetch its weights */
} mr_rows_arguments;

typedef struct mr_merge_arguments {
    const void *input, *second;
    float *output;
    mr_rmsnorm_arguments norms[3]; /* of the input, the second and their sum */
    float scale;
} mr_merge_arguments;
