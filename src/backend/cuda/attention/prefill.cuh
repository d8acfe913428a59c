/* What the two prefill kernels share: the tiling, the online softmax and the epilogue. cache_write
 * has already stored the new tokens' keys and values, and applied RoPE to their queries.
 *
 * Layout   Queries and output are [tokens][HEADS][HEAD_SIZE]. Accumulation is in f32.
 * Block    (KV head and slice of its value columns, tile of BLOCK_M query rows, sequence). A row
 *          is one query head of one token, and the heads of a GQA group are consecutive rows (GQA
 *          packing). So a few tokens still fill a tile, and few key tiles need the causal mask.
 *          The last rows see the most keys, so their blocks start first. Where a head's
 *          accumulators would not fit the registers, each slice of its value columns has a block,
 *          which computes the scores again.
 * Warp     Owns 16 * M_TILES rows, from `row0`, so the softmax needs no barrier.
 * Defines  Those of heads.cuh; BLOCK_M; M_TILES; BLOCK_N, the keys in a tile; VALUE_COLUMNS, the
 *          width of a slice. */
#pragma once

#include "backend/cuda/attention/heads.cuh"

constexpr int V_SLICES = HEAD_SIZE / VALUE_COLUMNS;

/* This block's query rows: `count` of them from `first`, among the rows that its sequence has for
 * its KV head. `start` is the position of the sequence's first new token. */
struct Rows {
    int sequence, kv_head = blockIdx.x / V_SLICES,
                  first_column = blockIdx.x % V_SLICES * VALUE_COLUMNS;
    int first_token, start, first, count;

    INLINE explicit Rows(const mr_attention_arguments &a) : sequence(a.first + blockIdx.z)
    {
        first_token = a.first_token[sequence];
        start = a.positions[first_token];
        first = (gridDim.y - 1 - blockIdx.y) * BLOCK_M;
        count = min(BLOCK_M, (a.first_token[sequence + 1] - first_token) * GQA_GROUP - first);
    }
    INLINE int position(int row) const
    {
        return start + (first + min(row, count - 1)) / GQA_GROUP;
    }
    INLINE int token(int row) const
    {
        return first_token + (first + row) / GQA_GROUP;
    }
    INLINE int head(int row) const
    {
        return kv_head * GQA_GROUP + (first + row) % GQA_GROUP;
    }
    /* The row's offset in an array of [tokens][HEADS][HEAD_SIZE]. */
    INLINE size_t offset(int row) const
    {
        return (size_t(token(row)) * HEADS + head(row)) * HEAD_SIZE;
    }
};

/* The keys [begin, end) that any of the block's rows attends to, in tiles of BLOCK_N from `first`.
 * `earliest` and `latest` are the positions of its first and last rows. */
struct KeyRange {
    int earliest, latest, begin, end, first;

    INLINE explicit KeyRange(const Rows &rows)
        : earliest(rows.position(0)), latest(rows.position(BLOCK_M)), begin(window_start(earliest)),
          end(latest + 1), first(begin / BLOCK_N * BLOCK_N)
    {
    }
    INLINE bool needs_mask(int key) const
    {
        return key + BLOCK_N - 1 > earliest || key < window_start(latest);
    }
};

/* Starts the cp.async of this warp's query rows. */
template <class Tile>
INLINE void fetch_queries(Tile tile, const mr_attention_arguments &a, const Rows &rows, int row0)
{
    constexpr int ROW_CHUNKS = HEAD_SIZE / 8;
    for (u32 i = threadIdx.x % 32; i < 16 * M_TILES * ROW_CHUNKS; i += 32) {
        int row = row0 + i / ROW_CHUNKS, column = i % ROW_CHUNKS * 8;
        cp_async(tile.at(row, 2 * column), a.rotated_queries + rows.offset(row) + column,
                 row < rows.count);
    }
}

/* Converts eight cached E4M3 values to the activation type. */
INLINE uint4 widen_codes(uint2 codes)
{
    auto two = [](u32 word, u32 selectors) {
        return pair_from_odd_bytes<ACTIVATION, E4M3>(__byte_perm(word, 0, selectors));
    };
    return {two(codes.x, 0x1404), two(codes.x, 0x3424), two(codes.y, 0x1404), two(codes.y, 0x3424)};
}

/* A warp's online softmax. `scores` and `acc` are mma accumulators. In the per-row arrays,
 * [tile][half] is the warp's row 16 tile + 8 half + g. */
struct OnlineSoftmax {
    float acc[M_TILES][VALUE_COLUMNS / 8][4] = {}, scores[M_TILES][BLOCK_N / 8][4];
    float row_max[M_TILES][2], row_sum[M_TILES][2] = {}, rescale[M_TILES][2];

    INLINE OnlineSoftmax()
    {
#pragma unroll
        for (auto &rows : row_max) rows[0] = rows[1] = -INFINITY;
    }

    INLINE void cap(const Scaling &scaling)
    {
#pragma unroll
        for (int i = 0; i < M_TILES * BLOCK_N / 8; i++)
#pragma unroll
            for (float &score : scores[i % M_TILES][i / M_TILES]) score = scaling.softcap(score);
    }

    /* Applies the causal mask and the sliding window. */
    INLINE void mask(const Rows &rows, int row0, int first_key)
    {
#pragma unroll
        for (int i = 0; i < 2 * M_TILES; i++) {
            int position = rows.position(row0 + 8 * i + threadIdx.x % 32 / 4);
#pragma unroll
            for (int j = 0; j < BLOCK_N / 4; j++) {
                int key = first_key + j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
                if (key > position || (WINDOW && key < window_start(position)))
                    scores[i / 2][j / 2][i % 2 * 2 + j % 2] = -INFINITY;
            }
        }
    }

    /* Updates the running maximum and sum, and turns the scores into unnormalised probabilities.
     * `factor` is positive, so the maximum can be taken before scaling. */
    INLINE void update(float factor)
    {
#pragma unroll
        for (int i = 0; i < 2 * M_TILES; i++) {
            int tile = i / 2, half = i % 2, at = 2 * half;
            float old = row_max[tile][half], new_max = old, added = 0;
#pragma unroll
            for (auto &s : scores[tile]) new_max = fmaxf(new_max, fmaxf(s[at], s[at + 1]));
            new_max = row_max[tile][half] = warp_reduce<1, 2>(new_max, Max{});
            /* A sliding window may have masked every key so far. */
            float shift = new_max == -INFINITY ? 0 : __fmul_rn(new_max, factor);
            /* Exactly 1 if the maximum is unchanged, so that masked tiles change no bit of a
             * row. */
            rescale[tile][half] = fast_exp2(__fmul_rn(old, factor) - shift);
#pragma unroll
            for (auto &s : scores[tile]) {
                s[at] = fast_exp2(fmaf(s[at], factor, -shift));
                s[at + 1] = fast_exp2(fmaf(s[at + 1], factor, -shift));
                added += s[at] + s[at + 1];
            }
            row_sum[tile][half] = fmaf(row_sum[tile][half], rescale[tile][half], added);
        }
    }

    /* Rescales the output accumulators to the maximum of the last update(). */
    INLINE void rescale_acc()
    {
#pragma unroll
        for (int i = 0; i < 4 * M_TILES; i++)
#pragma unroll
            for (auto &sums : acc[i / 4]) sums[i % 4] *= rescale[i / 4][i / 2 % 2];
    }

    /* The probabilities of 16 keys as an A fragment. Two adjacent accumulators already have that
     * layout, so no shuffle is needed. */
    INLINE uint4 p_fragment(int tile, int k) const
    {
        const float *left = scores[tile][2 * k], *right = scores[tile][2 * k + 1];
        return {pair<ACTIVATION>(left[0], left[1]), pair<ACTIVATION>(left[2], left[3]),
                pair<ACTIVATION>(right[0], right[1]), pair<ACTIVATION>(right[2], right[3])};
    }

    /* Normalises the output, counting any sink, and stages it in the warp's rows of `tile`. From
     * there store_results() applies the output gates and writes it with coalesced stores. */
    template <class Tile>
    INLINE void finish(Tile tile, const mr_attention_arguments &a, const Rows &rows, int row0,
                       float factor) const
    {
#pragma unroll
        for (int i = 0; i < 2 * M_TILES; i++) {
            int row = row0 + 8 * i + threadIdx.x % 32 / 4;
            float total = warp_reduce<1, 2>(row_sum[i / 2][i % 2], Sum{});
            if (SINKS)
                total +=
                    fast_exp2(a.sinks[rows.head(row)] * LOG2_E - row_max[i / 2][i % 2] * factor);
            float scale = value_factor(a, rows.kv_head) / total;
#pragma unroll
            for (int j = 0; j < VALUE_COLUMNS / 8; j++) {
                const float *sums = acc[i / 2][j] + i % 2 * 2;
                *reinterpret_cast<u32 *>(tile.at(row, 16 * j + threadIdx.x % 4 * 4)) =
                    pair<ACTIVATION>(sums[0] * scale, sums[1] * scale);
            }
        }
    }
};

template <class Tile>
INLINE void store_results(Tile tile, const mr_attention_arguments &a, const Rows &rows, int row0)
{
    constexpr int ROW_CHUNKS = VALUE_COLUMNS / 8;
    __syncwarp();
    for (int i = threadIdx.x % 32; i < min(16 * M_TILES, rows.count - row0) * ROW_CHUNKS; i += 32) {
        int row = row0 + u32(i) / ROW_CHUNKS, within = u32(i) % ROW_CHUNKS * 8;
        int column = rows.first_column + within;
        uint4 result = *reinterpret_cast<const uint4 *>(tile.at(row, 2 * within));
        if (OUTPUT_GATES) {
            uint2 low = read_gates(a, rows.token(row), rows.head(row), column);
            uint2 high = read_gates(a, rows.token(row), rows.head(row), column + 4);
            auto gated = [](u32 results, u32 gates) {
                return gated_pair(unpair<ACTIVATION>(results), gates);
            };
            result = {gated(result.x, low.x), gated(result.y, low.y), gated(result.z, high.x),
                      gated(result.w, high.y)};
        }
        *reinterpret_cast<uint4 *>(a.output + rows.offset(row) + column) = result;
    }
}
