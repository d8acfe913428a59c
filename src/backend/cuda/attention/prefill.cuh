/* What the kernels of prefill attention share. cache_write has already stored the new tokens' keys
 * and values and turned their queries.
 *
 * Block    (KV head and slice of its values, tile of query rows, sequence). A row is one query head
 *          of one token, and the heads that share the KV head are neighbours: so a short run still
 *          fills a tile, and the causal edge crosses few keys. Late rows see most keys, and their
 *          tiles start first. Where a head's sums would not fit the registers, each slice of its
 *          values has a block, which works out the scores for itself.
 * Warp     Owns 16 TILES rows, so the softmax needs no barrier.
 * Defines  Those of heads.cuh; QUERIES, the rows of a block; TILES; KEYS, taken at a time;
 *          VALUE_COLUMNS, in a slice. */
#pragma once

#include "backend/cuda/attention/heads.cuh"

constexpr int SLICES = HEAD_SIZE / VALUE_COLUMNS;

/* This block's rows, of those that its sequence has for its KV head. */
struct Rows {
    int sequence, kv_head = blockIdx.x / SLICES, first_column = blockIdx.x % SLICES * VALUE_COLUMNS;
    int first_token, start, first, count;

    INLINE explicit Rows(const mr_attention_arguments &a) : sequence(a.first + blockIdx.z)
    {
        first_token = a.first_token[sequence];
        start = a.positions[first_token];
        first = (gridDim.y - 1 - blockIdx.y) * QUERIES;
        count = min(QUERIES, (a.first_token[sequence + 1] - first_token) * GQA_GROUP - first);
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
    /* In an array of [tokens][HEADS][HEAD_SIZE]. */
    INLINE size_t offset(int row) const
    {
        return (size_t(token(row)) * HEADS + head(row)) * HEAD_SIZE;
    }
};

/* The positions [begin, end) that some row sees, in tiles of KEYS from `first`. */
struct Span {
    int earliest, latest, begin, end, first;

    INLINE explicit Span(const Rows &rows)
        : earliest(rows.position(0)), latest(rows.position(QUERIES)), begin(window_start(earliest)),
          end(latest + 1), first(begin / KEYS * KEYS)
    {
    }
    INLINE bool needs_mask(int key) const
    {
        return key + KEYS - 1 > earliest || key < window_start(latest);
    }
};

/* Starts copying the queries of the warp's rows, from `top` on. */
template <class Tile>
INLINE void fetch_queries(Tile tile, const mr_attention_arguments &a, const Rows &rows, int top)
{
    constexpr int ACROSS = HEAD_SIZE / 8;
    for (u32 i = threadIdx.x % 32; i < 16 * TILES * ACROSS; i += 32) {
        int row = top + i / ACROSS, column = i % ACROSS * 8;
        cp_async(tile.at(row, 2 * column), a.rotated_queries + rows.offset(row) + column,
                 row < rows.count);
    }
}

/* Eight cached FP8 codes, in the activation type. */
INLINE uint4 widen_codes(uint2 codes)
{
    auto two = [](u32 word, u32 selectors) {
        return pair_from_odd_bytes<ACTIVATION, E4M3>(__byte_perm(word, 0, selectors));
    };
    return {two(codes.x, 0x1404), two(codes.x, 0x3424), two(codes.y, 0x1404), two(codes.y, 0x3424)};
}

/* A warp's running softmax, as an mma leaves it. [tile][half] is row 16 tile + 8 half + g. */
struct Softmax {
    float weighted[TILES][VALUE_COLUMNS / 8][4] = {}, scores[TILES][KEYS / 8][4];
    float largest[TILES][2], mass[TILES][2] = {}, fade[TILES][2];

    INLINE Softmax()
    {
#pragma unroll
        for (auto &rows : largest) rows[0] = rows[1] = -INFINITY;
    }

    INLINE void cap(const Scoring &scoring)
    {
#pragma unroll
        for (int i = 0; i < TILES * KEYS / 8; i++)
#pragma unroll
            for (float &score : scores[i % TILES][i / TILES]) score = scoring.capped(score);
    }

    INLINE void mask(const Rows &rows, int top, int first_key)
    {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            int position = rows.position(top + 8 * i + threadIdx.x % 32 / 4);
#pragma unroll
            for (int j = 0; j < KEYS / 4; j++) {
                int key = first_key + j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
                if (key > position || (WINDOW && key <= position - WINDOW))
                    scores[i / 2][j / 2][i % 2 * 2 + j % 2] = -INFINITY;
            }
        }
    }

    /* Turns the scores into weights. `factor` is positive. */
    INLINE void weigh(float factor)
    {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            int tile = i / 2, half = i % 2, at = 2 * half;
            float old = largest[tile][half], top = old, added = 0;
#pragma unroll
            for (auto &s : scores[tile]) top = fmaxf(top, fmaxf(s[at], s[at + 1]));
            top = largest[tile][half] = warp_reduce<1, 2>(top, Max{});
            /* A window may have hidden all so far. */
            float shift = top == -INFINITY ? 0 : __fmul_rn(top, factor);
            /* Exactly 1 if the top stands, so that keys which a row cannot see change no bit. */
            fade[tile][half] = fast_exp2(__fmul_rn(old, factor) - shift);
#pragma unroll
            for (auto &s : scores[tile]) {
                s[at] = fast_exp2(fmaf(s[at], factor, -shift));
                s[at + 1] = fast_exp2(fmaf(s[at + 1], factor, -shift));
                added += s[at] + s[at + 1];
            }
            mass[tile][half] = fmaf(mass[tile][half], fade[tile][half], added);
        }
    }

    /* Brings the sums over earlier keys to the scale of the new weights. */
    INLINE void fade_sums()
    {
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++)
#pragma unroll
            for (auto &sums : weighted[i / 4]) sums[i % 4] *= fade[i / 4][i / 2 % 2];
    }

    /* The weights of 16 keys: two results of one mma lie exactly as an operand of the next. */
    INLINE uint4 weights(int tile, int strip) const
    {
        const float *left = scores[tile][2 * strip], *right = scores[tile][2 * strip + 1];
        return {pair<ACTIVATION>(left[0], left[1]), pair<ACTIVATION>(left[2], left[3]),
                pair<ACTIVATION>(right[0], right[1]), pair<ACTIVATION>(right[2], right[3])};
    }

    /* Into the warp's rows of `tile`, from where store_results() sends them in whole lines. */
    template <class Tile>
    INLINE void finish(Tile tile, const mr_attention_arguments &a, const Rows &rows, int top,
                       float factor) const
    {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++) {
            int row = top + 8 * i + threadIdx.x % 32 / 4;
            float total = warp_reduce<1, 2>(mass[i / 2][i % 2], Sum{});
            if (SINKS)
                total +=
                    fast_exp2(a.sinks[rows.head(row)] * LOG2_E - largest[i / 2][i % 2] * factor);
            float scale = value_factor(a, rows.kv_head) / total;
#pragma unroll
            for (int j = 0; j < VALUE_COLUMNS / 8; j++) {
                const float *sums = weighted[i / 2][j] + i % 2 * 2;
                *reinterpret_cast<u32 *>(tile.at(row, 16 * j + threadIdx.x % 4 * 4)) =
                    pair<ACTIVATION>(sums[0] * scale, sums[1] * scale);
            }
        }
    }
};

template <class Tile>
INLINE void store_results(Tile tile, const mr_attention_arguments &a, const Rows &rows, int top)
{
    constexpr int ACROSS = VALUE_COLUMNS / 8;
    __syncwarp();
    for (int i = threadIdx.x % 32; i < min(16 * TILES, rows.count - top) * ACROSS; i += 32) {
        int row = top + u32(i) / ACROSS, within = u32(i) % ACROSS * 8;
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
