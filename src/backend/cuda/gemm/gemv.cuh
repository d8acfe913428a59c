/* Tensor-core GEMV for 1 to 8 tokens, as phases that gemv.cu and moe_gemv_up.cu put together.
 * Decode spends most of its time here.
 *
 * Layout   W is as weights.cuh describes, in any code. Weights are the MMA's A operand (M = 16) and
 *          tokens its N = 8 side, so 8 tokens take no more MMAs than one. A block keeps all of x in
 *          shared memory; if x would not fit, split-K divides the columns among blocks.
 * Bound    Memory: every weight is read once. The time that is lost is lost between kernels, so a
 *          block fills its pipelines before its PDL wait and, where it can, leaves half of the SM
 *          to a block of the next kernel.
 * Block    Usually one per SM, with an equal range of the outputs, cut into row tiles of up to 16
 *          rows.
 * Warp     A weight tile is one row tile by TILE_K columns. The block's weight tiles are numbered
 *          along K first, and each warp streams an equal range of them through its own cp.async
 *          pipeline, as in Stream-K. So the warps are balanced for any shape, and the main loop has
 *          no block barrier. At the end, each row tile's partial sums are added in warp order, so
 *          the result is repeatable.
 * Defines  Those of prologue.cuh, weights.cuh and epilogue.cuh; TOKENS, BLOCKS, STAGES, TILE_K;
 *          FUSED to run the prologue here, and otherwise x is ready, with rows X_PITCH apart. */
#pragma once

#include "backend/cuda/gemm/gemv_sums.cuh"

constexpr int MAX_TILES = divide_up(divide_up(OUTPUTS, BLOCKS), TILE_OUTPUTS);

struct Shared {
    Stage stages[WARPS][STAGES];
    SharedInput input;
    PairTable table;
    /* Warp w's partial sums of row tile i are at [i + w]. The warps' ranges are in order, so no two
     * partial sums share an index. */
    float sums[MAX_TILES + WARPS - 1][TOKENS][16];
    RowScratch scratch[TOKENS];
    float token_scales[TOKENS];
    u16 contributors[MAX_TILES]; /* for each row tile, a mask of the warps with a partial sum */
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's plan must cover this");

extern __shared__ __align__(128) u8 memory[];

/* This block's part of the matrix: its row tiles, and its split's K tiles. */
struct Partition {
    int first_output, n_outputs, n_tiles, tile_outputs, first_k_tile, n_k_tiles;

    INLINE Partition(u32 row_block, u32 split)
    {
        first_output = u64(OUTPUTS) * row_block / BLOCKS;
        n_outputs = u64(OUTPUTS) * (row_block + 1) / BLOCKS - first_output;
        n_tiles = divide_up(n_outputs, TILE_OUTPUTS);
        /* Rows are spread evenly, so that all weight tiles hold about the same number of bytes. */
        tile_outputs = divide_up(n_outputs, n_tiles);
        first_k_tile = SPLIT_K == 1 ? 0 : K_TILES * split / SPLIT_K;
        n_k_tiles = SPLIT_K == 1 ? K_TILES : K_TILES * (split + 1) / SPLIT_K - first_k_tile;
    }
    /* The number of a warp's first weight tile. */
    INLINE int warp_start(int warp) const
    {
        return u32(n_tiles * n_k_tiles * warp) / WARPS;
    }
    INLINE u32 contributors(int tile) const
    {
        u32 warps = 0;
#pragma unroll
        for (int w = 0; w < WARPS; w++)
            warps |= (max(warp_start(w), tile * n_k_tiles) <
                      min(warp_start(w + 1), (tile + 1) * n_k_tiles))
                     << w;
        return warps;
    }
    INLINE OutputRange outputs(int tile) const
    {
        return {first_output + tile * tile_outputs,
                min(tile_outputs, n_outputs - tile * tile_outputs)};
    }
};

/* A position in a warp's range of weight tiles, and how many are left. */
struct Cursor {
    int tile, k_tile, left;

    INLINE Cursor(const Partition &part, int warp)
    {
        int first = part.warp_start(warp);
        tile = first / part.n_k_tiles, k_tile = first % part.n_k_tiles;
        left = part.warp_start(warp + 1) - first;
    }
    INLINE void advance(const Partition &part)
    {
        left--;
        if (++k_tile == part.n_k_tiles) tile++, k_tile = 0;
    }
};

/* Result i of the block, numbered as [row tile][token][row]. A short tile has rows that do not
 * exist. */
struct Result {
    int row, token, tile, output;
    bool exists;

    INLINE Result(const Partition &part, u32 i)
        : row(i % TILE_OUTPUTS), token(i / TILE_OUTPUTS % TOKENS), tile(i / TILE_OUTPUTS / TOKENS),
          output(part.outputs(tile).first + row), exists(row < part.outputs(tile).count)
    {
    }
};

struct Gemv {
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const Partition part;
    Cursor next = {part, warp};
    /* Most threads write at most one result. Its indices and epilogue terms are fetched at the
     * start, because the next kernel is waiting by the time of the epilogue. */
    const Result first_result = {part, threadIdx.x};
    EpilogueTerms first_terms;

    INLINE Gemv(u32 row_block, u32 split) : part(row_block, split)
    {
        if (threadIdx.x == 0) shared.input.clear_padding();
        shared.table.fill();
    }

    /* Fills the pipelines. Reads only weights, so it may run before the PDL wait. */
    INLINE void start(const mr_gemm_arguments &a)
    {
#pragma unroll 1
        for (int slot = 0; slot < STAGES; slot++) fetch(slot, a.matrix);
        if (first_result.exists) first_terms = {a, first_result.output};
        for (int tile = threadIdx.x; tile < part.n_tiles; tile += 32 * WARPS)
            shared.contributors[tile] = part.contributors(tile);
    }

    /* Brings TOKENS rows of x, from row `first` on, into shared memory. */
    INLINE void load_x(const mr_gemm_arguments &a, const NormWeight &weight, int first)
    {
        static_assert(!FUSED || SPLIT_K == 1, "the prologue needs the whole row");
        if (FUSED)
            compute_x(a, weight, first);
        else
            copy_x(a, first);
        __syncthreads();
    }

    /* The main loop. It ends by starting the L2 prefetch of the next matrix. */
    INLINE void multiply(const mr_matrix_arguments &matrix, const mr_prefetch_arguments &prefetch)
    {
        Accumulators sums;
        Cursor now = {part, warp};
        for (int slot = 0; now.left > 0; slot = slot + 1 < STAGES ? slot + 1 : 0) {
            cp_async_wait<STAGES - 1>();
            __syncwarp();
            sums.add(shared.stages[warp][slot], shared.input, shared.table, now.k_tile,
                     part.first_k_tile + now.k_tile);
            __syncwarp();
            fetch(slot, matrix);
            int tile = now.tile;
            now.advance(part);
            if (now.k_tile == 0 || now.left == 0) sums.flush(shared.sums[tile + warp]);
        }
        prefetch_l2_bulk(prefetch);
        __syncthreads();
    }

    /* Divides the block's results among its threads, and calls visit(token, output, terms, sum, up)
     * for each. */
    template <class F> INLINE void for_each_output(const mr_gemm_arguments &a, F visit) const
    {
        if (first_result.exists) reduce(first_result, first_terms, visit);
#pragma unroll 4
        for (int round = 1; round < divide_up(MAX_TILES * TOKENS * TILE_OUTPUTS, 32 * WARPS);
             round++) {
            const Result result(part, round * 32 * WARPS + threadIdx.x);
            if (result.exists) reduce(result, {a, result.output}, visit);
        }
    }

  private:
    template <class F>
    INLINE void reduce(const Result &result, const EpilogueTerms &terms, F visit) const
    {
        float sum = 0, up = 0;
        u32 contributors = shared.contributors[result.tile];
#pragma unroll
        for (int w = 0; w < WARPS; w++) {
            const float *partial = &shared.sums[result.tile + w][result.token][result.row];
            bool added = contributors >> w & 1;
            float own = partial[0], own_up = EPILOGUE == GLU ? partial[8] : 0;
            sum += added ? own : 0, up += added ? own_up : 0;
        }
        float factor = TOKEN_SCALES ? shared.token_scales[result.token] : 1;
        visit(result.token, result.output, terms, sum * factor, up * factor);
    }

    INLINE void fetch(int slot, const mr_matrix_arguments &matrix)
    {
        if (next.left > 0)
            shared.stages[warp][slot].fetch<32>(matrix, part.outputs(next.tile),
                                                part.first_k_tile + next.k_tile, threadIdx.x % 32);
        cp_async_commit();
        next.advance(part);
    }

    /* Runs the prologue for each token. Every block repeats this work, which saves a kernel. */
    INLINE void compute_x(const mr_gemm_arguments &a, const NormWeight &weight, int first)
    {
#pragma unroll 1
        for (int token = 0; token < TOKENS; token++) {
            Row row(a.prologue, weight, first + min(token, a.n_tokens - 1), shared.scratch[token]);
            if (TOKEN_SCALES && threadIdx.x == 0) shared.token_scales[token] = row.scale[0];
#pragma unroll
            for (int own = 0; own < divide_up(X_VECS, 32 * WARPS); own++)
                shared.input.put_own(token, row, own, vec_column(own) / 8 < X_VECS);
        }
    }

    /* Copies an x that is ready. A chunk is 16 vectors (128 columns) of one token, and a warp
     * copies eight chunks in each round. For quantised weights, the warp then converts each round's
     * chunks while later rounds are still in flight. */
    INLINE void copy_x(const mr_gemm_arguments &a, int first)
    {
        constexpr int ROUNDS = divide_up(TOKENS * divide_up(X_VECS, 16), 8 * WARPS);
        auto x = static_cast<const uint4 *>(a.prologue.x) + first * (X_PITCH / 8);
        u32 lane = threadIdx.x % 32;
#pragma unroll 1
        for (int round = 0; round < ROUNDS; round++) {
#pragma unroll
            for (int i = 0; i < 8; i += 2) {
                u32 chunk = (round * WARPS + warp) * 8 + i + lane / 16;
                int token = chunk % TOKENS, own = chunk / TOKENS * 16 + lane % 16;
                int vec = part.first_k_tile * (TILE_K / 8) + own;
                if (own < X_VECS)
                    cp_async(&shared.input.x[token][own], x + token * (X_PITCH / 8) + vec,
                             token < a.n_tokens && vec < ROW_VECS);
            }
            cp_async_commit();
        }
        if (TOKEN_SCALES && threadIdx.x < TOKENS)
            shared.token_scales[threadIdx.x] =
                token_scale(a, first + min(int(threadIdx.x), a.n_tokens - 1));
        if (CODE == PLAIN) return cp_async_wait<0>();
#pragma unroll 1
        for (int round = 0; round < ROUNDS; round++) {
            cp_async_wait<ROUNDS - 1>();
            cp_async_commit(); /* an empty group, so that the same wait serves the next round */
            __syncwarp();
            convert_x((round * WARPS + warp) * 8 + lane / 4);
        }
    }

    /* Converts a chunk in place to the form that SharedInput holds. Four lanes share the chunk. */
    INLINE void convert_x(u32 chunk)
    {
        int token = chunk % TOKENS, first = chunk / TOKENS * 16 + threadIdx.x % 4;
        uint4 vecs[4] = {};
#pragma unroll
        for (int k_block = 0; k_block < 4; k_block++)
            if (first < X_VECS)
                vecs[k_block] = operand_of(shared.input.x[token][first + 4 * k_block]);
#pragma unroll
        for (int k_block = 0; k_block < 4; k_block++) {
            float sum = X_SUMS ? sum_of_group(vecs, k_block) : 0;
            if (first < X_VECS) shared.input.put(token, first + 4 * k_block, vecs[k_block], sum);
        }
    }
};
