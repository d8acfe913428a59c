/* Grouped GEMM for MoE: the gate-and-up or the down projection of all experts, in one launch. The
 * main loop is that of gemm_tiled.cu, without split-K.
 *
 * Layout   Gate and up gather their tokens' rows of x. Down reads a row for each assignment, and
 *          both write a row for each assignment.
 * Bound    Memory while each expert has few tokens, and then as for the tiled GEMM.
 * Block    (row tile, tile of moe_group.cu). The grid covers the most tiles that there could be,
 *          and the blocks without a tile exit.
 * Defines  Those of gemm_tiled.cu; ASSIGNMENTS_PER_ROW of x, which is N_ACTIVE for gate and up and
 *          1 for down.
 * Check    The CPU back end's MoE operator. */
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
