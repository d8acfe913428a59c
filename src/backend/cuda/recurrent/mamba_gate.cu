/* mamba_gate: Mamba-2's gated RMSNorm, norm(y * silu(z)). The norm spans several heads, which the
 * recurrence keeps in different blocks.
 *
 * Layout   y is f32 [tokens][WIDTH], and z starts each input row.
 * Bound    Memory for many tokens; for few, the latency of one load and one store.
 * Block    (token, NORM_WIDTH columns), with eight columns to a thread in each pass. In a model's
 *          step it triggers the output projection at once, which then fills its pipelines during
 *          the recurrence.
 * Defines  ACTIVATION; INPUT_PITCH, WIDTH and NORM_WIDTH, all multiples of 8; NORM, or 0 to only
 *          gate; WARPS.
 * Check    The CPU back end's Mamba operator. */
#include "backend/cuda/recurrent/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int THREADS = 32 * WARPS, PASSES = divide_up(NORM_WIDTH, 8 * THREADS);

extern "C" __global__ void __launch_bounds__(THREADS) mamba_gate(const mr_mamba_gate_arguments a)
{
    __shared__ float scratch[WARPS];
    const size_t token = blockIdx.x;
    const int first = blockIdx.y * NORM_WIDTH + 8 * threadIdx.x,
              end = (blockIdx.y + 1) * NORM_WIDTH;
    float weights[PASSES][8], y[PASSES][8] = {}, z[PASSES][8] = {}, squares = 0;
    if (a.early_pdl) pdl_launch_dependents();
#pragma unroll
    for (int pass = 0, column = first; pass < PASSES; pass++, column += 8 * THREADS)
        if (NORM && column < end) load8<F32>(weights[pass], a.norm, column);
    pdl_wait();

#pragma unroll
    for (int pass = 0, column = first; pass < PASSES; pass++, column += 8 * THREADS) {
        if (column >= end) continue;
        load8<F32>(y[pass], a.y, token * WIDTH + column);
        load8<ACTIVATION>(z[pass], a.z, token * INPUT_PITCH + column);
    }
#pragma unroll
    for (int i = 0; i < 8 * PASSES; i++) {
        float &value = y[i / 8][i % 8];
        value = glu<SILU>(z[i / 8][i % 8], value), squares = fmaf(value, value, squares);
    }
    if (NORM) squares = block_reduce<WARPS>(squares, Sum(), scratch);
    const float scale = rsqrtf(squares / NORM_WIDTH + a.epsilon);
#pragma unroll
    for (int pass = 0, column = first; pass < PASSES; pass++, column += 8 * THREADS) {
        if (column >= end) continue;
#pragma unroll
        for (int c = 0; NORM && c < 8; c++) y[pass][c] *= scale * weights[pass][c];
        store8<ACTIVATION>(a.output, token * WIDTH + column, y[pass]);
    }
}
