/* advance_positions: adds to each position the drafts that its slot's last round accepted, which
 * the host did not know when it queued the step.
 *
 * Bound    Latency.
 * Block    A thread for each position.
 * Check    The CPU back end's advance_positions(). */
#include "backend/cuda/runtime/common.cuh"
#include "backend/cuda/sampling/arguments.h"

extern "C" __global__ void advance_positions(const mr_advance_arguments a)
{
    pdl_wait();
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < a.count && a.slots[i] >= 0) a.positions[i] += a.slot_accepted[a.slots[i]];
}
