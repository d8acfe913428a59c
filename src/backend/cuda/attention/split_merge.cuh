/* The body of a kernel that merges split-KV partials, and applies the output gates.
 *
 * Layout   The output is [tokens][HEADS][HEAD_SIZE].
 * Bound    Latency: every load is independent, so it is one trip to L2.
 * Block    (share of the output's columns, token).
 * Warp     merge_lanes lanes share four columns, and each takes up to LANE_SPLITS splits. The order
 * of the sums is fixed. Defines  Those of heads.cuh; WARPS; LANE_SPLITS. */
#pragma once

#include "backend/cuda/attention/split_kv.cuh"

constexpr int TOKEN_VECS = HEADS * HEAD_VECS;

INLINE Partial4 shuffle_xor(const Partial4 &p, int bit)
{
    auto other = [bit](float value) { return __shfl_xor_sync(ALL_LANES, value, bit); };
    return {{other(p.acc.x), other(p.acc.y), other(p.acc.z), other(p.acc.w)},
            other(p.row_max),
            other(p.row_sum)};
}

template <class F> INLINE void merge_splits(const mr_attention_arguments &a, F count_splits)
{
    if (a.in_model_step) pdl_launch_dependents();
    u32 token = blockIdx.y, lane = threadIdx.x % 32, warp_vecs = 32 / a.merge_lanes;
    u32 index = (blockIdx.x * WARPS + threadIdx.x / 32) * warp_vecs + lane % warp_vecs;
    u32 head = min(index / HEAD_VECS, HEADS - 1u), vec = index % HEAD_VECS;
    int n_splits = count_splits(token), first = lane / warp_vecs;
    float value_scale = value_factor(a, head / GQA_GROUP);
    const Partial *partials = partials_of(a, token, head);
    pdl_wait();

    /* Loads past the last split repeat it, so that no branch keeps them from overlapping. */
    uint2 gates = read_gates(a, token, head, 4 * vec);
    Partial4 total, parts[LANE_SPLITS];
#pragma unroll
    for (int i = 0; i < LANE_SPLITS; i++) {
        int split = first + i * a.merge_lanes;
        parts[i] = Partial4::of(partials[min(split, n_splits - 1)], vec);
        if (split >= n_splits) parts[i].row_max = -INFINITY;
    }
    total.merge(parts);
    for (int bit = warp_vecs; bit < 32; bit *= 2) total.merge({shuffle_xor(total, bit)});
    if (first == 0 && index < TOKEN_VECS)
        total.write_output(a.output + 4 * (token * TOKEN_VECS + index), value_scale, gates);
}
