/* How the blocks of decode attention hand their split-KV partials to the one that merges them.
 * Unlike in FlashDecoding, the merge needs no second kernel. */
#pragma once

#include "backend/cuda/attention/split_kv.cuh"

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
