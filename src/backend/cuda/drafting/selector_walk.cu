/* The second half of DFlash 2's selector (mr_selector_op): the walk from the anchor through the
 * candidates of selector_top_k.cu.
 *
 * Layout   A codebook is row-major, in the activation type, with rows of CODEBOOK_PITCH bytes.
 * Bound    Latency: each step loads the row of the token that the step before chose. So the rows of
 *          all candidates are first prefetched into L2.
 * Block    One for each sequence. Warp w scores candidate w of every step, and its lane i holds
 *          that candidate for step i.
 * Defines  ACTIVATION, RANK, CODEBOOK_PITCH, HIDDEN_PITCH, TOP_K, MAX_DRAFTS.
 * Check    The CPU back end's selector. */
#include "backend/cuda/drafting/arguments.h"
#include "backend/cuda/drafting/candidates.cuh"
#include "backend/cuda/sampling/gumbel.cuh"

INLINE const u8 *row_of(const u8 *codebook, int token)
{
    return codebook + size_t(token) * CODEBOOK_PITCH;
}

extern "C" __global__ void __launch_bounds__(32 * TOP_K, 1)
    selector_walk(const mr_selector_arguments a)
{
    __shared__ u64 scored[MAX_DRAFTS][TOP_K];
    int sequence = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const mr_draft_sampling params = a.params[sequence];
    int position = a.starts[sequence] + 1 + lane, previous = a.tokens[a.first_token[sequence]];
    if (previous < 0) previous = a.slots[-1 - previous];
    pdl_wait();

    int first_row = sequence * a.n_drafts, own_token = 0;
    float own_score = 0;
    if (lane < a.n_drafts) {
        u64 candidate = a.candidates[(first_row + lane) * TOP_K + warp];
        own_token = token_of(candidate);
        for (int at = 0; at < CODEBOOK_PITCH; at += 128) {
            prefetch_l2(row_of(a.successors, own_token) + at);
            prefetch_l2(row_of(a.predecessors, own_token) + at);
        }
        own_score = from_ordered_key(candidate >> 32) +
                    params.temperature * gumbel(sample_noise(params.seed, position), own_token);
    }

    for (int step = 0; step < a.n_drafts; step++) {
        int token = __shfl_sync(ALL_LANES, own_token, step);
        const u8 *predecessor = row_of(a.predecessors, previous),
                 *successor = row_of(a.successors, token);
        const float *hidden = a.hidden + size_t(first_row + step) * HIDDEN_PITCH;
        float dot = 0;
#pragma unroll 8
        for (int first = 0; first < RANK; first += 32)
            if (int r = first + lane; r < RANK)
                dot = fmaf(load<ACTIVATION>(predecessor, r) * hidden[r],
                           load<ACTIVATION>(successor, r), dot);
        dot = warp_reduce(dot, Sum{});
        if (lane == step) scored[step][warp] = candidate_key(own_score + dot, token);
        __syncthreads();
        previous = token_of(warp_max(lane < TOP_K ? scored[step][lane] : 0));
        if (threadIdx.x == 0) a.drafts[sequence * MAX_DRAFTS + step] = previous;
    }
}
