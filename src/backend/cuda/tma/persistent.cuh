/* The persistent GEMM, for gemm_persistent.cu, gemm_fp8_blocks.cu and moe_persistent.cu.
 *
 * Block    One for each SM, which takes every gridDim.x-th tile. Producers and consumers each walk
 *          the tiles for themselves, so the pipeline never drains between two.
 * Warp     Whole warpgroups of consumers, and one of producers.
 * Defines  Those of pipeline.cuh; REBALANCES, and the REGISTERS of a consumer. */
#pragma once

#include "backend/cuda/tma/pipeline.cuh"

/* A block for a few tokens is launched with the registers that it needs, and leaves the rest to the
 * small kernels before and after it. Otherwise their blocks would all wait for the first SM to fall
 * free, and crowd onto it. A block for many takes all, and its producers give up what they can. */
constexpr int BOUND_THREADS = 32 * (REBALANCES ? WARPS : WARPS + 4);
constexpr int PRODUCER_REGISTERS =
    512 / (WARPS / 4) / 8 * 8 * (WARPS / 4) - REGISTERS * (CONSUMER_WARPS / 4);
static_assert(BLOCK_ROWS == 16 * TILES * CONSUMER_WARPS && WARPS == CONSUMER_WARPS + 4, "");

struct PersistentGemm {
    Buffers buffers;
    Barriers barriers;

    /* `tiles` has count(); tile(i), which whole warps call; and input_row(i), the row of x for
     * the token Tile::first + i. A consumer warp calls compute(pipeline, warp, tile, turn) for each
     * tile, where `turn` alternates between 0 and 1. The barriers must be ready. The weights are
     * loaded without a PDL wait. */
    template <class Tiles, class F>
    INLINE void run(const mr_gemm_arguments &a, const mr_tensor_map &weights,
                    const mr_tensor_map *x, int box_tokens, const Tiles &tiles, F compute)
    {
        const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
        Pipeline pipeline(buffers, barriers);
        if (warp >= CONSUMER_WARPS) {
            if constexpr (REBALANCES) setmaxnreg_dec<PRODUCER_REGISTERS>();
            if (warp == CONSUMER_WARPS) {
                for (int i = blockIdx.x; i < tiles.count(); i += gridDim.x)
                    produce_weights(pipeline, weights, a.matrix, tiles.tile(i));
                prefetch_share(a.prefetch, blockIdx.x);
            } else {
                pdl_wait();
                for (int i = blockIdx.x; i < tiles.count(); i += gridDim.x)
                    produce_x(pipeline, x, box_tokens, a.prologue, tiles.tile(i),
                              [&](int token) { return tiles.input_row(token); });
            }
            cp_async_commit();
            cp_async_wait<0>();
        } else {
            if constexpr (REBALANCES) setmaxnreg_inc<REGISTERS>();
            pdl_wait();
            for (int i = blockIdx.x, turn = 0; i < tiles.count(); i += gridDim.x, turn ^= 1)
                compute(pipeline, warp, tiles.tile(i), turn);
        }
    }
};
