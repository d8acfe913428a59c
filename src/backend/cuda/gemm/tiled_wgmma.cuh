/* The tiled GEMM on wgmma (sm_90a), with the same phases as tiled_mma.cuh.
 *
 * Bound    With 16-bit weights, memory up to about 64 tokens. With 4-bit weights, the instructions
 *          that dequantise.
 * Block    As tile.cuh describes. Split-K is reduced within a cluster (split_k.cuh).
 * Warp     Weights are wgmma's A operand, which may come from registers, so a warp dequantises the
 *          next 32 columns while the tensor cores multiply the previous 32. wgmma reads x from
 *          shared memory, possibly after the warp has moved on to the next stage, so x has one more
 *          stage than the weights.
 * Defines  Those of tile.cuh and split_k.cuh; WARPS is a multiple of 4. */
#pragma once

#include "backend/cuda/gemm/split_k.cuh"
#include "backend/cuda/gemm/tile.cuh"

using Weights = WeightTile<BLOCK_ROWS, TILE_K, NATURAL_ORDER>;

struct Pipeline {
    u8 x[STAGES + 1][TOKENS * TILE_K * 2];
    Weights weights[STAGES];
};

union Shared {
    Pipeline pipeline;
    SplitKSums<BLOCK_ROWS, 8> results;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's plan must cover this");

extern __shared__ __align__(1024) u8 memory[];

struct TiledGemm : BlockTile {
    Shared &shared = *reinterpret_cast<Shared *>(memory);

    using BlockTile::BlockTile;

    /* Starts loading the first stages' weights. This may run before the PDL wait. */
    INLINE void start(const mr_matrix_arguments &matrix)
    {
        for (int i = 0; i < STAGES - 1 && begin + i < end; i++)
            shared.pipeline.weights[i].fetch<THREADS>(matrix, outputs, begin + i, threadIdx.x);
    }

    /* The main loop. The block has `count` tokens, and its token i is row row_of(i) of x. */
    template <class F> INLINE void multiply(const mr_gemm_arguments &a, int count, F row_of)
    {
        const XLoader loader(a, count, row_of);
        for (int i = 0; i < STAGES - 1; i++) {
            if (begin + i < end) loader.fetch(Swizzled<TOKENS>{shared.pipeline.x[i]}, begin + i);
            cp_async_commit();
        }
        fence_sums();
#pragma unroll 1
        for (int k_tile = begin, slot = 0, x_slot = 0; k_tile < end; k_tile++) {
            cp_async_wait<STAGES - 2>();
            fence_proxy_async();
            __syncthreads();
            if (k_tile + STAGES - 1 < end) {
                shared.pipeline.weights[slot ? slot - 1 : STAGES - 1].fetch<THREADS>(
                    a.matrix, outputs, k_tile + STAGES - 1, threadIdx.x);
                int spent = x_slot < 2 ? x_slot + STAGES - 1 : x_slot - 2;
                loader.fetch(Swizzled<TOKENS>{shared.pipeline.x[spent]}, k_tile + STAGES - 1);
            }
            cp_async_commit();
            add(shared.pipeline.weights[slot], Swizzled<TOKENS>{shared.pipeline.x[x_slot]}, k_tile);
            slot = slot + 1 < STAGES ? slot + 1 : 0, x_slot = x_slot < STAGES ? x_slot + 1 : 0;
        }
        wgmma_wait<0>();
        fence_sums();
        scale_sums(a, count, row_of);
    }

    /* The epilogue. Token i's results go to row row_of(i) of the output. */
    template <class F> INLINE void write(const mr_gemm_arguments &a, int split, int count, F row_of)
    {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < TILES; i++) shared.results.put(top + 16 * i, sums[i]);
        shared.results.write<THREADS>(a, outputs.first, split, count, row_of);
    }

  private:
    INLINE void fence_sums()
    {
#pragma unroll
        for (auto &tile : sums) wgmma_fence_operands(tile);
    }

    INLINE void add(const Weights &weights, Swizzled<TOKENS> x, int k_tile)
    {
        Weights::ScaleGroups groups[TILES];
#pragma unroll
        for (int i = 0; i < TILES; i++) weights.read_scales(groups[i], top + 16 * i, k_tile);
#pragma unroll
        for (int k_block = 0; k_block < TILE_K / 32; k_block++) {
            uint4 w[TILES][2];
#pragma unroll
            for (int i = 0; i < TILES; i++) {
                weights.decode_k_block(w[i], groups[i], top + 16 * i, k_block);
                wgmma_fence_operands(w[i]);
            }
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++)
                wgmma_rs<ACTIVATION, TOKENS, true>(sums[i % TILES], w[i % TILES][i / TILES],
                                                   x.descriptor(0, 32 * k_block + i / TILES * 16));
            wgmma_commit();
            wgmma_wait<1>();
        }
    }
};
