/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

#include "backend/cuda/rows/arguments.h"
#include "backend/cuda/weights/arguments.h"

/* For our products and for the output kernel. */
typedef struct mr_gemm_arguments {
    mr_matrix_arguments matrix;
    mr_prologue_arguments prologue;
    void *sums; /* [splits][n_tokens][rows], where the output step is a kernel of its own */
    const float *bias;
    void *output;
    float factor; /* the output kernel's, where there are no token factors */
    float cap;
    int n_tokens;
    mr_prefetch_arguments prefetch; /* of the next matrix */
} mr_gemm_arguments;

typedef struct mr_tma_gemm_arguments {
    mr_tensor_map weights, x;
    mr_gemm_arguments gemm;
} mr_tma_gemm_arguments;
