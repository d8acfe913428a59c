/* latent_absorbed: latent attention in the absorbed form, which is multi-query attention with one
 * wide head whose value is the start of its key. So a tile of the cache is read once, for both.
 * It takes runs of any length, by split-KV, and leaves the partials to latent_output.
 *
 * Bound    Memory in decode. The tensor cores and shared memory for longer runs.
 * Block    ROWS query rows and a split of the context (splits.cuh); two blocks share an SM. It
 *          computes K Q^T and V^T P^T, so that 20 heads waste a sixth of mma's N and not three
 *          eighths of its M.
 * Warp     The rows' queries and accumulators together would take 600 registers of one warp. So
 *          each of the four has every fourth tile of 16 columns, of both, and reads only that
 *          quarter of the cache. Their partial scores meet in shared memory, where four threads
 *          take each row's online softmax.
 * Defines  Those of latent.cuh; ROWS, a multiple of 8 up to 32; STAGES.
 * Check    The CPU back end's latent attention. */
#include "backend/cuda/latent/splits.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, ROW_TILES = ROWS / 8;
constexpr float NO_SCORE = -1e30f; /* the maximum of no scores; finite, so that it subtracts */

/* An odd number of 16-byte chunks in a row keeps shared memory free of bank conflicts. */
using Stage = u16[KV_TILE][WIDTH + 8];

struct Shared {
    alignas(16) Stage stages[STAGES];
    alignas(16) float scores[WARPS][ROWS][KV_TILE + 4];
    alignas(16) u16 weights[ROWS][KV_TILE + 8]; /* the unnormalised probabilities */
    alignas(16) float factors[ROWS];            /* for the accumulators */
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host asks for too little memory");

/* This block's `count` rows from `first`, among those of its run. Its split is the KV tiles from
 * first_tile to before end_tile, and none of its rows sees position `end` or a later one. */
struct Rows {
    Run run;
    int first, count, split, end, first_tile, end_tile;

    INLINE Rows(const mr_latent_arguments &a, const Share &share) : run(a, share.sequence)
    {
        /* Neighbouring blocks share a split in L2. The last rows see the most, so they lead. */
        split = share.index / run.row_tiles();
        first = (run.row_tiles() - 1 - share.index % run.row_tiles()) * ROWS;
        count = min(ROWS, run.n_tokens * HEADS - first);
        end = position(ROWS) + 1;
        u64 n_tiles = divide_up(end, KV_TILE);
        first_tile = n_tiles * split / share.n_splits;
        end_tile = n_tiles * (split + 1) / share.n_splits;
    }
    INLINE int position(int row) const
    {
        return run.start + (first + min(row, count - 1)) / HEADS;
    }
};

/* Streams the split through shared memory. Eight threads copy a row, and each has two rows of a
 * tile, whose pages it looks up one tile ahead. Positions that no row sees become zeros, since the
 * cache may hold NaN there, which would survive the mask. */
struct Loader {
    static constexpr int PASSES = KV_TILE * 8 / THREADS;
    const PagedLatents cache;
    int begin, end, tile, end_tile;
    u32 pages[PASSES];

    INLINE Loader(const mr_latent_arguments &a, int sequence, const Rows &rows)
        : cache(a, sequence), begin(a.first_seen), end(min(rows.end, rows.end_tile * KV_TILE)),
          tile(rows.first_tile), end_tile(rows.end_tile)
    {
        look_up();
    }
    static INLINE int row(int pass)
    {
        return (pass * THREADS + threadIdx.x) / 8;
    }
    INLINE bool is_seen(int position) const
    {
        return position >= begin && position < end;
    }
    INLINE void look_up()
    {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            int position = tile * KV_TILE + row(pass);
            pages[pass] = is_seen(position) ? cache.page(position) : 0;
        }
    }

    /* Brings the first tiles as far as L2. Unlike a copy, that is safe before the PDL wait. */
    INLINE void prefetch() const
    {
#pragma unroll
        for (int pass = 0; pass < STAGES * PASSES; pass++) {
            int position = tile * KV_TILE + row(pass);
            for (int column = threadIdx.x % 8 * 64; is_seen(position) && column < WIDTH;
                 column += 8 * 64)
                prefetch_l2(cache.row(position) + column);
        }
    }

    /* Commits a cp.async group, even past the last tile. */
    INLINE void fetch_next(Stage &stage)
    {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            if (tile >= end_tile) break;
            int position = tile * KV_TILE + row(pass), own = threadIdx.x % 8 * 8;
            const u16 *from = cache.row(position, pages[pass]) + own;
#pragma unroll
            for (int column = 0; column < WIDTH; column += 64)
                if (column + 64 <= WIDTH || column + own < WIDTH)
                    cp_async(&stage[row(pass)][own + column], from + column, is_seen(position));
        }
        cp_async_commit();
        tile++;
        look_up();
    }
};

/* A warp's quarter of the columns. In its accumulators, a lane has rows 2t and 2t + 1. */
struct Columns {
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    uint2 queries[divide_up(WIDTH, 16 * WARPS)][ROW_TILES];
    float acc[divide_up(RANK, 16 * WARPS)][ROW_TILES][4] = {};

    /* Calls visit(index, first column) for the warp's tiles among the first COUNT columns. */
    template <int COUNT, class F> INLINE void for_own_tiles(F visit) const
    {
#pragma unroll
        for (int i = 0; i < divide_up(COUNT, 16 * WARPS); i++) {
            int column = 16 * (WARPS * i + warp);
            if (16 * WARPS * (i + 1) <= COUNT || column < COUNT) visit(i, column);
        }
    }

    INLINE void load_queries(const mr_latent_arguments &a, const Rows &rows)
    {
        size_t first = size_t(rows.run.first_token) * HEADS + rows.first;
#pragma unroll
        for (int r = 0; r < ROW_TILES; r++) {
            size_t row = first + min(8 * r + lane / 4, rows.count - 1);
            auto pairs = reinterpret_cast<const u32 *>(a.absorbed_queries + row * WIDTH) + lane % 4;
            for_own_tiles<WIDTH>([&](int i, int column) {
                queries[i][r] = {pairs[column / 2], pairs[column / 2 + 4]};
            });
        }
    }

    INLINE void score(Shared &shared, const Stage &stage) const
    {
        float dots[KV_TILE / 16][ROW_TILES][4] = {};
        for_own_tiles<WIDTH>([&](int i, int column) {
#pragma unroll
            for (int k = 0; k < KV_TILE / 16; k++) {
                uint4 keys = ldmatrix_x4(&stage[16 * k + lane % 16][column + lane / 16 * 8]);
#pragma unroll
                for (int r = 0; r < ROW_TILES; r++)
                    mma<ACTIVATION>(dots[k][r], keys, queries[i][r].x, queries[i][r].y);
            }
        });
#pragma unroll
        for (int i = 0; i < KV_TILE / 16 * ROW_TILES * 4; i++) {
            int k = i / 4 / ROW_TILES, r = i / 4 % ROW_TILES, j = i % 4;
            shared.scores[warp][8 * r + lane % 4 * 2 + j % 2][16 * k + j / 2 * 8 + lane / 4] =
                dots[k][r][j];
        }
    }

    INLINE void rescale(const Shared &shared)
    {
#pragma unroll
        for (int r = 0; r < ROW_TILES; r++) {
            float2 f = *reinterpret_cast<const float2 *>(&shared.factors[8 * r + lane % 4 * 2]);
#pragma unroll
            for (auto &tile : acc)
                tile[r][0] *= f.x, tile[r][1] *= f.y, tile[r][2] *= f.x, tile[r][3] *= f.y;
        }
    }

    INLINE void accumulate(const Shared &shared, const Stage &stage)
    {
#pragma unroll
        for (int k = 0; k < KV_TILE; k += 16) {
            uint2 weights[ROW_TILES];
#pragma unroll
            for (int r = 0; r < ROW_TILES; r++)
                weights[r] = ldmatrix_x2<false>(&shared.weights[8 * r + lane % 8][k + (lane & 8)]);
            for_own_tiles<RANK>([&](int i, int column) {
                uint4 v = ldmatrix_x4<true>(&stage[k + lane % 16][column + lane / 16 * 8]);
#pragma unroll
                for (int r = 0; r < ROW_TILES; r++)
                    mma<ACTIVATION>(acc[i][r], {v.x, v.z, v.y, v.w}, weights[r].x, weights[r].y);
            });
        }
    }

    INLINE void write(Stage &results) const
    {
        for_own_tiles<RANK>([&](int i, int column) {
#pragma unroll
            for (int j = 0; j < 4 * ROW_TILES; j++)
                store<ACTIVATION>(results[j / 4 * 8 + lane % 4 * 2 + j % 2],
                                  column + (j & 2) * 4 + lane / 4, acc[i][j / 4][j % 4]);
        });
    }
};

/* A thread's part of one row's online softmax: eight positions of each tile. A tile that the row
 * does not see changes no bit of it, so a row's result does not depend on the block's others. */
struct OnlineSoftmax {
    int row = threadIdx.x / 4, column = threadIdx.x % 4 * 8;
    float row_max = NO_SCORE, sum = 0;

    /* The row sees the tile's positions from `first` to `last`. */
    INLINE void update(Shared &shared, float factor, int first, int last)
    {
        float p[8] = {}, new_max = row_max, added = 0;
#pragma unroll
        for (const auto &scores : shared.scores) {
            float part[8];
            load8<F32>(part, scores[row], column);
#pragma unroll
            for (int i = 0; i < 8; i++) p[i] += part[i];
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            p[i] = column + i >= first && column + i <= last ? __fmul_rn(p[i], factor) : -INFINITY;
            new_max = fmaxf(new_max, p[i]);
        }
        new_max = warp_reduce<1, 2>(new_max, Max{});
#pragma unroll
        for (float &weight : p) added += weight = fast_exp2(weight - new_max);
        float rescale = fast_exp2(row_max - new_max);
        row_max = new_max, sum = fmaf(sum, rescale, added);
        store8<ACTIVATION>(shared.weights[row], column, p);
        if (column == 0) shared.factors[row] = rescale;
    }

    /* Leaves the factor that normalises the row, and returns log2 of its denominator. */
    INLINE float finish(Shared &shared) const
    {
        float total = warp_reduce<1, 2>(sum, Sum{});
        if (column == 0) shared.factors[row] = total == 0 ? 0 : 1 / total;
        return total == 0 ? NO_SCORE : row_max + log2f(total);
    }
};

INLINE void write_partials(Shared &shared, const mr_latent_arguments &a, const Share &share,
                           Columns &columns, const OnlineSoftmax &softmax)
{
    const Rows rows(a, share);
    auto first_partial = [&](int row) {
        return share.first_partial + (rows.first + row) / HEADS * share.n_splits;
    };
    auto place = [&](int row) {
        return size_t(first_partial(row) + rows.split) * HEADS + (rows.first + row) % HEADS;
    };
    float log_sum = softmax.row < ROWS ? softmax.finish(shared) : 0;
    if (int row = softmax.row; row < rows.count && softmax.column == 0) {
        a.log_sums[place(row)] = log_sum;
        if (rows.split == 0 && (rows.first + row) % HEADS == 0)
            a.splits[rows.run.first_token + (rows.first + row) / HEADS] = {first_partial(row),
                                                                           share.n_splits};
    }
    __syncthreads();
    columns.rescale(shared);
    columns.write(shared.stages[0]);
    __syncthreads();
    for (u32 i = threadIdx.x; i < rows.count * (RANK / 8); i += THREADS) {
        int row = i / (RANK / 8), column = i % (RANK / 8) * 8;
        chunk_at(a.partials + place(row) * RANK + column) =
            chunk_at(&shared.stages[0][row][column]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    latent_absorbed(const mr_latent_arguments a)
{
    extern __shared__ __align__(128) u8 memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    if (a.in_model_step) pdl_launch_dependents();
    const Share share = find_share(a);
    if (share.sequence < 0) return;
    const Rows rows(a, share);
    Loader loader(a, share.sequence, rows);
    loader.prefetch();
    pdl_wait();

#pragma unroll
    for (Stage &stage : shared.stages) loader.fetch_next(stage);
    Columns columns;
    columns.load_queries(a, rows);
    OnlineSoftmax softmax;
    int position = rows.position(softmax.row);
#pragma unroll 1
    for (int tile = rows.first_tile, slot = 0; tile < rows.end_tile; tile++) {
        Stage &stage = shared.stages[slot];
        slot = slot + 1 < STAGES ? slot + 1 : 0;
        cp_async_wait<STAGES - 1>();
        __syncthreads();
        columns.score(shared, stage);
        __syncthreads();
        if (softmax.row < ROWS)
            softmax.update(shared, a.scale * LOG2_E, a.first_seen - tile * KV_TILE,
                           position - tile * KV_TILE);
        __syncthreads();
        columns.rescale(shared);
        columns.accumulate(shared, stage);
        __syncthreads();
        loader.fetch_next(stage);
    }
    write_partials(shared, a, share, columns, softmax);
}
