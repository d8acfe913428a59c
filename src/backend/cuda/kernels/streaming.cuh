/* The streaming product, for 1 to 8 tokens, as phases that a kernel puts together. Decode spends
 * most of its time here.
 *
 * Bound    Memory: every weight is read once. What is lost, is lost between kernels, so a block
 *          fills its rings before it waits for x, and leaves room for a block of the next kernel.
 * Block    One for each multiprocessor, with an equal run of outputs, cut into tiles of up to 16
 *          rows. Weights take the 16-row side of the mma and tokens the narrow side, so that 8
 *          tokens cost about what one does. All of x is in shared memory; where it would not fit,
 *          SPLITS blocks share the columns.
 * Warp     The block's slabs, each a tile by WIDTH columns, are listed tile after tile, and each
 *          warp takes an equal run of the list through a ring of its own. So the warps are evenly
 *          loaded for any shape, and need no barrier until the end, where the few partial sums of
 *          each tile are added in the order of the warps.
 * Defines  Those of row.cuh, weights.cuh and output.cuh; TOKENS, BLOCKS, STAGES, WIDTH; FUSED to
 *          run the input step here, or else x is ready, with rows X_PITCH apart. */
#pragma once

#include "row.cuh"
#include "streaming_sums.cuh"

constexpr int MOST_TILES = divide_up(divide_up(OUTPUTS, BLOCKS), TILE_OUTPUTS);

struct Shared {
    Stage rings[WARPS][STAGES];
    Operands operands;
    float sums[MOST_TILES + WARPS - 1][TOKENS][16]; /* warp w's part of tile i is at i + w */
    RowScratch scratch[TOKENS];
    float factors[TOKENS];
    u16 adders[MOST_TILES]; /* a bit for each warp that has a part of the tile */
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's plan must cover this");

extern __shared__ __align__(128) u8 memory[];

/* This block's part of the matrix. */
struct Share {
    int first_output, n_outputs, n_tiles, tile_outputs, first_step, n_steps;

    INLINE Share(u32 run, u32 split)
    {
        first_output = u64(OUTPUTS) * run / BLOCKS;
        n_outputs = u64(OUTPUTS) * (run + 1) / BLOCKS - first_output;
        n_tiles = divide_up(n_outputs, TILE_OUTPUTS);
        tile_outputs = divide_up(n_outputs, n_tiles); /* so that all carry about the same bytes */
        first_step = SPLITS == 1 ? 0 : STEPS * split / SPLITS;
        n_steps = SPLITS == 1 ? STEPS : STEPS * (split + 1) / SPLITS - first_step;
    }
    INLINE int first_slab(int warp) const
    {
        return u32(n_tiles * n_steps * warp) / WARPS;
    }
    INLINE u32 adders(int tile) const
    {
        u32 warps = 0;
#pragma unroll
        for (int w = 0; w < WARPS; w++)
            warps |=
                (max(first_slab(w), tile * n_steps) < min(first_slab(w + 1), (tile + 1) * n_steps))
                << w;
        return warps;
    }
    INLINE Outputs outputs(int tile) const
    {
        return {first_output + tile * tile_outputs,
                min(tile_outputs, n_outputs - tile * tile_outputs)};
    }
};

/* A place in a warp's run of slabs. */
struct Cursor {
    int tile, step, left;

    INLINE Cursor(const Share &share, int warp)
    {
        int slab = share.first_slab(warp);
        tile = slab / share.n_steps, step = slab % share.n_steps;
        left = share.first_slab(warp + 1) - slab;
    }
    INLINE void advance(const Share &share)
    {
        left--;
        if (++step == share.n_steps) tile++, step = 0;
    }
};

struct Stream {
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const Share share;
    Cursor next = {share, warp};

    INLINE Stream(u32 run, u32 split) : share(run, split)
    {
        shared.operands.start();
    }

    /* Reads only constants. */
    INLINE void start(const mr_product_arguments &a)
    {
#pragma unroll 1
        for (int slot = 0; slot < STAGES; slot++) fetch(slot, a.matrix);
        if (threadIdx.x < share.n_outputs) prefetch_terms(a, share.first_output + threadIdx.x);
        for (int tile = threadIdx.x; tile < share.n_tiles; tile += 32 * WARPS)
            shared.adders[tile] = share.adders(tile);
    }

    /* Takes the block's tokens from row `first` of the input on. */
    INLINE void take_x(const mr_product_arguments &a, const NormWeight &weight, int first)
    {
        static_assert(!FUSED || SPLITS == 1, "the input step needs the whole row");
        if (FUSED)
            compute_x(a, weight, first);
        else
            copy_x(a, first);
        __syncthreads();
    }

    INLINE void multiply(const mr_matrix_arguments &matrix)
    {
        Sums sums;
        Cursor now = {share, warp};
        for (int slot = 0; now.left > 0; slot = slot + 1 < STAGES ? slot + 1 : 0) {
            wait_for_copies<STAGES - 1>();
            __syncwarp();
            sums.add(shared.rings[warp][slot], shared.operands, now.step,
                     share.first_step + now.step);
            __syncwarp();
            fetch(slot, matrix);
            int tile = now.tile;
            now.advance(share);
            if (now.step == 0 || now.left == 0) sums.set_aside(shared.sums[tile + warp]);
        }
        __syncthreads();
    }

    /* Shares the block's results among its threads, as visit(token, output, sum, up). */
    template <class F> INLINE void each_output(F visit) const
    {
        for (u32 i = threadIdx.x; i < share.n_tiles * TOKENS * TILE_OUTPUTS; i += 32 * WARPS) {
            int row = i % TILE_OUTPUTS, token = i / TILE_OUTPUTS % TOKENS,
                tile = i / TILE_OUTPUTS / TOKENS;
            Outputs outputs = share.outputs(tile);
            if (row >= outputs.count) continue;
            float sum = 0, up = 0;
            u32 adders = shared.adders[tile];
#pragma unroll
            for (int w = 0; w < WARPS; w++) {
                if (!(adders >> w & 1)) continue;
                sum += shared.sums[tile + w][token][row];
                if (OUTPUT_STEP == GATED) up += shared.sums[tile + w][token][row + 8];
            }
            float factor = TOKEN_FACTORS ? shared.factors[token] : 1;
            visit(token, outputs.first + row, sum * factor, up * factor);
        }
    }

  private:
    INLINE void fetch(int slot, const mr_matrix_arguments &matrix)
    {
        if (next.left > 0)
            shared.rings[warp][slot].fetch<32>(matrix, share.outputs(next.tile),
                                               share.first_step + next.step, threadIdx.x % 32);
        commit_copies();
        next.advance(share);
    }

    INLINE void compute_x(const mr_product_arguments &a, const NormWeight &weight, int first)
    {
#pragma unroll 1
        for (int token = 0; token < TOKENS; token++) {
            Row row(a.input, weight, first + min(token, a.n_tokens - 1), shared.scratch[token]);
            if (TOKEN_FACTORS && threadIdx.x == 0) shared.factors[token] = row.scale[0];
#pragma unroll
            for (int own = 0; own < divide_up(X_PIECES, 32 * WARPS); own++) {
                float values[8] = {};
                if (own < OWN_PIECES) row.values(values, own);
                int piece = piece_column(own) / 8;
                shared.operands.put(token, piece, pairs_of<ACTIVATION>(values), piece < X_PIECES);
            }
        }
    }

    INLINE void copy_x(const mr_product_arguments &a, int first)
    {
        auto x = static_cast<const uint4 *>(a.input.x) + first * (X_PITCH / 8);
        for (u32 i = threadIdx.x; i < TOKENS * X_PIECES; i += 32 * WARPS) {
            int token = i / X_PIECES, piece = share.first_step * (WIDTH / 8) + i % X_PIECES;
            copy_async(&shared.operands.x[token][i % X_PIECES], x + token * (X_PITCH / 8) + piece,
                       token < a.n_tokens && piece < ROW_PIECES);
        }
        if (TOKEN_FACTORS && threadIdx.x < TOKENS)
            shared.factors[threadIdx.x] =
                token_factor(a, first + min(int(threadIdx.x), a.n_tokens - 1));
        commit_copies();
        wait_for_copies<0>();
        /* Several loads at a time, since the compiler cannot move one above a store. */
        constexpr int PASSES = divide_up(TOKENS * X_PIECES, 32 * WARPS),
                      AT_ONCE = PASSES < 8 ? PASSES : 8;
#pragma unroll 1
        for (int done = 0; CODE != PLAIN && done < PASSES; done += AT_ONCE) {
            uint4 pieces[AT_ONCE] = {};
#pragma unroll
            for (int j = 0; j < 2 * AT_ONCE; j++) {
                u32 i = (done + j % AT_ONCE) * 32 * WARPS + threadIdx.x, token = i / X_PIECES;
                if (j < AT_ONCE && token < TOKENS)
                    pieces[j] = shared.operands.x[token][i % X_PIECES];
                if (j >= AT_ONCE)
                    shared.operands.put(token, i % X_PIECES, pieces[j % AT_ONCE], token < TOKENS);
            }
        }
    }
};
