/* Spreads the logits of a reduced vocabulary over the whole one (mr_scatter_op). It gathers through
 * the inverse map, so that every logit is written once, and the writes are coalesced.
 *
 * Bound    Latency. So the map is read before the PDL wait.
 * Block    MR_SCATTER_BLOCK logits of one row.
 * Defines  REDUCED and VOCABULARY, the widths of the two rows.
 * Check    The CPU back end's scatter. */
#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int THREADS = 32 * MR_LOGITS_WARPS, PER_THREAD = MR_SCATTER_BLOCK / THREADS;

extern "C" __global__ void __launch_bounds__(THREADS) scatter(const mr_scatter_arguments a)
{
    int first = blockIdx.x * MR_SCATTER_BLOCK + threadIdx.x, columns[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
        columns[i] = first + i * THREADS < VOCABULARY ? a.columns[first + i * THREADS] : -1;
    pdl_wait();

    size_t row = blockIdx.y;
    float logits[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
        logits[i] = columns[i] < 0 ? -INFINITY : a.reduced[row * REDUCED + columns[i]];
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
        if (first + i * THREADS < VOCABULARY)
            a.logits[row * VOCABULARY + first + i * THREADS] = logits[i];
}
