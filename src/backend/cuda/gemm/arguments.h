/* The arguments of this folder's kernels. Both the host and the kernels include this. */
#pragma once

#ifndef __cplusplus
#include <stdalign.h>
#endif

#include "backend/cuda/rows/arguments.h"
#include "backend/cuda/weights/arguments.h"

/* Weights to bring into L2: `size` bytes for each warp, `stride` apart. */
typedef struct mr_prefetch_arguments {
    const unsigned char *base; /* NULL outside a model's step */
    unsigned stride, size;
} mr_prefetch_arguments;

/* For our products and for the output kernel. */
typedef struct mr_gemm_arguments {
    mr_matrix_arguments matrix;
    mr_prologue_arguments input;
    void *sums; /* [splits][n_tokens][rows], where the output step is a kernel of its own */
    const float *bias;
    void *output;
    float factor; /* the output kernel's, where there are no token factors */
    float cap;
    int n_tokens;
    mr_prefetch_arguments ahead; /* of the next matrix */
} mr_gemm_arguments;

/* A CUtensorMap. */
typedef struct mr_tensor_map {
    alignas(128) unsigned long long opaque[16];
} mr_tensor_map;

typedef struct mr_tma_gemm_arguments {
    mr_tensor_map weights, x;
    mr_gemm_arguments product;
} mr_tma_gemm_arguments;
