/* What the mma and wgmma forms of the tiled GEMM share: a block's tile, and the loads of x.
 *
 * Layout   W is as weights.cuh describes, in any code. x is [token][X_PITCH] in the activation
 *          type.
 * Block    16 * TILES * WARPS rows by TOKENS tokens, over one of SPLIT_K ranges of the columns.
 * Warp     16 * TILES rows by all TOKENS tokens, so that a block dequantises each weight once.
 * Order    A sum runs through its split's columns from left to right, and the splits are cut in the
 *          same places for any TILE_K. So its bits depend on SPLIT_K and on no other tile size,
 *          which --deterministic relies on.
 * Defines  Those of weights.cuh and epilogue.cuh; WARPS, TILES, TOKENS, STAGES, TILE_K (which
 *          divides 256); X_PITCH, a multiple of 8, with zeros past COLUMNS. */
#pragma once

#include "backend/cuda/gemm/weight_tile.cuh"

constexpr int THREADS = 32 * WARPS, K_TILES = divide_up(COLUMNS, TILE_K);
constexpr int BLOCK_ROWS = 16 * TILES * WARPS, BLOCK_OUTPUTS = WARPS * TILES * TILE_OUTPUTS;

/* A thread's view of its block's tile, with its accumulators. `top` is its warp's first row. */
struct BlockTile {
    const u32 top = threadIdx.x / 32 * 16 * TILES, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const OutputRange outputs;
    const int begin, end; /* the K tiles of this split */
    float sums[TILES][TOKENS / 8][4] = {};

    INLINE BlockTile(int row_block, int split)
        : outputs{row_block * BLOCK_OUTPUTS, OUTPUTS - row_block * BLOCK_OUTPUTS},
          begin(first_k_tile(split)), end(first_k_tile(split + 1))
    {
    }
    static INLINE int first_k_tile(int split)
    {
        return divide_up(first_column_of_split(split), TILE_K);
    }

    /* The token of this lane's accumulators [j / 2][j % 2] and [j / 2][2 + j % 2]. */
    INLINE int token_of(int j) const
    {
        return j / 2 * 8 + 2 * t + j % 2;
    }

    /* Applies the per-token activation scales, and the factor that decode_scaled() leaves out. */
    template <class F> INLINE void scale_sums(const mr_gemm_arguments &a, int count, F row_of)
    {
#pragma unroll
        for (int j = 0; j < TOKENS / 4; j++) {
            float factor = DEFERRED_SCALE * token_scale(a, row_of(min(token_of(j), count - 1)));
#pragma unroll
            for (auto &tile : sums) tile[j / 2][j % 2] *= factor, tile[j / 2][2 + j % 2] *= factor;
        }
    }
};

/* A thread's share of loading x: one vector of 8 columns in each K tile, for every DOWN-th
 * token. */
struct XLoader {
    static constexpr int ACROSS = TILE_K / 8, DOWN = THREADS / ACROSS;
    static constexpr int PASSES = divide_up(TOKENS, DOWN);
    const int first = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * 8, count;
    const u16 *rows[PASSES];

    template <class F>
    INLINE XLoader(const mr_gemm_arguments &a, int count, F row_of) : count(count)
    {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
            rows[pass] = static_cast<const u16 *>(a.prologue.x) + column +
                         size_t(row_of(min(first + pass * DOWN, count - 1))) * X_PITCH;
    }

    template <class Slot> INLINE void fetch(Slot to, u32 k_tile) const
    {
        bool present = COLUMNS % TILE_K == 0 || k_tile * TILE_K + column < COLUMNS;
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
            if (TOKENS % DOWN == 0 || first + pass * DOWN < TOKENS)
                cp_async(to.at(first + pass * DOWN, 2 * column), rows[pass] + k_tile * TILE_K,
                         present && first + pass * DOWN < count);
    }
};
