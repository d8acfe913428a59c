/* Split-KV: how a context is divided among blocks, and how their partial results merge. As in
 * FlashDecoding, each partial is rescaled to the common maximum. */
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

/* Where a kernel of its own merges them: one for each split. */
INLINE Partial *partials_of(const mr_attention_arguments &a, int token, int head)
{
    return static_cast<Partial *>(a.split_buffers) + (token * HEADS + head) * a.max_splits;
}
