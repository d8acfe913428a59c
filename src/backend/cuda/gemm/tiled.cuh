/* The tiled GEMM on mma.sync (sm_80 and later), as phases that gemm_tiled.cu and moe_tiled.cu put
 * together. Weights and x pass through a cp.async pipeline of STAGES stages, and the weights are
 * dequantised in registers.
 *
 * Layout   W is as weights.cuh describes, in any code. x is [token][X_PITCH] in the activation
 *          type.
 * Bound    With 4-bit weights, memory up to about 32 tokens, and then the tensor cores.
 * Block    16 * TILES * WARPS rows by TOKENS tokens, over one of SPLIT_K ranges of the columns.
 *          With split-K, blocks leave partial sums for epilogue.cu.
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

constexpr int X_BYTES = 2 * TILE_K;

struct XTile {
    u8 *base;

    INLINE u8 *at(int token, int byte) const
    {
        return base + swizzled<X_BYTES, 16>(token, byte);
    }
};

struct Stage {
    WeightTile<BLOCK_ROWS, TILE_K> weights;
    alignas(16) u8 x[TOKENS * X_BYTES];
};
static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES, "the host's plan must cover this");

extern __shared__ __align__(128) u8 memory[];

struct TiledGemm : BlockTile {
    Stage *stages = reinterpret_cast<Stage *>(memory);

    using BlockTile::BlockTile;

    /* Starts loading the first stages' weights. This may run before the PDL wait. */
    INLINE void start(const mr_matrix_arguments &matrix)
    {
        for (int i = 0; i < STAGES - 1 && begin + i < end; i++)
            stages[i].weights.fetch<THREADS>(matrix, outputs, begin + i, threadIdx.x);
    }

    /* The main loop. The block has `count` tokens, and its token i is row row_of(i) of x. */
    template <class F> INLINE void multiply(const mr_gemm_arguments &a, int count, F row_of)
    {
        const XLoader loader(a, count, row_of);
        for (int i = 0; i < STAGES - 1; i++) {
            if (begin + i < end) loader.fetch(XTile{stages[i].x}, begin + i);
            cp_async_commit();
        }
        for (int k_tile = begin, slot = 0; k_tile < end;
             k_tile++, slot = slot + 1 < STAGES ? slot + 1 : 0) {
            cp_async_wait<STAGES - 2>();
            __syncthreads();
            Stage &spent = stages[slot ? slot - 1 : STAGES - 1];
            if (k_tile + STAGES - 1 < end) {
                spent.weights.fetch<THREADS>(a.matrix, outputs, k_tile + STAGES - 1, threadIdx.x);
                loader.fetch(XTile{spent.x}, k_tile + STAGES - 1);
            }
            cp_async_commit();
            /* Skip the second half of the tokens if it is empty, as it often is in an expert's last
             * tile. */
            if (TOKENS > 32 && count <= TOKENS / 2)
                add<TOKENS / 2>(stages[slot], k_tile);
            else
                add<TOKENS>(stages[slot], k_tile);
        }
        scale_sums(a, count, row_of);
    }

    /* The epilogue. Token i's results go to row row_of(i) of the output. */
    template <class F> INLINE void write(const mr_gemm_arguments &a, int split, int count, F row_of)
    {
        if (SPLIT_K == 1 && OUTPUT_TYPE != F32 && OUTPUT_ALIGNED)
            return write_coalesced(a, count, row_of);
        for_each_sum([&](int token, int place, float sum, float up) {
            if (token < count)
                write_result(a, split, row_of(token), outputs.first + place,
                             {a, outputs.first + place}, sum, up);
        });
    }

  private:
    /* Accumulates one stage, for the first N tokens. */
    template <int N> INLINE void add(const Stage &stage, int k_tile)
    {
        CodeVec vecs[TILES][2][2];
#pragma unroll
        for (int k_block = 0; k_block < TILE_K / 32; k_block++) {
            uint4 w[TILES][2];
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++) {
                if (k_block % 2 == 0 && i % 2 == 0)
                    stage.weights.read(vecs[i / 2], top + 8 * i, k_block);
                ScaleGroup group =
                    stage.weights.group(top + 8 * i + g, stage.weights.column_of(k_block), k_tile);
                w[i / 2][i % 2] =
                    to_natural_order(decode_scaled(vecs[i / 2][k_block % 2][i % 2], group));
            }
#pragma unroll
            for (int j = 0; j < N / 8; j++) {
                uint4 x = *reinterpret_cast<const uint4 *>(
                    stage.x + swizzled<X_BYTES, 16>(8 * j + g, 64 * k_block + 16 * t));
#pragma unroll
                for (int i = 0; i < TILES; i++)
                    mma<ACTIVATION>(sums[i][j], {w[i][0].x, w[i][1].x, w[i][0].y, w[i][1].y}, x.x,
                                    x.y);
#pragma unroll
                for (int i = 0; i < TILES; i++)
                    mma<ACTIVATION>(sums[i][j], {w[i][0].z, w[i][1].z, w[i][0].w, w[i][1].w}, x.z,
                                    x.w);
            }
        }
    }

    /* Calls visit(token, place, sum, up) for each of this lane's results, where `place` is the
     * index among the block's outputs. */
    template <class F> INLINE void for_each_sum(F visit) const
    {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
#pragma unroll
            for (int half = 0; half < (EPILOGUE == GLU ? 1 : 2); half++) {
                int place = outputs.place(top + 16 * tile + 8 * half + g);
                if (place >= outputs.count) continue;
#pragma unroll
                for (int j = 0; j < TOKENS / 4; j++)
                    visit(token_of(j), place, sums[tile][j / 2][2 * half + j % 2],
                          sums[tile][j / 2][2 + j % 2]);
            }
    }

    /* A lane's results are scattered over the output's rows, so they are transposed through shared
     * memory and stored as 16-byte vectors. */
    template <class F> INLINE void write_coalesced(const mr_gemm_arguments &a, int count, F row_of)
    {
        constexpr int LINE = BLOCK_OUTPUTS + 8, ACROSS = BLOCK_OUTPUTS / 8;
        static_assert(2 * TOKENS * LINE <= SHARED_BYTES, "the stages must hold the results");
        u16 *results = reinterpret_cast<u16 *>(memory);
        __syncthreads();
        for_each_sum([&](int token, int place, float sum, float up) {
            store<ACTIVATION>(results, token * LINE + place,
                              apply_epilogue(a, {a, outputs.first + place}, sum, up));
        });
        __syncthreads();
        for (u32 i = threadIdx.x; i < count * ACROSS; i += THREADS) {
            int token = i / ACROSS, place = i % ACROSS * 8;
            u16 *to = static_cast<u16 *>(a.output) + size_t(row_of(token)) * OUTPUT_PITCH +
                      outputs.first + place;
            if (place < outputs.count)
                *reinterpret_cast<uint4 *>(to) =
                    *reinterpret_cast<const uint4 *>(results + token * LINE + place);
        }
    }
};
