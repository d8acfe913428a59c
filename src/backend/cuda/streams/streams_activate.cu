/* streams_activate: between a hyper-connection's GEMMs. It turns the first one's products into the
 * second one's input, and into the weights of the next injection.
 *
 * Bound    Latency.
 * Block    (token, THREADS of its products).
 * Defines  Those of streams.cuh.
 * Check    The CPU back end's hyper-connection. */
#include "backend/cuda/streams/streams.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) streams_activate(const mr_streams_arguments a)
{
    const size_t token = blockIdx.x;
    const int row = blockIdx.y * THREADS + threadIdx.x;
    pdl_wait();
    if (row >= a.down_rows) return;
    const float product = a.low[token * LOW_PITCH + row];
    if (row < RANK)
        store<ACTIVATION>(a.activated, token * RANK + row, low_activation(product));
    else
        weight_of(a, token, row - RANK) = injection_weight(product);
}
