/* delta_norm: the gated RMSNorm of delta_scan's output, in place. Fusing it into the scan would put
 * a whole head on one SM, and lengthen the one part of the work that is serial.
 *
 * Bound    Memory.
 * Block    (token, WARPS * 256 columns), with eight columns to a thread.
 * Defines  Those of delta.cuh; WARPS.
 * Check    The CPU back end's delta operator. */
#include "backend/cuda/recurrent/delta.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS) delta_norm(const mr_delta_arguments a)
{
    size_t token = a.first + blockIdx.x;
    int column = 8 * (blockIdx.y * 32 * WARPS + threadIdx.x);
    bool active = column < OUTPUT_PITCH; /* inactive threads stay for the shuffles */
    float weights[8], y[8] = {}, z[8] = {}, squares = 0;
    load8<F32>(weights, a.norm, column % VALUE_SIZE);
    pdl_wait();

    if (active) {
        load8<ACTIVATION>(y, a.output, token * OUTPUT_PITCH + column);
        load_inputs(z, a, token * INPUT_PITCH + Z_COLUMN + column);
    }
#pragma unroll
    for (float value : y) squares += value * value;
    squares = warp_reduce<1, VALUE_SIZE / 16>(squares, Sum());
    /* The scan omits q's factor of 1 / sqrt(KEY_SIZE). RMSNorm cancels it, except in epsilon. */
    float scale = rsqrtf(squares / VALUE_SIZE + a.epsilon * KEY_SIZE);
#pragma unroll
    for (int i = 0; i < 8; i++) y[i] *= scale * weights[i] * gated(z[i], 1);
    if (active) store8<ACTIVATION>(a.output, token * OUTPUT_PITCH + column, y);
}
