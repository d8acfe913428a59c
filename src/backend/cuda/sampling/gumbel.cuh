/* The noise of the Gumbel-max trick, as backend/sampling.h defines it for the host. */
#pragma once

#include "backend/cuda/runtime/common.cuh"

/* As mr_sample_noise(). */
INLINE u64 sample_noise(u64 seed, int position)
{
    return mix(mix(seed) + position);
}

/* As mr_gumbel(). */
INLINE float gumbel(u64 noise, int token)
{
    return -logf(-log1pf(-(float(u32(mix(noise + token) >> 33)) + 0.5f) * 0x1.fffffep-32f));
}
