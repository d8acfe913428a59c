/* The combine step of MoE: each token's output is the weighted sum of its active experts' results,
 * added in top-k order. It also clears the experts' counts for the next operator.
 *
 * Layout   The results are [assignment][COLUMNS] in the activation type. The output is f32.
 * Bound    Memory: each result is read once.
 * Block    (token, range of columns). A thread takes 8 columns if rows are aligned, and otherwise
 *          1.
 * Defines  Those of routing.cuh; ACTIVATION, COLUMNS; ADDS to add the sum to the output.
 * Check    The CPU back end's MoE operator. */
#include "backend/cuda/moe/routing.cuh"

constexpr int VECTOR = COLUMNS % 8 ? 1 : 8;

extern "C" __global__ void __launch_bounds__(128) moe_sum(const mr_moe_arguments e)
{
    size_t token = blockIdx.x, column = (blockIdx.y * 128 + threadIdx.x) * VECTOR;
    pdl_wait();
    if (blockIdx.x + blockIdx.y == 0)
        for (int expert = threadIdx.x; expert < HELD; expert += 128)
            e.routing.counters[expert * MR_COUNT_STRIDE] = 0;
    if (column >= COLUMNS) return;

    float total[8] = {}, old[8] = {};
    if (ADDS) load_vector<F32, VECTOR>(old, e.gemm.output, token * COLUMNS + column);
#pragma unroll
    for (int k = 0; k < N_ACTIVE; k++) {
        float result[8] = {}, weight = e.routing.weights[token * N_ACTIVE + k];
        if (!EXPERT_PARALLEL || weight != 0) /* an absent expert has no result */
            load_vector<ACTIVATION, VECTOR>(result, e.gemm.sums,
                                            (token * N_ACTIVE + k) * COLUMNS + column);
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            total[i] = fmaf(output_weight(weight), result[i], total[i]);
    }
#pragma unroll
    for (int i = 0; i < VECTOR; i++) total[i] += old[i];
    store_vector<F32, VECTOR>(e.gemm.output, token * COLUMNS + column, total);
}
