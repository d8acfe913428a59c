/* The pipeline of the warp-specialised GEMMs for sm_90a: its stages in shared memory, and the
 * producer warps that fill them. The consumers are in the mainloop files.
 *
 * Layout   W is row-major, behind the tensor map of launch.c. Unless TOKEN_MAJOR, weights are
 *          wgmma's A operand (M = 64) and tokens are its N, so a few tokens waste little of the
 *          tensor cores. A stage holds its BLOCK_ROWS rows in row groups of 8. With a GLU, groups
 *          of gate rows alternate with their up rows, so that a lane holds both the gate and the up
 *          of an output.
 * Warp     The first CONSUMER_WARPS multiply; unless TOKEN_MAJOR, each owns 2 * TILES adjacent row
 *          groups. The next warp loads the weights and their scales, which it may do before the PDL
 *          wait. The rest load x.
 * Defines  Those of weights.cuh and epilogue.cuh; WARPS; BLOCK_ROWS, a multiple of 16; TILES, a
 *          warpgroup's wgmma tiles; TOKENS; STAGES, each of TILE_K columns; FP8_MMA if both
 *          operands are E4M3, and X_GROUP_SCALES if x then has a scale for every 128 columns;
 *          X_PITCH, with zeros past COLUMNS; GATHER to load x row by row, and not with TMA. */
#pragma once

#include "backend/cuda/gemm/weight_tile.cuh"
#include "backend/cuda/runtime/hopper.cuh"

/* Whether the consumers dequantise the weights, or wgmma reads them as they are. */
#define DEQUANTIZES (!FP8_MMA && BITS < 16)

constexpr int PARTS = EPILOGUE == GLU ? 2 : 1, BLOCK_OUTPUTS = BLOCK_ROWS / PARTS;
constexpr int CONSUMER_WARPS = TOKEN_MAJOR ? 8 : 4 * divide_up(BLOCK_ROWS, 64 * TILES);
/* Where BLOCK_ROWS is no multiple of 64, the last warpgroup reads past the weights into whatever
 * lies there, and those sums are dropped. */
constexpr int READ_ROWS = TOKEN_MAJOR ? BLOCK_ROWS : 16 * TILES * CONSUMER_WARPS;
constexpr int CONSUMER_THREADS = 32 * CONSUMER_WARPS,
              X_THREADS = 32 * WARPS - CONSUMER_THREADS - 32;
constexpr Type X_TYPE = FP8_MMA ? E4M3 : ACTIVATION;

/* A slice is 128 bytes of each row, the width of the swizzle; a stage may also be half a slice,
 * or with 2-bit elements a quarter. */
constexpr int ROW_BYTES = TILE_K * BITS / 8, SLICES = divide_up(ROW_BYTES, 128);
constexpr int X_SLICES = TILE_K * SIZE<X_TYPE> / 128;

/* Weights are [row group][slice][row], and x is [slice][token]. The swizzle needs x aligned to
 * 1,024 bytes. */
struct Stage {
    u8 weights[divide_up(BLOCK_ROWS * ROW_BYTES, 1024) * 1024], x[X_SLICES][TOKENS * 128];
};

/* A stage's scales. For dequantising, each row has its own. FP8 has one f32 for each row group and
 * slice. */
constexpr int SCALE_BYTES = TILE_K / 128 * RECORD_BYTES;
constexpr int SCALE_STRIDE = SCALE_BYTES < 4 ? 4 : SCALE_BYTES, SCALE_SHARERS = FP8_MMA ? 8 : 1;

struct Scales {
    alignas(16) u8 weights[GROUP ? READ_ROWS / SCALE_SHARERS : 1][SCALE_STRIDE];
    /* In the order of x_scale_index(). */
    alignas(
        16) float x[X_GROUP_SCALES ? SLICES : 1][X_GROUP_SCALES ? divide_up(TOKENS, 16) * 16 : 1];
};

/* Puts the four of every 16 tokens that a lane has sums for side by side. */
INLINE u32 x_scale_index(u32 token)
{
    if (TOKEN_MAJOR) return token;
    return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
}

constexpr int OVERHANG = READ_ROWS * ROW_BYTES - int(sizeof(Stage));

struct Buffers {
    Stage stages[STAGES];
    u8 overhang[OVERHANG > 0 ? OVERHANG : 16];
    Scales scales[STAGES];
};

struct Barriers {
    MBarrier full[STAGES], empty[STAGES];

    /* __syncthreads() must follow. TMA arrives once for each operand that it loads, and cp.async
     * once for each thread. */
    INLINE void init()
    {
        if (threadIdx.x >= STAGES) return;
        full[threadIdx.x].init(1 + (GROUP ? 32 : 0) + !GATHER +
                               (GATHER || X_GROUP_SCALES ? X_THREADS : 0));
        empty[threadIdx.x].init(CONSUMER_WARPS);
        fence_proxy_async();
    }
};

/* A block's piece of the GEMM: BLOCK_ROWS rows by `count` tokens, over the columns [begin, end). */
struct Tile {
    int expert, first_output;
    int first, count;
    bool sole_reader; /* no other tile has these weights */
    int begin = 0, end = COLUMNS;
    int rows = BLOCK_ROWS; /* in the box of the weights' tensor map */
};

/* A warp's position in the pipeline. */
struct Pipeline : PipelineState<STAGES> {
    Buffers &buffers;
    Barriers &barriers;

    INLINE Pipeline(Buffers &buffers, Barriers &barriers) : buffers(buffers), barriers(barriers)
    {
    }

    INLINE Stage &stage() const
    {
        return buffers.stages[slot];
    }
    INLINE Scales &scales() const
    {
        return buffers.scales[slot];
    }
    INLINE MBarrier &full() const
    {
        return barriers.full[slot];
    }
    INLINE void wait_until_empty() const
    {
        barriers.empty[slot].wait(parity ^ 1);
    }
    /* A consumer warp has finished with a stage. */
    INLINE void release(u32 spent, bool wanted = true) const
    {
        __syncwarp();
        barriers.empty[spent].arrive_if(wanted && threadIdx.x % 32 == 0);
    }
};

/* ---- Producers ------------------------------------------------------------------------------- */

/* A lane copies all of a row's scales, so it needs one address for each row and no more. */
INLINE void fetch_weight_scales(Scales &to, const mr_matrix_arguments &matrix, const Tile &tile,
                                int column)
{
    constexpr int GRAIN = widest_copy(SCALE_STRIDE | SCALE_PITCH),
                  N_ROWS = BLOCK_ROWS / SCALE_SHARERS;
    u32 first_row = tile.expert * ROWS + tile.first_output;
    u32 offset = u32(column) / 128 * RECORD_BYTES & ~3;
#pragma unroll
    for (u32 pass = 0; pass < divide_up(N_ROWS, 32); pass++) {
        u32 i = 32 * pass + threadIdx.x % 32, row = i * SCALE_SHARERS;
        const u8 *from = scales_of_row(matrix, first_row + OutputRange::row_offset(row)) + offset;
#pragma unroll
        for (int at = 0; at < SCALE_STRIDE; at += GRAIN)
            if (N_ROWS % 32 == 0 || i < N_ROWS)
                cp_async<GRAIN>(to.weights[i] + at, from + at,
                                tile.first_output + OutputRange::place(row) < OUTPUTS &&
                                    (COLUMNS % TILE_K == 0 || offset + at < SCALE_PITCH));
    }
}

INLINE void produce_weights(Pipeline &pipeline, const mr_tensor_map &map,
                            const mr_matrix_arguments &matrix, const Tile &tile)
{
    if (!GROUP && threadIdx.x % 32 > 0) return; /* as in produce_x() */
    int row_group = u32(tile.expert * ROWS + tile.first_output) / 8;
#pragma unroll 1
    for (u32 column = tile.begin; column < tile.end; column += TILE_K, pipeline.advance()) {
        pipeline.wait_until_empty();
        if (threadIdx.x % 32 == 0) {
            int byte = column * BITS / 8;
            pipeline.full().arrive_expect_tx(tile.rows * ROW_BYTES);
            tma_load_5d(pipeline.stage().weights, map,
                        {SLICES > 1 ? 0 : byte / 2, 0, SLICES > 1 ? byte / 128 : 0, 0, row_group},
                        tile.sole_reader, pipeline.full());
        }
        if constexpr (GROUP != 0) {
            fetch_weight_scales(pipeline.scales(), matrix, tile, column);
            pipeline.full().cp_async_arrive();
        }
    }
}

/* The rows of x for every STEP-th token of a tile from `first`, or -1 past the last token. The
 * tokens past it are not loaded: their columns of the product are garbage, and are dropped. */
template <int STEP> struct TokenRows {
    static constexpr int COUNT = divide_up(TOKENS, STEP);
    int rows[COUNT];

    template <class F> INLINE TokenRows(int first, const Tile &tile, F row_of)
    {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            rows[i] = first + i * STEP < tile.count ? row_of(tile.first + first + i * STEP) : -1;
    }
};

/* Token i of the tile is row row_of(tile.first + i) of x. Without GATHER, the rows are adjacent,
 * and `map` has boxes of `box_tokens` of them. */
template <class F>
INLINE void produce_x(Pipeline &pipeline, const mr_tensor_map *map, int box_tokens,
                      const mr_prologue_arguments &in, const Tile &tile, F row_of)
{
    constexpr int X_BYTES = X_PITCH * SIZE<X_TYPE>, X_GROUPS = divide_up(COLUMNS, 128);
    const u32 thread = threadIdx.x - CONSUMER_THREADS - 32;
    /* A thread that the full barriers do not count could fall a whole phase behind, and hang. */
    if (!GATHER && !X_GROUP_SCALES && thread > 0) return;
    const TokenRows<X_THREADS / 8> gathered(thread / 8, tile, row_of);
    const TokenRows<X_THREADS> scaled(thread, tile, row_of);
#pragma unroll 1
    for (u32 column = tile.begin; column < tile.end; column += TILE_K, pipeline.advance()) {
        pipeline.wait_until_empty();
        if (!GATHER && thread == 0) pipeline.full().arrive_expect_tx(X_SLICES * box_tokens * 128);
#pragma unroll
        for (int slice = 0; slice < X_SLICES; slice++) {
            u8 *to = pipeline.stage().x[slice];
            int byte = column * SIZE<X_TYPE> + 128 * slice;
            if (!GATHER && thread == 0)
                tma_load_2d(to, *map, {byte / 2, tile.first}, pipeline.full());
            byte += thread % 8 * 16;
#pragma unroll
            for (int i = 0; GATHER && i < gathered.COUNT; i++)
                if (gathered.rows[i] >= 0)
                    cp_async(
                        Swizzled<TOKENS>{to}.at(thread / 8 + i * X_THREADS / 8, thread % 8 * 16),
                        static_cast<const u8 *>(in.x) + byte + size_t(gathered.rows[i]) * X_BYTES,
                        X_PITCH % TILE_K == 0 || byte < X_BYTES);
#pragma unroll
            for (int i = 0, group = column / 128 + slice; X_GROUP_SCALES && i < scaled.COUNT; i++)
                if (scaled.rows[i] >= 0)
                    cp_async<4>(&pipeline.scales().x[slice][x_scale_index(thread + i * X_THREADS)],
                                static_cast<const float *>(in.scales) + scaled.rows[i] * X_GROUPS +
                                    group,
                                X_GROUPS % SLICES == 0 || group < X_GROUPS);
        }
        if (GATHER || X_GROUP_SCALES) pipeline.full().cp_async_arrive();
    }
}
