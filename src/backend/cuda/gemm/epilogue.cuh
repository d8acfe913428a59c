/* The output step of a linear: from a row's sum to its place in the output.
 *
 * Defines  ROWS, COLUMNS, ROW_FACTORS, TOKEN_FACTORS, BIAS, CAPPED, EPILOGUE, OUTPUT_GATE,
 *          OUTPUT_TYPE, OUTPUT_PITCH (elements), OUTPUT_ALIGNED if its rows are whole, aligned runs
 *          of 8, and SPLITS: the number of partial sums into which the columns are cut. */
#pragma once

#include "backend/cuda/gemm/arguments.h"
#include "backend/cuda/runtime/common.cuh"

enum Epilogue { STORE, ADD, GLU };

/* When gated, output i comes from rows i and OUTPUTS + i. */
constexpr int OUTPUTS = EPILOGUE == GLU ? ROWS / 2 : ROWS;

/* The adjacent outputs that a thread can take together. */
constexpr int OUTPUT_VECTOR = OUTPUT_ALIGNED ? 8 : 1;

/* Where the tiled products cut the columns, whatever their own width. */
INLINE int first_column_of_split(int split)
{
    return min(divide_up(COLUMNS, 256) * split / SPLIT_K * 256, COLUMNS);
}

/* With TOKEN_FACTORS, x holds bare codes and the rows kernel left their scales. */
INLINE float token_scale(const mr_gemm_arguments &a, int row_of_x)
{
    return TOKEN_SCALES ? load<F32>(a.prologue.scales, row_of_x) : 1;
}

/* The constants of one output: of its row, and when gated of its up row too. */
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

/* `up` matters only when gated. */
INLINE float apply_epilogue(const mr_gemm_arguments &a, const EpilogueTerms &terms, float sum,
                            float up)
{
    float y = terms.apply(0, sum);
    if (EPILOGUE == GLU) return glu<OUTPUT_GLU>(y, terms.apply(1, up));
    return CAPPED ? a.cap * tanhf(y / a.cap) : y;
}

/* Brings an output's Terms into L2, so that the kernel's end does not wait for DRAM. */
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
    /* Each element has one writer. The atomic only saves waiting for the old value. */
    if (EPILOGUE == ADD)
        atomicAdd(static_cast<float *>(a.output) + at, y);
    else
        store<OUTPUT_TYPE>(a.output, at, y);
}

/* How a product of ours ends. One of several splits leaves its sums for the output kernel. */
INLINE void write_result(const mr_gemm_arguments &a, int split, int token, int output,
                         const EpilogueTerms &terms, float sum, float up)
{
    if (SPLIT_K == 1) return write_output(a, token, output, apply_epilogue(a, terms, sum, up));
    float *sums = static_cast<float *>(a.sums) + (size_t(split) * a.n_tokens + token) * ROWS;
    sums[output] = sum;
    if (EPILOGUE == GLU) sums[OUTPUTS + output] = up;
}
