/* Top-k routing for a batch, and grouping of the tokens by expert for moe_gemm.cu.
 *
 * Layout   counters[0] counts finished blocks, and counters[1 + e] the assignments of expert e. All
 *          are zero again when the kernel ends.
 * Block    The last block to finish cuts the experts' lists into tiles.
 * Warp     Routes one token, and appends its assignments to their experts' lists with atomics.
 * Order    The order within a list varies from run to run. That changes no result, because an
 *          assignment's sums do not depend on its place in a tile.
 * Defines  Those of routing.cuh; TOKENS, the assignments in a tile.
 * Check    The CPU back end's MoE operator. */
#include "backend/cuda/moe/routing.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;

INLINE void make_tiles(const mr_moe_arguments &e)
{
    __shared__ int counts[N_EXPERTS];
    for (int i = threadIdx.x; i < N_EXPERTS; i += THREADS)
        counts[i] = atomicExch(e.counters + 1 + i, 0);
    __syncthreads();
    for (int expert = threadIdx.x; expert < N_EXPERTS; expert += THREADS) {
        int tile = 0;
#pragma unroll 8
        for (int before = 0; before < expert; before++)
            tile += u32(counts[before] + TOKENS - 1) / TOKENS;
        for (int first = 0; first < counts[expert]; first += TOKENS)
            e.tiles[tile++] = {expert, expert * e.gemm.n_tokens + first,
                               min(TOKENS, counts[expert] - first)};
        if (expert == N_EXPERTS - 1) *e.n_tiles = tile;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) moe_group(const mr_moe_arguments e)
{
    int token = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
    pdl_wait();
    if (token < e.gemm.n_tokens) {
        mr_active_expert active = route_token(e.routing, token);
        if (lane < N_ACTIVE) {
            int assignment = token * N_ACTIVE + lane,
                place = atomicAdd(e.counters + 1 + active.expert, 1);
            e.assignments[active.expert * e.gemm.n_tokens + place] = assignment;
            e.weights[assignment] = active.weight;
        }
    }
    if (is_last_block(e.counters, gridDim.x)) make_tiles(e);
}
