/* read_all: reads a buffer once, to measure the DRAM bandwidth that bounds decode.
 *
 * Bound    Memory.
 * Block    512 threads read 64 KB with streaming loads. The grid's size gives the buffer's. */
#include "backend/cuda/runtime/common.cuh"

extern "C" __global__ void __launch_bounds__(512) read_all(const mr_memory_arguments a)
{
    auto from = static_cast<const uint4 *>(a.from) + u64(blockIdx.x) * 4096 + threadIdx.x;
    u32 sum = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        uint4 word = __ldcs(from + 512 * i);
        sum += word.x ^ word.y ^ word.z ^ word.w;
    }
    if (sum == a.seed) *static_cast<u32 *>(a.to) = sum; /* keeps the loads alive */
}
