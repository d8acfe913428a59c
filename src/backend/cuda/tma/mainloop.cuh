/* Chooses the main loop for the weights' format, and its N for a tile's tokens.
 *
 * Defines  Those of pipeline.cuh; MIN_TOKENS, the narrowest wgmma that is compiled, and TOKEN_STEP
 *          from one to the next; MMA_SYNC if dequantised weights may run on mma.sync. */
#pragma once

#include "backend/cuda/tma/pipeline.cuh"

/* A warp's accumulators. Those of tile i, [i][j][2 * half + c], are for token 8j + 2t + c and row g
 * of the warp's row group TILES * half + i. */
using Sums = float[TILES][TOKENS / 8][4];

#if DEQUANTIZES
#include "backend/cuda/tma/mainloop_rs.cuh"
#else
#include "backend/cuda/tma/mainloop_ss.cuh"
#endif

/* Accumulates a tile with the narrowest main loop that covers its tokens. So the time of a tile
 * grows in steps of TOKEN_STEP, which matters for an expert's last tile, and between two batch
 * buckets. With more than three widths, ptxas 13.0 runs out of registers, and serialises the
 * wgmmas. */
template <int N = MIN_TOKENS>
INLINE void multiply_with_wgmma(Sums &sums, Pipeline &pipeline, int warp, const Tile &tile)
{
    if constexpr (N < TOKENS)
        if (tile.count > N) return multiply_with_wgmma<N + TOKEN_STEP>(sums, pipeline, warp, tile);
    consume<N>(sums, pipeline, warp, tile);
}

/* Nothing promises that mma.sync rounds as wgmma does. So it is kept from the parts of an expert's
 * list, between which assignments move from run to run. */
INLINE void multiply(Sums &sums, Pipeline &pipeline, int warp, const Tile &tile)
{
#if DEQUANTIZES && MMA_SYNC
    if (TOKENS == 8 || ((GATHER || TOKENS > 16) && tile.sole_reader && tile.count <= 8))
        return consume_with_mma<8>(sums, pipeline, warp, tile);
    if constexpr (TOKENS >= 16)
        if (TOKENS == 16 || (tile.sole_reader && tile.count <= 16))
            return consume_with_mma<16>(sums, pipeline, warp, tile);
#endif
    multiply_with_wgmma(sums, pipeline, warp, tile);
}

/* What the main loop leaves out of the sums. */
constexpr float SUM_SCALE = DEQUANTIZES ? DEFERRED_SCALE : 1;
