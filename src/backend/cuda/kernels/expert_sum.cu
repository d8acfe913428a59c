/* expert_sum: adds up each token's results from its experts, weighted, in the order of its choices.
 *
 * Bound    Memory. A thread takes 8 columns.
 * Defines  ACTIVATION, CHOICES, COLUMNS (a multiple of 8), ADDS. */
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(128) expert_sum(const mr_experts_arguments e)
{
    size_t token = blockIdx.x, column = (blockIdx.y * 128 + threadIdx.x) * 8;
    wait_for_inputs();
    if (column >= COLUMNS) return;

    float total[8] = {}, old[8] = {};
    if (ADDS) load8<F32>(old, e.product.output, token * COLUMNS + column);
#pragma unroll
    for (int choice = 0; choice < CHOICES; choice++) {
        float result[8], weight = e.weights[token * CHOICES + choice];
        load8<ACTIVATION>(result, e.product.sums, (token * CHOICES + choice) * COLUMNS + column);
#pragma unroll
        for (int i = 0; i < 8; i++) total[i] = fmaf(weight, result[i], total[i]);
    }
#pragma unroll
    for (int i = 0; i < 8; i++) total[i] += old[i];
    store8<F32>(e.product.output, token * COLUMNS + column, total);
}
