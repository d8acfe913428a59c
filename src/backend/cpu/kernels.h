/* The CPU's inner loops. plain.c has them as scalar reference code, and simd.h with vectors for
 * each instruction set. Within a set, a result's bits do not depend on the rest of the batch. */
#pragma once

#include "checkpoint/weight.h"

/* y[t][r] = the sum over c of w[r][c] * x[t][c]. The rows of w and of x have no gaps. */
typedef struct mr_cpu_gemm {
    float *y;
    size_t y_stride;
    const void *w;      /* perhaps unaligned */
    mr_float_type type; /* of w: f32, bf16 or f16 */
    const float *x;
    int32_t n_tokens, n_rows, n_columns;
} mr_cpu_gemm;

typedef struct mr_cpu_kernels {
    const char *name;
    void (*multiply)(const mr_cpu_gemm *gemm);
    /* Dequantises as mr_weight_read_row() does, but in the order of the stored columns. */
    void (*read_stored_rows)(float *values, const mr_weight *weight, int32_t first_row,
                             int32_t n_rows);
    /* For one token, gives the bits of read_stored_rows() and multiply(), sooner; or declines. */
    bool (*gemv)(float *y, const mr_weight *weight, int32_t first_row, int32_t n_rows,
                 const float *x);
    /* A step of online softmax: raises `*largest` to the largest of the values, replaces each value
     * v with exp(v - *largest), and returns their sum. */
    float (*exponentiate)(float *largest, float *values, int32_t count);
    /* Attention's P V: sum[c] = sum[c] * keep + the sum over r of probabilities[r] * rows[r][c] */
    void (*blend)(float *sum, float keep, const float *probabilities, const float *rows,
                  int32_t n_rows, int32_t n_columns);
    /* gates[i] = SiLU(gates[i]) * ups[i] */
    void (*swiglu)(float *gates, const float *ups, int32_t count);
} mr_cpu_kernels;

const mr_cpu_kernels *mr_cpu_plain_kernels(void);
const mr_cpu_kernels *mr_cpu_portable_kernels(void);

/* NULL if this processor lacks the instructions. */
const mr_cpu_kernels *mr_cpu_avx2_kernels(void);
const mr_cpu_kernels *mr_cpu_avx512_kernels(void);
