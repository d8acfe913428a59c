/* What the decode and verify kernels share: the pipeline that streams a split of the KV cache
 * through shared memory, and a warp's online softmax over it.
 *
 * Warp     Computes K Q^T and V^T P^T, so that 16 cached tokens fill mma's M, and the few query
 *          rows only its N of 8.
 * Defines  Those of heads.cuh; STAGES, each of which holds 16 keys or 16 values. */
#pragma once

#include "backend/cuda/attention/split_kv.cuh"

/* An odd number of 16-byte chunks in a row keeps ldmatrix free of bank conflicts. */
constexpr int PITCH = CACHE_ROW | 16;
constexpr int D_TILES = HEAD_SIZE / 16; /* tiles of 16 columns in a head */

using Stage = u8[16 * PITCH];

/* One of a block's PIPELINES cp.async pipelines, which THREADS threads fill together. It carries
 * the keys and then the values of every PIPELINES-th tile of the block's split. */
template <int PIPELINES, int THREADS> struct KvPipeline {
    const PagedKv &cache;
    const KvSplit &split;
    Stage *stages;
    int number, thread; /* of this pipeline, and of this thread among its THREADS */
    int n_fetched = 0, stage = 0;
    /* The lanes look up 32 tiles' pages at once, so that no fetch waits for the page table. */
    int firsts, pages;

    /* Among the block's tiles, the one that fetch_next() takes. */
    INLINE int next_tile() const
    {
        return n_fetched / 2 * PIPELINES + number;
    }

    /* Commits a cp.async group, even past the last tile, and moves on to the next stage. */
    INLINE void fetch_next()
    {
        int round = n_fetched / 2, own = next_tile(), lane = threadIdx.x % 32;
        if (own < split.n_own_tiles) {
            if (n_fetched % 64 == 0) {
                firsts = split.first_position(min(own + lane * PIPELINES, split.n_own_tiles - 1));
                pages = cache.page_of_tile(firsts, split.begin, split.end);
            }
            cache.fetch_from<THREADS, true>(__shfl_sync(ALL_LANES, pages, round),
                                            Pitched<PITCH>{stages[stage]}, Role(n_fetched % 2),
                                            __shfl_sync(ALL_LANES, firsts, round), split.begin,
                                            split.end, thread);
        }
        cp_async_commit();
        n_fetched++, stage = stage + 1 < STAGES ? stage + 1 : 0;
    }
};

/* The type of the mma operands. With an FP8 cache it is f16, to which FP8 converts in one
 * instruction, against four for bf16. A query beyond f16's range would give NaN, but would be over
 * a hundred times the largest key that FP8 can hold. */
constexpr Type OPERAND = FP8_CACHE ? F16 : ACTIVATION;

/* Converts four E4M3 values to two pairs of f16: bytes 0 and 2, and bytes 1 and 3. */
INLINE uint2 widen_even_odd(u32 codes)
{
#if __CUDA_ARCH__ >= 890
    uint2 pairs;
    asm("{\n\t.reg .b16 low, high;\n\tmov.b32 {low, high}, %2;\n\t"
        "cvt.rn.f16x2.e4m3x2 %0, low;\n\tcvt.rn.f16x2.e4m3x2 %1, high;\n}"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(__byte_perm(codes, 0, 0x3120)));
    return pairs;
#else
    return {pair_from_odd_bytes<F16, E4M3>(codes << 8), pair_from_odd_bytes<F16, E4M3>(codes)};
#endif
}

/* The A fragment of columns [16 d, 16 d + 16) of a KV tile: keys as they are, values transposed.
 * With FP8, a pair holds columns c and c + 2; query_operand() and column_of() match that order. */
template <Role ROLE> INLINE uint4 cache_operand(const u8 *tile, int pitch, int d)
{
    int lane = threadIdx.x % 32;
    if (!FP8_CACHE) {
        uint4 m = ldmatrix_x4<ROLE == VALUE>(tile + lane % 16 * pitch + 32 * d + lane / 16 * 16);
        return ROLE == KEY ? m : uint4{m.x, m.z, m.y, m.w};
    }
    uint2 m = ldmatrix_x2<ROLE == VALUE>(tile + lane % 16 * pitch + 16 * d);
    uint2 upper = widen_even_odd(m.x), lower = widen_even_odd(m.y);
    return ROLE == KEY ? uint4{upper.x, lower.x, upper.y, lower.y}
                       : uint4{upper.x, upper.y, lower.x, lower.y};
}

/* The B fragment of columns [16 d, 16 d + 16) of a query. */
INLINE uint2 query_operand(const u16 *query, int d)
{
    auto pairs = reinterpret_cast<const u32 *>(query + 16 * d);
    int t = threadIdx.x % 4;
    if (!FP8_CACHE) return {pairs[t], pairs[t + 4]};
    float2 front = unpair<ACTIVATION>(pairs[2 * t]), back = unpair<ACTIVATION>(pairs[2 * t + 1]);
    return {pair<OPERAND>(front.x, back.x), pair<OPERAND>(front.y, back.y)};
}

/* A lane's query fragments. They stay in registers, unless the head is so large that the
 * accumulators need those. */
struct Query {
    static constexpr bool HELD = HEAD_SIZE <= 256;
    const u16 *row;
    uint2 held[D_TILES];

    INLINE void load(const u16 *from)
    {
        row = from;
#pragma unroll
        for (int d = 0; HELD && d < D_TILES; d++) held[d] = query_operand(row, d);
    }
    INLINE uint2 operator[](int d) const
    {
        return HELD ? held[d] : query_operand(row, d);
    }
};

/* The column of the head that is in row g + 8 half of the accumulators acc[d]. */
INLINE int column_of(int d, int half)
{
    int g = threadIdx.x % 32 / 4;
    return 16 * d + (FP8_CACHE ? 2 * g + half : g + 8 * half);
}

/* A warp's online softmax for ROW_TILES tiles of 8 query rows, with its output accumulators. A lane
 * holds rows 2t and 2t + 1 of each tile, and numbers them 2 tile and 2 tile + 1. */
template <int ROW_TILES> struct OnlineSoftmax {
    static constexpr int LANE_ROWS = 2 * ROW_TILES;
    float acc[ROW_TILES][D_TILES][4] = {}, row_max[LANE_ROWS], row_sum[LANE_ROWS] = {};
    uint2 weights[ROW_TILES]; /* from update(): the unnormalised probabilities, as B fragments */

    INLINE OnlineSoftmax()
    {
#pragma unroll
        for (float &largest : row_max) largest = -1e30f;
    }

    /* The warp's row that is this lane's row i. */
    static INLINE int row(int i)
    {
        return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
    }

    /* An attention sink is one more score, with no value. Only one warp of one split starts a row
     * with it, so it counts once. */
    template <class F> INLINE void start_with_sinks(F sink_of_row)
    {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            row_max[i] = fmaxf(row_max[i], sink_of_row(row(i)) * LOG2_E);
            row_sum[i] = threadIdx.x % 32 < 4;
        }
    }

    /* Scores a tile of keys, updates the running maximum and sum, and rescales the accumulators.
     * sees(i, key) is the mask of this lane's row i, for the keys 0 to 15. */
    template <class F>
    INLINE void update(const u8 *keys, int pitch, const Query (&queries)[ROW_TILES],
                       const Scaling &scaling, F sees)
    {
        float dots[ROW_TILES][2][4] = {};
#pragma unroll
        for (int d = 0; d < D_TILES; d++) {
            uint4 k = cache_operand<KEY>(keys, pitch, d);
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; tile++)
                mma<OPERAND>(dots[tile][d % 2], k, queries[tile][d].x, queries[tile][d].y);
        }
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; tile++) {
            float p[4];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                float score = scaling.softcap(dots[tile][0][j] + dots[tile][1][j]) * scaling.factor;
                p[j] = sees(2 * tile + j % 2, threadIdx.x % 32 / 4 + j / 2 * 8) ? score : -INFINITY;
            }
#pragma unroll
            for (int j = 0; j < 2; j++) {
                int i = 2 * tile + j;
                float new_max = fmaxf(row_max[i], warp_reduce<4, 16>(fmaxf(p[j], p[j + 2]), Max{}));
                float rescale = fast_exp2(row_max[i] - new_max);
                row_max[i] = new_max;
                p[j] = fast_exp2(p[j] - new_max), p[j + 2] = fast_exp2(p[j + 2] - new_max);
                row_sum[i] = row_sum[i] * rescale + p[j] + p[j + 2];
#pragma unroll
                for (auto &sums : acc[tile]) sums[j] *= rescale, sums[j + 2] *= rescale;
            }
            weights[tile] = {movmatrix_trans(pair<OPERAND>(p[0], p[1])),
                             movmatrix_trans(pair<OPERAND>(p[2], p[3]))};
        }
    }

    INLINE void accumulate(const u8 *values, int pitch)
    {
#pragma unroll
        for (int d = 0; d < D_TILES; d++) {
            uint4 v = cache_operand<VALUE>(values, pitch, d);
#pragma unroll
            for (int tile = 0; tile < ROW_TILES; tile++)
                mma<OPERAND>(acc[tile][d], v, weights[tile].x, weights[tile].y);
        }
    }

    /* Writes the warp's first ROWS rows. */
    template <int ROWS> INLINE void write(Partial (&partials)[ROWS]) const
    {
#pragma unroll
        for (int i = 0; i < LANE_ROWS; i++) {
            float total = warp_reduce<4, 16>(row_sum[i], Sum{});
            if (row(i) >= ROWS) continue;
            Partial &to = partials[row(i)];
            if (threadIdx.x % 32 < 4) to.row_max = row_max[i], to.row_sum = total;
#pragma unroll
            for (int j = 0; j < 2 * D_TILES; j++)
                to.acc[column_of(j / 2, j % 2)] = acc[i / 2][j / 2][i % 2 + j % 2 * 2];
        }
    }
};
