/* attention_merge: merges the split-KV partials of attention_verify. In decode one block merges
 * them, but a run has up to 16 times as many. split_merge.cuh has the grid and the defines.
 *
 * Check    The CPU back end's attention. */
#include "backend/cuda/attention/split_merge.cuh"
#include "backend/cuda/attention/verify.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    attention_merge(const mr_attention_arguments a)
{
    merge_splits(a, [&](u32 token) { return Run(a, token / a.run_tokens).split(a).n_splits; });
}
