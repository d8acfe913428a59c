/* Samples a draft from each row of logits (mr_sample_op), with the sampler's own code.
 *
 * Layout   Logits are f32 [rows][pitch], of which the first VOCABULARY count.
 * Bound    Latency. The parameters are loaded before the PDL wait.
 * Block    See sampling/slices.cuh.
 * Defines  Those of sampling/logits.cuh.
 * Check    The CPU back end's sample operator, and the tokens of sampling/sample.cu. */
#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/sampling/slices.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    sample_drafts(const mr_sample_drafts_arguments a)
{
    int sequence = blockIdx.y / a.rows_each, draft = a.first_draft + blockIdx.y % a.rows_each;
    if (threadIdx.x == 0) {
        mr_draft_sampling from = a.params[sequence];
        mr_sampler_input params = {};
        params.noise = sample_noise(from.seed, a.starts[sequence] + 1 + draft);
        params.forced = -1;
        params.temperature = from.temperature;
        params.top_k = from.top_k < VOCABULARY ? from.top_k : 0;
        params.top_p = from.top_p, params.min_p = from.min_p;
        shared.params = params;
    }
    __syncthreads();
    pdl_wait();
    const float *row = a.logits + size_t(blockIdx.y) * a.pitch;
    if (!scan_slice(row, a.scratch)) return;

    int token = choose(row, a.scratch).token;
    if (threadIdx.x == 0) a.drafts[sequence * MR_SAMPLER_MAX_DRAFTS + draft] = max(token, 0);
}
