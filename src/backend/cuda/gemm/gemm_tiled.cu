/* gemm_tiled: a linear for more tokens than streaming takes, but too few to pay for expanding the
 * matrix. See tiling.cuh. Blocks that share rows are neighbours, so that the later ones find them
 * in L2.
 *
 * Defines  Those of tile.cuh; HOPPER; RESIDENT, the blocks that a multiprocessor should hold. */
#if HOPPER
#include "backend/cuda/gemm/tiled_wgmma.cuh"
#else
#include "backend/cuda/gemm/tiled_mma.cuh"
#define CLUSTER
#endif

extern "C" __global__ void CLUSTER __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemm_tiled(const mr_gemm_arguments a)
{
    int first = blockIdx.x * TOKENS, count = min(TOKENS, a.n_tokens - first);
    auto row_of = [=](int i) { return first + i; };
    TiledGemm block(blockIdx.y, blockIdx.z);
    block.start(a.matrix);
    pdl_wait();
    block.multiply(a, count, row_of);
    prefetch_l2_bulk(a.prefetch);
    block.write(a, blockIdx.z, count, row_of);
}
