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

#include "backend/cuda/gemm/gemv_sums.cuh"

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

/* The block's results, numbered tile after tile. */
struct Result {
    int row, token, tile, output;
    bool exists;

    INLINE Result(const Share &share, u32 i)
        : row(i % TILE_OUTPUTS), token(i / TILE_OUTPUTS % TOKENS), tile(i / TILE_OUTPUTS / TOKENS),
          output(share.outputs(tile).first + row), exists(row < share.outputs(tile).count)
    {
    }
};

struct Stream {
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const Share share;
    Cursor next = {share, warp};
    /* Few threads have a second result. The first is made ready, since the next kernel waits. */
    const Result first_result = {share, threadIdx.x};
    Terms first_terms;

    INLINE Stream(u32 run, u32 split) : share(run, split)
    {
        shared.operands.start();
    }

    /* Reads only constants. */
    INLINE void start(const mr_gemm_arguments &a)
    {
#pragma unroll 1
        for (int slot = 0; slot < STAGES; slot++) fetch(slot, a.matrix);
        if (first_result.exists) first_terms = {a, first_result.output};
        for (int tile = threadIdx.x; tile < share.n_tiles; tile += 32 * WARPS)
            shared.adders[tile] = share.adders(tile);
    }

    /* Takes the block's tokens from row `first` of the input on. */
    INLINE void take_x(const mr_gemm_arguments &a, const NormWeight &weight, int first)
    {
        static_assert(!FUSED || SPLITS == 1, "the input step needs the whole row");
        if (FUSED)
            compute_x(a, weight, first);
        else
            copy_x(a, first);
        __syncthreads();
    }

    INLINE void multiply(const mr_matrix_arguments &matrix, const mr_prefetch_arguments &ahead)
    {
        Sums sums;
        Cursor now = {share, warp};
        for (int slot = 0; now.left > 0; slot = slot + 1 < STAGES ? slot + 1 : 0) {
            cp_async_wait<STAGES - 1>();
            __syncwarp();
            sums.add(shared.rings[warp][slot], shared.operands, now.step,
                     share.first_step + now.step);
            __syncwarp();
            fetch(slot, matrix);
            int tile = now.tile;
            now.advance(share);
            if (now.step == 0 || now.left == 0) sums.set_aside(shared.sums[tile + warp]);
        }
        prefetch_l2_bulk(ahead);
        __syncthreads();
    }

    /* Shares the block's results among its threads, as visit(token, output, terms, sum, up). */
    template <class F> INLINE void each_output(const mr_gemm_arguments &a, F visit) const
    {
        if (first_result.exists) add_up(first_result, first_terms, visit);
#pragma unroll 4
        for (int round = 1; round < divide_up(MOST_TILES * TOKENS * TILE_OUTPUTS, 32 * WARPS);
             round++) {
            const Result result(share, round * 32 * WARPS + threadIdx.x);
            if (result.exists) add_up(result, {a, result.output}, visit);
        }
    }

  private:
    template <class F> INLINE void add_up(const Result &result, const Terms &terms, F visit) const
    {
        float sum = 0, up = 0;
        u32 adders = shared.adders[result.tile];
#pragma unroll
        for (int w = 0; w < WARPS; w++) {
            const float *part = &shared.sums[result.tile + w][result.token][result.row];
            bool added = adders >> w & 1;
            float own = part[0], own_up = EPILOGUE == GATED ? part[8] : 0;
            sum += added ? own : 0, up += added ? own_up : 0;
        }
        float factor = TOKEN_FACTORS ? shared.factors[result.token] : 1;
        visit(result.token, result.output, terms, sum * factor, up * factor);
    }

    INLINE void fetch(int slot, const mr_matrix_arguments &matrix)
    {
        if (next.left > 0)
            shared.rings[warp][slot].fetch<32>(matrix, share.outputs(next.tile),
                                               share.first_step + next.step, threadIdx.x % 32);
        cp_async_commit();
        next.advance(share);
    }

    static INLINE uint4 operand_of(const Row &row, int own)
    {
        if (WIDENED) return e4m3x8_to_f16(row.e4m3_codes(own));
        float values[8];
        row.values(values, own);
        return pairs_of<ACTIVATION>(values);
    }

    static INLINE uint4 operand_of(uint4 piece)
    {
        if (OPERAND == ACTIVATION) return piece;
        return map_pairs(piece, [](u32 both) {
            return pair<OPERAND>(unpair<ACTIVATION>(both).x, unpair<ACTIVATION>(both).y);
        });
    }

    INLINE void compute_x(const mr_gemm_arguments &a, const NormWeight &weight, int first)
    {
#pragma unroll 1
        for (int token = 0; token < TOKENS; token++) {
            Row row(a.input, weight, first + min(token, a.n_tokens - 1), shared.scratch[token]);
            if (TOKEN_FACTORS && threadIdx.x == 0) shared.factors[token] = row.scale[0];
#pragma unroll
            for (int own = 0; own < divide_up(X_PIECES, 32 * WARPS); own++) {
                int piece = piece_column(own) / 8;
                uint4 values = own < OWN_PIECES ? operand_of(row, own) : uint4{};
                float sum = SHIFTED ? sum_of_group(values) : 0;
                if (piece < X_PIECES) shared.operands.put(token, piece, values, sum);
            }
        }
    }

    /* A stretch is 16 pieces of one token. In each round a warp takes eight, and it reworks them
     * while those of later rounds are on their way. */
    INLINE void copy_x(const mr_gemm_arguments &a, int first)
    {
        constexpr int ROUNDS = divide_up(TOKENS * divide_up(X_PIECES, 16), 8 * WARPS);
        auto x = static_cast<const uint4 *>(a.input.x) + first * (X_PITCH / 8);
        u32 lane = threadIdx.x % 32;
#pragma unroll 1
        for (int round = 0; round < ROUNDS; round++) {
#pragma unroll
            for (int i = 0; i < 8; i += 2) {
                u32 stretch = (round * WARPS + warp) * 8 + i + lane / 16;
                int token = stretch % TOKENS, own = stretch / TOKENS * 16 + lane % 16;
                int piece = share.first_step * (WIDTH / 8) + own;
                if (own < X_PIECES)
                    cp_async(&shared.operands.x[token][own], x + token * (X_PITCH / 8) + piece,
                             token < a.n_tokens && piece < ROW_PIECES);
            }
            cp_async_commit();
        }
        if (TOKEN_FACTORS && threadIdx.x < TOKENS)
            shared.factors[threadIdx.x] =
                token_factor(a, first + min(int(threadIdx.x), a.n_tokens - 1));
        if (CODE == PLAIN) return cp_async_wait<0>();
#pragma unroll 1
        for (int round = 0; round < ROUNDS; round++) {
            cp_async_wait<ROUNDS - 1>();
            cp_async_commit(); /* none, so that the same wait serves the next round */
            __syncwarp();
            rework((round * WARPS + warp) * 8 + lane / 4);
        }
    }

    /* Four lanes share a stretch. */
    INLINE void rework(u32 stretch)
    {
        int token = stretch % TOKENS, first = stretch / TOKENS * 16 + threadIdx.x % 4;
        uint4 pieces[4] = {};
#pragma unroll
        for (int unit = 0; unit < 4; unit++)
            if (first < X_PIECES)
                pieces[unit] = operand_of(shared.operands.x[token][first + 4 * unit]);
#pragma unroll
        for (int unit = 0; unit < 4; unit++) {
            float sum = SHIFTED ? sum_of_group(pieces, unit) : 0;
            if (first < X_PIECES) shared.operands.put(token, first + 4 * unit, pieces[unit], sum);
        }
    }
};
