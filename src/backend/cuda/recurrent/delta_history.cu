/* delta_history: writes the conv state after delta_recurrent's runs of any length. Such a run wraps
 * around the ring, so no head may write there until all have read it.
 *
 * Bound    Latency.
 * Block    (a share of the channels, sequence).
 * Defines  Those of delta.cuh; WARPS.
 * Check    The CPU back end's delta and Mamba operators. */
#include "backend/cuda/recurrent/delta.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS) delta_history(const mr_delta_arguments a)
{
    const Run run(a, a.first + blockIdx.y);
    const int column = blockIdx.x * 32 * WARPS + threadIdx.x;
    pdl_wait();
    if (column < CHANNELS) store_conv_state(a, run, column);
}
