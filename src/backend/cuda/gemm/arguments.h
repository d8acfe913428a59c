/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

#include "backend/cuda/rows/arguments.h"
#include "backend/cuda/weights/arguments.h"

/* A matrix with no more rows than this, such as a router, is bound by latency. */
enum { MR_FEW_ROWS = 512 };

/* The argument of the GEMV and GEMM kernels, and of the epilogue kernel. */
typedef struct mr_gemm_arguments {
    mr_matrix_arguments matrix;
    mr_prologue_arguments prologue;
    /* [split_k][n_tokens][rows]: the partial sums that a GEMM leaves for the epilogue kernel. */
    void *sums;
    const float *bias;
    void *output;
    float *output_scales; /* of an epilogue that quantises */
    float factor; /* the epilogue kernel's scale on all sums, if it has no per-token scales */
    float cap;
    int n_tokens;
    /* The GEMM needs nothing from the kernel before it, which has passed its own PDL wait. So the
     * two run side by side, and this one waits only as it ends, to keep later kernels in order.
     * Only for a matrix of few rows. */
    int concurrent;
    mr_prefetch_arguments prefetch; /* the part of the next matrix to prefetch into L2 */
} mr_gemm_arguments;
