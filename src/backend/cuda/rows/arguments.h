/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

#include "backend/cuda/runtime/arguments.h"

/* The arguments of the prologue (prologue.cuh). */
typedef struct mr_prologue_arguments {
    const void *x, *up;
    const void *scales;     /* the scales of an x that is already quantised */
    const int *row_indices; /* token i reads row row_indices[i] of x; may be NULL */
    const int *permutation;
    const float *norm_weight;
    float epsilon;
    float scale, bound, zero; /* of the activation quantiser, as in mr_input_format */
} mr_prologue_arguments;

typedef struct mr_rows_arguments {
    mr_prologue_arguments prologue;
    void *output, *output_scales;
    int n_tokens;
    void *copy;    /* NULL, or where to leave the rows as they were before quantising, in 16 bits */
    int early_pdl; /* trigger the next kernel before the PDL wait, so that it can load weights */
} mr_rows_arguments;

typedef struct mr_merge_arguments {
    const void *input, *second;
    float *output;
    mr_rmsnorm_arguments norms[3]; /* for `input`, for `second` and for their sum */
    float scale;
} mr_merge_arguments;
