/* Products on cuBLASLt. */
#pragma once

#include "backend/cuda/runtime/gpu.h"

#define MR_BLAS_HEURISTICS 4

typedef enum mr_blas_scaling {
    MR_BLAS_UNSCALED,
    MR_BLAS_OUTER, /* an f32 factor for each row and for each token; sm_90 only */
    MR_BLAS_NVFP4, /* both sides are E2M1, with E4M3 scales in the tiled layout; Blackwell only */
} mr_blas_scaling;

/* y[tokens][rows] = or += x[tokens][columns] w[rows][columns]^T */
typedef struct mr_blas_gemm {
    const void *w, *x;
    void *y;
    mr_float_type w_type, x_type, y_type;
    int32_t rows, columns, tokens, y_pitch;
    bool add;
    mr_blas_scaling scaling;
    const void *w_scales, *x_scales;
    int32_t heuristic; /* which of the library's suggestions to take, or its last */
} mr_blas_gemm;

/* Opens the library in the background, since that takes as long as uploading 4 GB. If it is
 * missing, every product is refused. */
mr_status mr_blas_request(mr_gpu *gpu, mr_error *err);
void mr_blas_close(mr_gpu *gpu);

/* Asks whether the library is there and has a kernel for the product, and runs nothing. */
mr_status mr_blas_check(const mr_gpu *gpu, const mr_blas_gemm *gemm, mr_error *err);
mr_status mr_blas_multiply(mr_gpu *gpu, const mr_blas_gemm *gemm, mr_error *err);
