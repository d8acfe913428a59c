/* sparse_merge: merges the split-KV partials of attention_sparse. All max_splits of them are there,
 * though some may have seen nothing. split_merge.cuh has the grid and the defines.
 *
 * Check    The CPU back end's attention. */
#include "backend/cuda/attention/split_merge.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    sparse_merge(const mr_attention_arguments a)
{
    merge_splits(a, [&](u32) { return a.max_splits; });
}
