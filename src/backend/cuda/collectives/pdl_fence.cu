/* Lets its PDL successor start only once its own predecessor is complete. It stands before an NCCL
 * kernel that is launched with PDL but has no PDL wait; see needs_fence() in communicators.c.
 *
 * Bound    Latency.
 * Block    One warp. */
#include "backend/cuda/runtime/common.cuh"

extern "C" __global__ void pdl_fence(const int)
{
    pdl_wait();
}
