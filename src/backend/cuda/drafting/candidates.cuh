/* The selector's candidates: a token and its score, packed into one key that sorts by the score.
 * Zero is no candidate. */
#pragma once

#include "backend/cuda/runtime/common.cuh"

/* A lower token wins a tie, and fmaxf() makes -infinity of a NaN. */
INLINE u64 candidate_key(float score, int token)
{
    return u64(ordered_key(fmaxf(score, -INFINITY))) << 32 | ~u32(token);
}

INLINE int token_of(u64 key)
{
    return ~u32(key);
}

/* A warp's largest key. Two redux.sync do the work of ten shuffles. */
INLINE u64 warp_max(u64 key)
{
    u32 high = __reduce_max_sync(ALL_LANES, u32(key >> 32));
    return u64(high) << 32 | __reduce_max_sync(ALL_LANES, u32(key >> 32) == high ? u32(key) : 0u);
}
