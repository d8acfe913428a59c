/* The epilogue as a kernel of its own. It follows cuBLASLt, a split-K GEMM of ours without
 * clusters, or gate and up GEMMs that could not be merged.
 *
 * Layout   The sums are [split][token][row], in SUM_TYPE.
 * Bound    Memory: each sum is read once.
 * Block    (token, range of outputs). A thread takes OUTPUT_VECTOR adjacent outputs, and adds their
 *          splits in order, so the result is repeatable.
 * Defines  Those of epilogue.cuh; SUM_TYPE.
 * Check    The CPU back end's linear. */
#include "backend/cuda/gemm/epilogue.cuh"

INLINE void reduce_split_k(float (&total)[8], const mr_gemm_arguments &a, int token, int row)
{
#pragma unroll
    for (int split = 0; split < SPLIT_K; split++) {
        size_t at = (size_t(split) * a.n_tokens + token) * ROWS + row;
        float sums[8];
        load_vector<SUM_TYPE, OUTPUT_VECTOR>(sums, a.sums, at);
#pragma unroll
        for (int i = 0; i < OUTPUT_VECTOR; i++) total[i] += sums[i];
    }
}

extern "C" __global__ void __launch_bounds__(128) epilogue(const mr_gemm_arguments a)
{
    int token = blockIdx.x, first = (blockIdx.y * 128 + threadIdx.x) * OUTPUT_VECTOR;
    pdl_wait();
    if (first >= OUTPUTS) return;

    size_t at = size_t(token) * OUTPUT_PITCH + first;
    float y[8] = {}, up[8] = {}, old[8] = {};
    if (EPILOGUE == ADD) load_vector<F32, OUTPUT_VECTOR>(old, a.output, at);
    reduce_split_k(y, a, token, first);
    if (EPILOGUE == GLU) reduce_split_k(up, a, token, OUTPUTS + first);
    float factor = TOKEN_SCALES ? token_scale(a, token) : a.factor;
#pragma unroll
    for (int i = 0; i < OUTPUT_VECTOR; i++)
        y[i] = old[i] + apply_epilogue(a, {a, first + i}, y[i] * factor, up[i] * factor);
    store_vector<OUTPUT_TYPE, OUTPUT_VECTOR>(a.output, at, y);
}
