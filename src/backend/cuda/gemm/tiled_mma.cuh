/* The tiled GEMM on mma.sync (sm_80 and later), as phases that gemm_tiled.cu and moe_gemm.cu put
 * together. Weights and x pass through a cp.async pipeline of STAGES stages, and the weights are
 * dequantised in registers.
 *
 * Bound    With 4-bit weights, memory up to about 32 tokens, and then the tensor cores.
 * Block    As tile.cuh describes. With split-K, blocks leave partial sums for epilogue.cu.
 * Defines  Those of tile.cuh. */
#pragma once

#include "backend/cuda/gemm/tile.cuh"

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
