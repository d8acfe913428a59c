/* The GEMM epilogue, which all our GEMM kernels share. It takes a row's f32 sum through the row
 * factor and the bias, then an activation or a soft cap, and stores the result or adds it to the
 * residual stream.
 *
 * Defines  ROWS, COLUMNS; SPLIT_K; EPILOGUE, and OUTPUT_GLU for its activation; ROW_FACTORS,
 *          TOKEN_SCALES, BIAS and CAPPED, each 0 or 1; OUTPUT_TYPE, OUTPUT_PITCH (elements);
 *          OUTPUT_ALIGNED if output rows are whole, aligned vectors of 8. */
#pragma once

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/runtime/common.cuh"

enum Epilogue { STORE, ADD, GLU, RELU2 };

/* With a GLU, output i comes from gate row i and up row OUTPUTS + i. */
constexpr int OUTPUTS = EPILOGUE == GLU ? ROWS / 2 : ROWS;

/* The adjacent outputs that a thread can load or store at once. */
constexpr int OUTPUT_VECTOR = OUTPUT_ALIGNED ? 8 : 1;

/* Where the tiled and TMA GEMMs divide K for split-K. The cuts are at multiples of 256 columns, so
 * they are the same for every TILE_K. */
INLINE int first_column_of_split(int split)
{
    return min(divide_up(COLUMNS, 256) * split / SPLIT_K * 256, COLUMNS);
}

/* A token's activation scale. With TOKEN_SCALES, x holds unscaled codes, and the prologue kernel
 * has written a scale for each token. */
INLINE float token_scale(const mr_gemm_arguments &a, int row_of_x)
{
    return TOKEN_SCALES ? load<F32>(a.prologue.scales, row_of_x) : 1;
}

/* The row factor and the bias of one output: [0] for its row, and with a GLU [1] for its up row. */
struct EpilogueTerms {
    float factor[2] = {1, 1}, bias[2] = {};

    EpilogueTerms() = default;
    INLINE EpilogueTerms(const mr_gemm_arguments &a, int output)
    {
#pragma unroll
        for (int i = 0; i < ROWS / OUTPUTS; i++) {
            if (ROW_FACTORS) factor[i] = a.matrix.row_factors[i * OUTPUTS + output];
            if (BIAS) bias[i] = a.bias[i * OUTPUTS + output];
        }
    }
    INLINE float apply(int i, float sum) const
    {
        if (ROW_FACTORS) sum *= factor[i];
        return BIAS ? sum + bias[i] : sum;
    }
};

/* An output's final value. `up` is used only with a GLU, where `sum` is the gate's. */
INLINE float apply_epilogue(const mr_gemm_arguments &a, const EpilogueTerms &terms, float sum,
                            float up)
{
    float y = terms.apply(0, sum);
    if (EPILOGUE == GLU) return glu<OUTPUT_GLU>(y, terms.apply(1, up));
    if (EPILOGUE == RELU2) return y < 0 ? 0 : y * y; /* NaN stays */
    return CAPPED ? a.cap * tanhf(y / a.cap) : y;
}

/* Prefetches an output's EpilogueTerms into L2, so that the epilogue does not wait for DRAM. */
INLINE void prefetch_terms(const mr_gemm_arguments &a, int output)
{
    for (int row = output; row < ROWS; row += OUTPUTS) {
        if (ROW_FACTORS) prefetch_l2(a.matrix.row_factors + row);
        if (BIAS) prefetch_l2(a.bias + row);
    }
}

INLINE void write_output(const mr_gemm_arguments &a, int token, int output, float y)
{
    size_t at = size_t(token) * OUTPUT_PITCH + output;
    /* Each element has one writer, so the order is fixed. The atomic is used only because it does
     * not wait for the old value. */
    if (EPILOGUE == ADD)
        atomicAdd(static_cast<float *>(a.output) + at, y);
    else
        store<OUTPUT_TYPE>(a.output, at, y);
}

/* Applies the epilogue and writes the output. With split-K, writes this split's partial sums for
 * epilogue.cu instead. */
INLINE void write_result(const mr_gemm_arguments &a, int split, int token, int output,
                         const EpilogueTerms &terms, float sum, float up)
{
    if (SPLIT_K == 1) return write_output(a, token, output, apply_epilogue(a, terms, sum, up));
    float *sums = static_cast<float *>(a.sums) + (size_t(split) * a.n_tokens + token) * ROWS;
    sums[output] = sum;
    if (EPILOGUE == GLU) sums[OUTPUTS + output] = up;
}
