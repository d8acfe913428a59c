/* Grouped GEMM for MoE on mma.sync: the gate-and-up or the down projection of all experts, in one
 * launch. The main loop is that of gemm_tiled.cu, without split-K.
 *
 * Bound    Memory while each expert has few tokens, and then as for the tiled GEMM.
 * Block    Takes every gridDim.x-th tile of expert_tiles.cuh.
 * Defines  Those of gemm_tiled.cu and expert_tiles.cuh.
 * Check    The CPU back end's MoE operator. */
#include "backend/cuda/gemm/tiled.cuh"
#include "backend/cuda/moe/expert_tiles.cuh"

INLINE void weigh_sums(TiledGemm &block, const float *weights, const int *assignments)
{
#pragma unroll
    for (int j = 0; j < TOKENS / 4; j++) {
        float weight = weights[assignments[block.token_of(j)]];
#pragma unroll
        for (auto &tile : block.sums)
            tile[j / 2][j % 2] *= weight, tile[j / 2][2 + j % 2] *= weight;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    moe_tiled(const mr_moe_arguments e)
{
    __shared__ ExpertTiles tiles;
    __shared__ int assignments[TOKENS];
    pdl_wait();
    tiles.build(e);
    __syncthreads();
    for (int index = blockIdx.x; index < tiles.count(); index += gridDim.x) {
        const ExpertTile tile = tiles.find(index, e.gemm.n_tokens);
        const mr_gemm_arguments a = of_expert(e.gemm, tile.expert);
        TiledGemm block(tile.row_block, 0);
        block.start(a.matrix);
        for (int i = threadIdx.x; i < TOKENS; i += THREADS)
            assignments[i] = i < tile.count ? e.routing.assignments[tile.first + i] : 0;
        __syncthreads();
        block.multiply(a, tile.count, [&](int i) { return input_row_of(assignments[i]); });
        if (WEIGHTED_INPUT) weigh_sums(block, e.routing.weights, assignments);
        block.write(a, 0, tile.count, [&](int i) { return assignments[i]; });
        __syncthreads();
    }
}
