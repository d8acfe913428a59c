/* moe_gemm: one of the two products of all experts, in one launch. See tiling.cuh.
 *
 * Block    (rows, tile of moe_group). The grid covers the most tiles that there could be. Gate
 *          and up gather their tokens' rows of x; both products write the row of each use.
 * Defines  Those of tiled.cu; USES_PER_ROW of x. */
#if HOPPER
#include "backend/cuda/gemm/tiled_wgmma.cuh"
#else
#include "backend/cuda/gemm/tiled_mma.cuh"
#endif
#include "backend/cuda/moe/arguments.h"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    moe_gemm(const mr_moe_arguments e)
{
    __shared__ int assignments[TOKENS];
    pdl_wait();
    if (blockIdx.y >= *e.n_tiles) return;
    mr_expert_tile tile = e.tiles[blockIdx.y];
    mr_gemm_arguments a = of_expert(e.gemm, tile.expert);

    TiledGemm block(blockIdx.x, 0);
    block.start(a.matrix);
    for (int i = threadIdx.x; i < TOKENS; i += THREADS)
        assignments[i] = i < tile.count ? e.assignments[tile.first + i] : 0;
    __syncthreads();
    block.multiply(a, tile.count, [&](int i) { return u32(assignments[i]) / ASSIGNMENTS_PER_ROW; });
    block.write(a, 0, tile.count, [&](int i) { return assignments[i]; });
}
