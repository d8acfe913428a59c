/* streams_mix: after a hyper-connection's GEMMs, the mean of the normed streams under their gates.
 *
 * Bound    Memory.
 * Block    (token, 8 THREADS columns).
 * Defines  Those of streams.cuh.
 * Check    The CPU back end's hyper-connection. */
#include "backend/cuda/streams/streams.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) streams_mix(const mr_streams_arguments a)
{
    const size_t token = blockIdx.x;
    const int column = 8 * (blockIdx.y * THREADS + threadIdx.x);
    pdl_wait();
    if (column >= WIDTH) return;
    float mean[8] = {};
#pragma unroll 4
    for (int stream = 0; stream < STREAMS; stream++) {
        float x[8], gates[8];
        load8<ACTIVATION>(x, a.normed, token * ALL_COLUMNS + stream * WIDTH + column);
        load8<ACTIVATION>(gates, a.gates, token * ALL_COLUMNS + stream * WIDTH + column);
#pragma unroll
        for (int i = 0; i < 8; i++) mean[i] += fast_sigmoid(gates[i]) * x[i] * (1.0f / STREAMS);
    }
    if (a.output_in_f32)
        store8<F32>(a.output, token * WIDTH + column, mean);
    else
        store8<ACTIVATION>(a.output, token * WIDTH + column, mean);
}
