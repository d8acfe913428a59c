/* tiling.cuh for sm_90a, with the same phases.
 *
 * Bound    At 16 bits, memory up to about 64 tokens. At 4 bits, the instructions that decode.
 * Block    As tile.cuh describes. Weights take the side of a warpgroup's product that may come from
 *          registers, so a warp decodes the next 32 columns while the tensor cores work on the
 *          last. They read x where it lies, perhaps after a warp has gone on to the next stage, so
 *          x has a slot more than the weights.
 * Defines  Those of tile.cuh and block_sums.cuh; WARPS is a multiple of 4. */
#pragma once

#include "backend/cuda/gemm/split_k.cuh"
#include "backend/cuda/gemm/tile.cuh"

using Weights = Slab<BLOCK_ROWS, WIDTH, NATURAL_ORDER>;

struct Ring {
    u8 x[STAGES + 1][TOKENS * WIDTH * 2];
    Weights weights[STAGES];
};

union Shared {
    Ring ring;
    BlockSums<BLOCK_ROWS, 8> results;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's plan must cover this");

extern __shared__ __align__(1024) u8 memory[];

struct Tiles : Tile {
    Shared &shared = *reinterpret_cast<Shared *>(memory);

    using Tile::Tile;

    /* Reads only constants. */
    INLINE void start(const mr_matrix_arguments &matrix)
    {
        for (int i = 0; i < STAGES - 1 && begin + i < end; i++)
            shared.ring.weights[i].fetch<THREADS>(matrix, outputs, begin + i, threadIdx.x);
    }

    /* The block has `count` tokens, and its token i is row_of(i) of x. */
    template <class F> INLINE void multiply(const mr_gemm_arguments &a, int count, F row_of)
    {
        const Tokens tokens(a, count, row_of);
        for (int i = 0; i < STAGES - 1; i++) {
            if (begin + i < end) tokens.fetch(Swizzled<TOKENS>{shared.ring.x[i]}, begin + i);
            cp_async_commit();
        }
        pin_sums();
#pragma unroll 1
        for (int step = begin, slot = 0, x_slot = 0; step < end; step++) {
            cp_async_wait<STAGES - 2>();
            fence_proxy_async();
            __syncthreads();
            if (step + STAGES - 1 < end) {
                shared.ring.weights[slot ? slot - 1 : STAGES - 1].fetch<THREADS>(
                    a.matrix, outputs, step + STAGES - 1, threadIdx.x);
                int spent = x_slot < 2 ? x_slot + STAGES - 1 : x_slot - 2;
                tokens.fetch(Swizzled<TOKENS>{shared.ring.x[spent]}, step + STAGES - 1);
            }
            cp_async_commit();
            add(shared.ring.weights[slot], Swizzled<TOKENS>{shared.ring.x[x_slot]}, step);
            slot = slot + 1 < STAGES ? slot + 1 : 0, x_slot = x_slot < STAGES ? x_slot + 1 : 0;
        }
        wgmma_wait<0>();
        pin_sums();
        scale_sums(a, count, row_of);
    }

    /* Token i's results go to row_of(i) of the output. */
    template <class F> INLINE void write(const mr_gemm_arguments &a, int split, int count, F row_of)
    {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < TILES; i++) shared.results.put(top + 16 * i, sums[i]);
        shared.results.write<THREADS>(a, outputs.first, split, count, row_of);
    }

  private:
    INLINE void pin_sums()
    {
#pragma unroll
        for (auto &tile : sums) wgmma_fence_operands(tile);
    }

    INLINE void add(const Weights &weights, Swizzled<TOKENS> x, int step)
    {
        Weights::Cells cells[TILES];
#pragma unroll
        for (int i = 0; i < TILES; i++) weights.read_cells(cells[i], top + 16 * i, step);
#pragma unroll
        for (int unit = 0; unit < WIDTH / 32; unit++) {
            uint4 w[TILES][2];
#pragma unroll
            for (int i = 0; i < TILES; i++) {
                weights.decode_unit(w[i], cells[i], top + 16 * i, unit);
                wgmma_fence_operands(w[i]);
            }
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++)
                wgmma_rs<ACTIVATION, TOKENS, true>(sums[i % TILES], w[i % TILES][i / TILES],
                                                   x.descriptor(0, 32 * unit + i / TILES * 16));
            wgmma_commit();
            wgmma_wait<1>();
        }
    }
};
