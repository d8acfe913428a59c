/* copy_words: brings a step's description from pinned host memory. A kernel does this in less time
 * than the copy engine takes to hand over to the kernels behind it. */
#include "backend/cuda/runtime/common.cuh"

extern "C" __global__ void copy_words(const mr_memory_arguments a)
{
    u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < a.count) static_cast<u32 *>(a.to)[i] = static_cast<const u32 *>(a.from)[i];
}
