/* copy_words: copies `count` 32-bit words, such as a step's metadata, from pinned host memory.
 *
 * Bound    Latency. The kernel takes less time than cuMemcpy's DMA engine needs to hand over to
 *          the kernels that follow it.
 * Block    A thread for each word. */
#include "backend/cuda/runtime/common.cuh"

extern "C" __global__ void copy_words(const mr_memory_arguments a)
{
    u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < a.count) static_cast<u32 *>(a.to)[i] = static_cast<const u32 *>(a.from)[i];
}
