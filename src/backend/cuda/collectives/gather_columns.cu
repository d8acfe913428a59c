/* The second half of MR_ALL_GATHER: lays the ranks' rows side by side.
 *
 * Layout   Each rank's part is [rows][its own width], and the parts lie part_stride apart.
 * Bound    Memory, or latency for a few rows. So a thread issues all its loads before any store.
 * Block    (row, MR_GATHER_BLOCK vectors of that row, rank).
 * Defines  RANKS; VECTOR_BYTES, which divides every start. ONLY_WIDTH is 0, or the width of the one
 *          part that there is, whose rows are then repeated or cut short for each rank.
 * Check    The CPU back end's all-gather. */
#include "backend/cuda/collectives/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int THREADS = 32 * MR_COLLECTIVE_WARPS, PER_THREAD = MR_GATHER_BLOCK / THREADS;

#if VECTOR_BYTES == 16
using Vector = uint4;
#elif VECTOR_BYTES == 8
using Vector = uint2;
#elif VECTOR_BYTES == 4
using Vector = u32;
#else
using Vector = u16;
#endif

extern "C" __global__ void __launch_bounds__(THREADS) gather_columns(const mr_gather_arguments a)
{
    size_t row = blockIdx.x;
    int rank = blockIdx.z, start = a.starts[rank], width = a.starts[rank + 1] - start;
    int pitch = ONLY_WIDTH ? ONLY_WIDTH : width, first = blockIdx.y * MR_GATHER_BLOCK + threadIdx.x;
    const Vector *from = static_cast<const Vector *>(a.parts) + rank * a.part_stride + row * pitch;
    Vector *to = static_cast<Vector *>(a.output) + row * a.starts[RANKS] + start;
    pdl_wait();

    Vector vectors[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++) {
        int column = first + i * THREADS;
        if (column < width) vectors[i] = from[ONLY_WIDTH ? column % pitch : column];
    }
#pragma unroll
    for (int i = 0; i < PER_THREAD; i++)
        if (first + i * THREADS < width) to[first + i * THREADS] = vectors[i];
}
