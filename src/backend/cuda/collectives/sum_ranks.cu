/* The second half of a deterministic MR_ALL_REDUCE: adds the gathered terms in rank order.
 *
 * Bound    Latency; the all-gather before it moves the same bytes over a slower link.
 * Block    A thread for each element.
 * Defines  RANKS.
 * Check    The CPU back end's all-reduce, which adds in the same order. */
#include "backend/cuda/collectives/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int THREADS = 32 * MR_COLLECTIVE_WARPS;

extern "C" __global__ void __launch_bounds__(THREADS) sum_ranks(const mr_sum_ranks_arguments a)
{
    u32 i = blockIdx.x * THREADS + threadIdx.x;
    pdl_wait();
    if (i >= a.count) return;
    float sum = a.terms[i];
#pragma unroll
    for (int rank = 1; rank < RANKS; rank++) sum += a.terms[size_t(rank) * a.count + i];
    a.sum[i] = sum;
}
