/* stream: the product for 1 to 8 tokens, with its input and output steps. Decode spends most of its
 * time here.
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
#include "row.cuh"
#include "slab.cuh"

using Stage = Slab<16, WIDTH>;

constexpr int STEPS = divide_up(COLUMNS, WIDTH);
constexpr int MOST_TILES = divide_up(divide_up(OUTPUTS, BLOCKS), TILE_OUTPUTS);
/* In pieces. The 4 more put two tokens' pieces in different banks. */
constexpr int X_PIECES = divide_up(STEPS, SPLITS) * WIDTH / 8, X_STRIDE = X_PIECES + 4;

/* A scale that covers whole units goes on their sum, in f32: that is exact, and less work. */
constexpr bool SCALE_SUMS = GROUP >= 32 && !FOLDED_SCALE;

struct Shared {
    Stage rings[WARPS][STAGES];
    uint4 x[TOKENS * X_STRIDE];
    float sums[MOST_TILES + WARPS - 1][TOKENS][16]; /* warp w's part of tile i is at i + w */
    RowScratch scratch[TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host's plan must cover this");

/* This block's part of the matrix. */
struct Share {
    int first_output, n_outputs, n_tiles, tile_outputs, first_step, n_steps;

    INLINE Share()
    {
        first_output = u64(OUTPUTS) * blockIdx.x / BLOCKS;
        n_outputs = u64(OUTPUTS) * (blockIdx.x + 1) / BLOCKS - first_output;
        n_tiles = divide_up(n_outputs, TILE_OUTPUTS);
        tile_outputs = divide_up(n_outputs, n_tiles); /* so that all carry about the same bytes */
        first_step = SPLITS == 1 ? 0 : STEPS * blockIdx.y / SPLITS;
        n_steps = SPLITS == 1 ? STEPS : STEPS * (blockIdx.y + 1) / SPLITS - first_step;
    }
    INLINE int first_slab(int warp) const
    {
        return n_tiles * n_steps * warp / WARPS;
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

INLINE void fetch(Stage &stage, Cursor &next, const Share &share, const mr_matrix_arguments &matrix)
{
    if (next.left > 0)
        stage.fetch<32>(matrix, share.outputs(next.tile), share.first_step + next.step,
                        threadIdx.x % 32);
    commit_copies();
    next.advance(share);
}

INLINE void compute_x(Shared &shared, const mr_product_arguments &a, const NormWeight &weight)
{
    static_assert(!FUSED || SPLITS == 1, "the input step needs the whole row");
#pragma unroll 1
    for (int token = 0; token < TOKENS; token++) {
        Row row(a.input, weight, min(token, a.n_tokens - 1), shared.scratch[token]);
#pragma unroll
        for (int own = 0; own < divide_up(X_PIECES, 32 * WARPS); own++) {
            float values[8] = {};
            if (own < OWN_PIECES) row.values(values, own);
            if (piece_column(own) < 8 * X_PIECES)
                shared.x[token * X_STRIDE + piece_column(own) / 8] =
                    to_code_order(pairs_of<ACTIVATION>(values));
        }
    }
}

INLINE void copy_x(Shared &shared, const mr_product_arguments &a, const Share &share)
{
    auto x = static_cast<const uint4 *>(a.input.x);
    for (u32 i = threadIdx.x; i < TOKENS * X_PIECES; i += 32 * WARPS) {
        int token = i / X_PIECES, piece = share.first_step * (WIDTH / 8) + i % X_PIECES;
        copy_async(&shared.x[token * X_STRIDE + i % X_PIECES], x + token * (X_PITCH / 8) + piece,
                   token < a.n_tokens && piece < ROW_PIECES);
    }
    commit_copies();
    wait_for_copies<0>();
#pragma unroll 4
    for (u32 i = threadIdx.x; PAIR_SPAN > 1 && i < TOKENS * X_PIECES; i += 32 * WARPS) {
        uint4 &piece = shared.x[i / X_PIECES * X_STRIDE + i % X_PIECES];
        piece = to_code_order(piece);
    }
}

/* `x` points at this lane's piece of the first unit. There are two chains of sums, so that one mma
 * need not wait for the one before it. */
INLINE void multiply(float (&sums)[2][4], const Stage &stage, const uint4 *x, int step)
{
    constexpr u32 ONES = PAIR_POWER<ACTIVATION, 0>;
    int g = threadIdx.x % 32 / 4;
    float of_group[4] = {}, x_of_group[4] = {};
    Piece pieces[2][2];
#pragma unroll
    for (int unit = 0; unit < Stage::UNITS; unit++) {
        if (unit % 2 == 0) stage.read(pieces, 0, unit);
        const Piece *piece = pieces[unit % 2];
        Cell upper = stage.cell(g, unit, step), lower = stage.cell(g + 8, unit, step);
        uint4 inputs = x[4 * unit];
        if (!SCALE_SUMS) {
            multiply_unit(sums[unit % 2], decode_scaled(piece[0], upper),
                          decode_scaled(piece[1], lower), inputs);
            continue;
        }
        multiply_unit(of_group, decode(piece[0], upper.zero), decode(piece[1], lower.zero), inputs);
        if (OFFSETS)
            multiply_unit(x_of_group, {ONES, ONES, ONES, ONES}, {ONES, ONES, ONES, ONES}, inputs);
        if (32 * (unit + 1) % CELL_COLUMNS) continue;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const Cell &cell = i < 2 ? upper : lower;
            sums[0][i] = fmaf(of_group[i], cell.scale, sums[0][i]);
            if (OFFSETS) sums[0][i] = fmaf(x_of_group[i], cell.offset, sums[0][i]);
            of_group[i] = x_of_group[i] = 0;
        }
    }
}

INLINE void set_aside(float (&to)[TOKENS][16], float (&sums)[2][4])
{
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int token = lane % 4 * 2 + i % 2;
        if (i % 2 < TOKENS && token < TOKENS)
            to[token][lane / 4 + i / 2 * 8] = sums[0][i] + sums[1][i];
        sums[0][i] = sums[1][i] = 0;
    }
}

INLINE void write_outputs(const Shared &shared, const mr_product_arguments &a, const Share &share)
{
    for (u32 i = threadIdx.x; i < share.n_tiles * TOKENS * TILE_OUTPUTS; i += 32 * WARPS) {
        int row = i % TILE_OUTPUTS, token = i / TILE_OUTPUTS % TOKENS,
            tile = i / TILE_OUTPUTS / TOKENS;
        Outputs outputs = share.outputs(tile);
        if (row >= outputs.count || token >= a.n_tokens) continue;
        float sum = 0, up = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            int begin = max(share.first_slab(warp), tile * share.n_steps);
            if (begin >= min(share.first_slab(warp + 1), (tile + 1) * share.n_steps)) continue;
            sum += shared.sums[tile + warp][token][row];
            if (OUTPUT_STEP == GATED) up += shared.sums[tile + warp][token][row + 8];
        }
        emit(a, blockIdx.y, token, outputs.first + row, sum * SCALED_SHORTFALL,
             up * SCALED_SHORTFALL);
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2) stream(const mr_product_arguments a)
{
    extern __shared__ __align__(128) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    Stage *ring = shared.rings[warp];
    const Share share;
    Cursor next(share, warp), now = next;

#pragma unroll 1
    for (int slot = 0; slot < STAGES; slot++) fetch(ring[slot], next, share, a.matrix);
    if (threadIdx.x < share.n_outputs) prefetch_terms(a, share.first_output + threadIdx.x);
    if (FUSED) {
        NormWeight weight(a.input);
        wait_for_inputs();
        compute_x(shared, a, weight);
    } else {
        wait_for_inputs();
        copy_x(shared, a, share);
    }
    __syncthreads();

    const uint4 *x = shared.x + lane / 4 % TOKENS * X_STRIDE + lane % 4;
    float sums[2][4] = {};
    for (int slot = 0; now.left > 0; slot = slot + 1 < STAGES ? slot + 1 : 0) {
        wait_for_copies<STAGES - 1>();
        __syncwarp();
        multiply(sums, ring[slot], x + now.step * (WIDTH / 8), share.first_step + now.step);
        __syncwarp();
        fetch(ring[slot], next, share, a.matrix);
        int tile = now.tile;
        now.advance(share);
        if (now.step == 0 || now.left == 0) set_aside(shared.sums[tile + warp], sums);
    }
    __syncthreads();
    write_outputs(shared, a, share);
}
