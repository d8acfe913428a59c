/* moe_sum: adds up each token's results from its experts, weighted, in the order of its choices.
 *
 * Bound    Memory. A thread takes 8 columns where rows keep their alignment, and otherwise 1.
 * Defines  ACTIVATION, CHOICES, COLUMNS, ADDS. */
#include "backend/cuda/moe/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int RUN = COLUMNS % 8 ? 1 : 8;

extern "C" __global__ void __launch_bounds__(128) moe_sum(const mr_moe_arguments e)
{
    size_t token = blockIdx.x, column = (blockIdx.y * 128 + threadIdx.x) * RUN;
    pdl_wait();
    if (column >= COLUMNS) return;

    float total[8] = {}, old[8] = {};
    if (ADDS) load_vector<F32, RUN>(old, e.product.output, token * COLUMNS + column);
#pragma unroll
    for (int choice = 0; choice < CHOICES; choice++) {
        float result[8], weight = e.weights[token * CHOICES + choice];
        load_vector<ACTIVATION, RUN>(result, e.product.sums,
                                     (token * CHOICES + choice) * COLUMNS + column);
#pragma unroll
        for (int i = 0; i < RUN; i++) total[i] = fmaf(weight, result[i], total[i]);
    }
#pragma unroll
    for (int i = 0; i < RUN; i++) total[i] += old[i];
    store_vector<F32, RUN>(e.product.output, token * COLUMNS + column, total);
}
