/* GEMMs on cuBLASLt. */
#pragma once

#include "backend/cuda/runtime/gpu.h"

#define MR_BLAS_HEURISTICS 4

typedef enum mr_blas_scaling {
    MR_BLAS_UNSCALED,
    MR_BLAS_OUTER, /* an f32 scale for each weight row and for each token; sm_90 only */
    MR_BLAS_NVFP4, /* w and x are E2M1, with E4M3 scales in the tiled layout; Blackwell only */
} mr_blas_scaling;

/* y[tokens][rows] = x[tokens][columns] w[rows][columns]^T, or with `add`, y += the same. */
typedef struct mr_blas_gemm {
    const void *w, *x;
    void *y;
    mr_float_type w_type, x_type, y_type;
    int32_t rows, columns, tokens, y_pitch;
    bool add;
    mr_blas_scaling scaling;
    const void *w_scales, *x_scales;
    int32_t heuristic; /* an index into the heuristic's results; past their end, the last */
} mr_blas_gemm;

/* Opens cuBLASLt in the background, since that takes as long as uploading 4 GB. A missing library
 * is no error here; mr_blas_check() then refuses every GEMM. */
mr_status mr_blas_request(mr_gpu *gpu, mr_error *err);
void mr_blas_close(mr_gpu *gpu);

/* Checks that cuBLASLt is there and has a kernel for the GEMM. Runs nothing. */
mr_status mr_blas_check(const mr_gpu *gpu, const mr_blas_gemm *gemm, mr_error *err);
mr_status mr_blas_multiply(mr_gpu *gpu, const mr_blas_gemm *gemm, mr_error *err);
