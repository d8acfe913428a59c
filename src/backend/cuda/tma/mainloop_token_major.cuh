/* The main loop for block-scaled FP8 from 64 tokens on. Here tokens are wgmma's A operand (M = 64)
 * and weights its N. A lane's sums are then for two tokens, so it needs two scales of x for a
 * slice, and not one for every fourth token. Loading those takes as long as the wgmmas' own reads,
 * and shared memory would bound the kernel. Promotion is as in mainloop_ss.cuh.
 *
 * Warp     With 128 tokens, each of the two warpgroups takes 64 of them and all the rows, in TILES
 *          parts. With 64, each takes half of the rows.
 * Defines  Those of pipeline.cuh; MIN_ROWS, the fewest that a tile is run with; SCALE_GROUPS, the
 *          adjacent row groups of gate or of up that are sure to have the same block scale. */
#pragma once

#include "backend/cuda/tma/pipeline.cuh"

constexpr int ROW_HALVES = 128 / TOKENS;
static_assert(CONSUMER_WARPS == 8 && (ROW_HALVES == 1 || SCALE_GROUPS == 1), "");

/* A warp's accumulators. [j][2 * half + c] is for token g + 8 * half, and row 2t + c of the
 * warpgroup's row group j. */
using Sums = float[BLOCK_ROWS / ROW_HALVES / 8][4];

INLINE int first_token_of(int warp)
{
    return 16 * warp % TOKENS;
}

INLINE int first_row_of(int warp)
{
    return ROW_HALVES == 2 ? warp / 4 * (BLOCK_ROWS / 2) : 0;
}

/* Accumulates one slice, for the N rows from the warpgroup's row `top`. */
template <int N>
INLINE void add_slice(Sums &sums, const Pipeline &pipeline, int warp, int slice, int top)
{
    const Scales &scales = pipeline.scales();
    const float *of_x = &scales.x[slice][first_token_of(warp) + threadIdx.x % 32 / 4];
    const float x_scales[] = {of_x[0], of_x[8]};
    float weight_scales[N / 8], part[N / 8][4];
#pragma unroll
    for (int j = 0; j < N / 8; j++) {
        int group = top / 8 + j, first_alike = group - group / PARTS % SCALE_GROUPS * PARTS;
        weight_scales[j] = load<F32>(scales.weights[first_row_of(warp) / 8 + first_alike], slice);
    }

    const Swizzled<TOKENS> x{pipeline.stage().x[0] + first_token_of(warp / 4 * 4) * 128};
    const Swizzled<8, 1024, 8 * ROW_BYTES> weights{pipeline.stage().weights +
                                                   first_row_of(warp) * ROW_BYTES};
    wgmma_fence_operands(part);
    wgmma_fence();
    wgmma_ss<E4M3, N, false>(part, x.descriptor(0, 64 * slice),
                             weights.descriptor(top, 64 * slice));
#pragma unroll
    for (int k = 64 * slice + 16; k < 64 * (slice + 1); k += 16)
        wgmma_ss<E4M3, N, true>(part, x.descriptor(0, k), weights.descriptor(top, k));
    wgmma_commit();
    wgmma_wait<0>();
    wgmma_fence_operands(part);
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
        float &sum = sums[top / 8 + i / 4][i % 4];
        sum = fmaf(part[i / 4][i % 4], x_scales[i / 2 % 2] * weight_scales[i / 4], sum);
    }
}

/* Accumulates a tile with the narrowest loop that covers its rows. */
template <int N_ROWS = MIN_ROWS>
INLINE void multiply(Sums &sums, Pipeline &pipeline, int warp, const Tile &tile)
{
    if constexpr (N_ROWS < BLOCK_ROWS)
        if (tile.rows > N_ROWS) return multiply<N_ROWS + 32 * PARTS>(sums, pipeline, warp, tile);
    constexpr int N = N_ROWS / ROW_HALVES / TILES;
#pragma unroll 1
    for (int column = tile.begin; column < tile.end; column += TILE_K, pipeline.advance()) {
        pipeline.full().wait(pipeline.parity);
#pragma unroll
        for (int i = 0; i < SLICES * TILES; i++)
            add_slice<N>(sums, pipeline, warp, i / TILES, i % TILES * N);
        pipeline.release(pipeline.slot);
    }
}
