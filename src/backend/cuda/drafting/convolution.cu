/* The dynamic convolution of DFlash 2 (mr_convolution_op).
 *
 * Bound    Latency. So the base weights and the token's place in its run are loaded before the PDL
 *          wait, and all else at once after it.
 * Block    (token, stretch of its row). A thread takes VECTOR adjacent columns of one group.
 * Defines  COLUMNS, TAPS, GROUP_SIZE, WARPS; VECTOR, which is 8 or 1; INPUT_TYPE, OUTPUT_TYPE;
 *          DYNAMIC_PITCH; ADDS to add to the output rather than overwrite it.
 * Check    The CPU back end's convolution. */
#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/runtime/common.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    convolution(const mr_convolution_arguments a)
{
    int token = blockIdx.x, column = (blockIdx.y * 32 * WARPS + threadIdx.x) * VECTOR;
    if (column >= COLUMNS) return;
    int n_before = token - a.first_token[a.sequences[token]];
    float base[TAPS][8];
#pragma unroll
    for (int j = 0; j < TAPS; j++) load_vector<F32, VECTOR>(base[j], a.base, j * COLUMNS + column);
    pdl_wait();

    size_t at = size_t(token) * COLUMNS + column;
    const float *dynamic = a.dynamic + size_t(token) * DYNAMIC_PITCH + column / GROUP_SIZE;
    float sum[8] = {}, x[TAPS][8] = {}, weight[TAPS] = {};
    if (ADDS) load_vector<OUTPUT_TYPE, VECTOR>(sum, a.output, at);
#pragma unroll
    for (int j = 0; j < TAPS; j++) {
        if (j > n_before) continue;
        load_vector<INPUT_TYPE, VECTOR>(x[j], a.input, at - j * COLUMNS);
        weight[j] = dynamic[j * (COLUMNS / GROUP_SIZE)];
    }
#pragma unroll
    for (int j = 0; j < TAPS; j++)
#pragma unroll
        for (int i = 0; i < VECTOR; i++) sum[i] = fmaf(base[j][i] + weight[j], x[j][i], sum[i]);
    store_vector<OUTPUT_TYPE, VECTOR>(a.output, at, sum);
}
