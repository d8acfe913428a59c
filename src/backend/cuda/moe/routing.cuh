/* MoE top-k routing: from a token's router logits to its active experts and their softmax weights,
 * as mr_moe_op defines them.
 *
 * Warp     Does all of it in registers, cheaply enough for every block that needs the routing to
 *          repeat it.
 * Defines  ROUTED, the number of routed experts, of which this rank has HELD; TOP_K; SHARED_EXPERT
 *          and RENORMALIZE, each 0 or 1. */
#pragma once

#include "backend/cuda/moe/arguments.h"
#include "backend/cuda/runtime/common.cuh"

constexpr int N_EXPERTS = HELD + SHARED_EXPERT, N_ACTIVE = TOP_K + SHARED_EXPERT;
static_assert(N_ACTIVE <= 32, "each lane holds one active expert");

constexpr bool EXPERT_PARALLEL = HELD < ROUTED;

/* Whether another rank holds the expert. Nothing writes the scratch rows of such an assignment, so
 * they may hold NaN, and must be left out rather than multiplied by zero. */
INLINE bool is_absent(int expert)
{
    return EXPERT_PARALLEL && expert < 0;
}

/* Returns the token's k-th active expert in lane k; any shared expert is last. The logits are read
 * past L1, because a kernel may call this before its PDL wait. */
INLINE mr_active_expert route_token(const mr_routing_arguments &r, int token)
{
    constexpr int PER_LANE = ROUTED ? divide_up(ROUTED, 32) : 1;
    const float *logits = r.logits + size_t(token) * r.logit_pitch;
    u32 lane = threadIdx.x % 32, keys[PER_LANE];
    float own[PER_LANE], shared_logit = SHARED_EXPERT ? __ldcg(logits + ROUTED) : 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        bool present = 32 * i + lane < ROUTED;
        own[i] = present ? __ldcg(logits + 32 * i + lane) : -INFINITY;
        keys[i] = present ? max(ordered_key(own[i]), 1u) : 0; /* even NaN picks a real expert */
    }

    mr_active_expert active = {ROUTED, -INFINITY};
#pragma unroll
    for (int k = 0; k < TOP_K; k++) {
        u32 best = 0, first = ~0u;
#pragma unroll
        for (u32 key : keys) best = max(best, key);
        best = __reduce_max_sync(ALL_LANES, best);
#pragma unroll
        for (int i = PER_LANE - 1; i >= 0; i--) first = keys[i] == best ? 32 * i + lane : first;
        first = __reduce_min_sync(ALL_LANES, first);
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) keys[i] = first == 32 * i + lane ? 0 : keys[i];
        if (lane == k) active = {int(first), from_ordered_key(best)};
    }

    float largest = __shfl_sync(ALL_LANES, active.weight, 0), total = 0;
    active.weight = __expf(active.weight - largest);
#pragma unroll
    for (float logit : own) total += __expf(logit - largest);
    active.weight /= warp_reduce(RENORMALIZE ? active.weight : total, Sum{});
    if (r.factors && lane < TOP_K) active.weight *= r.factors[active.expert];
    if (lane == TOP_K) active.weight = 1 / (1 + __expf(-shared_logit));
    if (EXPERT_PARALLEL) {
        active.expert = lane < TOP_K ? active.expert - r.first_held : HELD;
        if (lane < TOP_K && (active.expert < 0 || active.expert >= HELD)) active = {-1, 0};
    }
    return active;
}
