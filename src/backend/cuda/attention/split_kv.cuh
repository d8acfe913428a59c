/* Split-KV: how a context is divided among blocks, and how their partial results merge. As in
 * FlashDecoding, each partial is rescaled to the common maximum. Unlike there, decode needs no
 * second kernel for that. */
#pragma once

#include "backend/cuda/attention/heads.cuh"

/* How the cached tokens [begin, end) of a sequence of `length` are split among up to `grid` blocks.
 * `partition` counts tiles of 16 tokens, and n_own_tiles of the tiles are this block's.
 * `long_tiles` of them are worth a split even when every SM is busy. */
struct KvSplit {
    int begin, end, partition, n_splits, n_own_tiles;

    INLINE KvSplit(const mr_attention_arguments &a, int begin, int end, int length, int grid,
                   int long_tiles)
        : begin(begin), end(end)
    {
        int n_tiles = divide_up(end, 16) - begin / 16;
        int parts = max(min(divide_up(16 * n_tiles, a.min_split_tokens), a.splits_to_fill),
                        n_tiles / long_tiles);
        partition =
            a.partition ? divide_up(a.partition, 16) : divide_up(n_tiles, max(1, min(parts, grid)));
        if (length - begin < a.threshold || !n_tiles) partition = max(n_tiles, 1);
        n_splits = max(1, min(grid, divide_up(n_tiles, partition)));
        int left_over = n_tiles % (grid * partition) - int(blockIdx.z) * partition;
        n_own_tiles = n_tiles / (grid * partition) * partition + max(0, min(left_over, partition));
    }
    /* The first position of this block's tile number `own`. */
    INLINE int first_position(u32 own) const
    {
        u32 round = own < partition ? 0 : own / partition;
        return 16 * (begin / 16 + (blockIdx.z + round * (gridDim.z - 1)) * partition + own);
    }
};

constexpr int HEAD_VECS = HEAD_SIZE / 4;

/* One head's online-softmax state over part of the context. The output is acc / row_sum. */
struct alignas(16) Partial {
    float acc[HEAD_SIZE], row_max, row_sum;
};

/* Four columns of a Partial. */
struct Partial4 {
    float4 acc = {};
    float row_max = -1e30f, row_sum = 0;

    static INLINE Partial4 of(const Partial &p, u32 vec)
    {
        return {reinterpret_cast<const float4 *>(p.acc)[vec], p.row_max, p.row_sum};
    }

    /* Merges `others` into this partial. The common maximum is found first, so that the terms are
     * independent of each other. */
    template <int N> INLINE void merge(const Partial4 (&others)[N])
    {
        float new_max = row_max;
#pragma unroll
        for (const Partial4 &other : others) new_max = fmaxf(new_max, other.row_max);
        Partial4 sum = {{}, new_max};
        sum.add(*this);
#pragma unroll
        for (const Partial4 &other : others) sum.add(other);
        *this = sum;
    }

    /* Adds a partial whose row_max is no larger than this one's. */
    INLINE void add(const Partial4 &other)
    {
        float rescale = fast_exp2(other.row_max - row_max);
        acc.x += other.acc.x * rescale, acc.y += other.acc.y * rescale;
        acc.z += other.acc.z * rescale, acc.w += other.acc.w * rescale;
        row_sum += other.row_sum * rescale;
    }

    INLINE void write_output(u16 *to, float factor, uint2 gates) const
    {
        factor = SKIPS_OWN && row_sum == 0 ? 0 : factor / row_sum; /* it may have seen nothing */
        *reinterpret_cast<uint2 *>(to) = {gated_pair({acc.x * factor, acc.y * factor}, gates.x),
                                          gated_pair({acc.z * factor, acc.w * factor}, gates.y)};
    }
};

/* ---- The merge within the decode kernel ------------------------------------------------------ */

/* A block takes a head tile: up to 8 query heads of one GQA group, since mma's N is 8. */
constexpr int GQA_TILES = divide_up(GQA_GROUP, 8), TILE_HEADS = GQA_GROUP < 8 ? GQA_GROUP : 8;

/* Split-KV partial result for four columns. Each word is encoded to be non-zero, so the merging
 * block can poll the data itself. That saves two of the four trips to L2 that an atomic counter
 * and a fence take. */
struct EncodedPartial {
    uint4 acc;
    uint2 stats;

    static INLINE EncodedPartial encode(const Partial4 &q)
    {
        auto to_word = [](float value) { return max(~__float_as_uint(value), 1u); };
        return {{to_word(q.acc.x), to_word(q.acc.y), to_word(q.acc.z), to_word(q.acc.w)},
                {to_word(q.row_max), to_word(q.row_sum)}};
    }
    INLINE u32 min_word() const
    {
        return min(min(min(acc.x, acc.y), min(acc.z, acc.w)), min(stats.x, stats.y));
    }
    INLINE Partial4 decode() const
    {
        auto from_word = [](u32 word) { return __uint_as_float(~word); };
        return {{from_word(acc.x), from_word(acc.y), from_word(acc.z), from_word(acc.w)},
                from_word(stats.x),
                from_word(stats.y)};
    }
};

constexpr int TILE_VECS = TILE_HEADS * HEAD_VECS;

/* One block's partials in global memory, as two arrays so that a warp's accesses are coalesced. All
 * words are zero until the block stores them. */
struct SplitBuffer {
    uint4 acc[TILE_VECS];
    uint2 stats[TILE_VECS];

    INLINE void store(u32 i, EncodedPartial e)
    {
        asm volatile("st.relaxed.gpu.global.v4.u32 [%6], {%0, %1, %2, %3};\n\t"
                     "st.relaxed.gpu.global.v2.u32 [%7], {%4, %5};" ::"r"(e.acc.x),
                     "r"(e.acc.y), "r"(e.acc.z), "r"(e.acc.w), "r"(e.stats.x), "r"(e.stats.y),
                     "l"(acc + i), "l"(stats + i)
                     : "memory");
    }
    INLINE EncodedPartial load(u32 i) const
    {
        EncodedPartial e;
        asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%6];\n\t"
                     "ld.relaxed.gpu.global.v2.u32 {%4, %5}, [%7];"
                     : "=&r"(e.acc.x), "=&r"(e.acc.y), "=&r"(e.acc.z), "=&r"(e.acc.w),
                       "=r"(e.stats.x), "=r"(e.stats.y)
                     : "l"(acc + i), "l"(stats + i)
                     : "memory");
        return e;
    }
};

/* Waits for partial i of each of the first `n_others` splits, merges it into `total`, and zeroes it
 * for the next launch. Loads past the last split repeat that split instead of being skipped: with a
 * condition on each load, ptxas would wait for one before it started the next. */
template <int UNROLL>
INLINE void poll_and_merge(Partial4 &total, SplitBuffer *buffers, u32 i, int n_others)
{
#pragma unroll 1
    for (int first = 0; first < n_others; first += UNROLL) {
        EncodedPartial words[UNROLL];
        for (u32 smallest = 0; !smallest;) {
#pragma unroll
            for (int j = 0; j < UNROLL; j++)
                words[j] = buffers[min(first + j, n_others - 1)].load(i);
            smallest = ~0u;
#pragma unroll
            for (const EncodedPartial &encoded : words)
                smallest = min(smallest, encoded.min_word());
        }
        Partial4 partials[UNROLL];
#pragma unroll
        for (int j = 0; j < UNROLL; j++) {
            partials[j] = words[j].decode();
            if (first + j < n_others)
                buffers[first + j].store(i, {});
            else
                partials[j].row_max = -INFINITY;
        }
        total.merge(partials);
    }
}
